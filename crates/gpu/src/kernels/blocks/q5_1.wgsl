// An f16 scale, an f16 bias, 32 fifth bits, then nibbles as in Q4_0.

const HALVES = false;
const BIASED = true;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let at = planes.x + run * 24u;
    let factors = unpack2x16float(load4(at));
    let quants = five_bits(at + 4u);
    return uniform_run(quants[0], quants[1], factors.x, factors.y);
}
