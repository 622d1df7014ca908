// An f16 scale and the nibbles.

const HALVES = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let at = planes.x + run * 18u;
    return coded_run(load16(at + 2u), load_half(at));
}
