// An f16 scale, 32 fifth bits, then nibbles as in Q4_0.

const HALVES = false;
const BIASED = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let at = planes.x + run * 22u;
    let quants = five_bits(at + 2u);
    return uniform_run(centered(quants[0], 16u), centered(quants[1], 16u), load_half(at), 0.0);
}
