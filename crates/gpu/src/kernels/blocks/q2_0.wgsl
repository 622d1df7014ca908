// A block of two runs has an f16 scale and 64 pairs of bits in order.

const HALVES = false;
const BIASED = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 2u * 18u;
    let w = load8(block + 2u + run % 2u * 8u);
    return uniform_run(centered(two_bits(w.x), 1u), centered(two_bits(w.y), 1u), load_half(block), 0.0);
}
