// Q5_0, or Q5_1 if BIASED: an f16 scale, the f16 bias, 32 fifth bits, then nibbles as in Q4_0.

const HALVES = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let header_bytes = select(2u, 4u, BIASED);
    let at = planes.x + run * (header_bytes + 20u);
    let header = unpack2x16float(load4(at));
    let bits = load4(at + header_bytes);
    let nibbles = load16(at + header_bytes + 4u);
    let low = byte_bits(nibbles, 0u, 15u) | (bits_to_bytes(bits) << vec4(4u));
    let high = byte_bits(nibbles, 4u, 15u) | (bits_to_bytes(bits >> 16u) << vec4(4u));
    if BIASED {
        return uniform_run(low, high, header.x, header.y);
    }
    return uniform_run(centered(low, 16u), centered(high, 16u), header.x, 0.0);
}
