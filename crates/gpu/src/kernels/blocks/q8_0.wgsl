// An f16 scale and 32 signed bytes.

const HALVES = false;
const BIASED = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let at = planes.x + run * 34u;
    return uniform_run(load16(at + 2u), load16(at + 18u), load_half(at), 0.0);
}
