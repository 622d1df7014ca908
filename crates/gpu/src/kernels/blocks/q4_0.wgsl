// An f16 scale and sixteen bytes, whose low nibbles come first.

const HALVES = false;
const BIASED = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let at = planes.x + run * 18u;
    let nibbles = load16(at + 2u);
    let low = centered(byte_bits(nibbles, 0u, 15u), 8u);
    let high = centered(byte_bits(nibbles, 4u, 15u), 8u);
    return uniform_run(low, high, load_half(at), 0.0);
}
