// An f16 scale, an f16 bias, then nibbles as in Q4_0.

const HALVES = false;
const BIASED = true;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let at = planes.x + run * 20u;
    let factors = unpack2x16float(load4(at));
    let nibbles = load16(at + 4u);
    return uniform_run(byte_bits(nibbles, 0u, 15u), byte_bits(nibbles, 4u, 15u), factors.x, factors.y);
}
