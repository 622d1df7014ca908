// An exponent and the nibbles.

const HALVES = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let at = planes.x + run * 17u;
    return coded_run(load16(at + 1u), mxfp4_scale(load1(at)));
}
