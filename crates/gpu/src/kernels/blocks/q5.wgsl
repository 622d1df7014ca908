// Q5_0, or Q5_1 if MINIMUM: an f16 scale, the f16 minimum, 32 fifth bits, then nibbles as in Q4_0.

// Moves each of the low sixteen bits to bit 4 of a byte of its own.
fn fifth_bits(bits: u32) -> vec4<u32> {
    let nibbles = (vec4(bits) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u);
    return (nibbles * 0x02040810u) & vec4(0x10101010u);
}

fn decode(planes: vec3<u32>, run: u32) -> Run {
    let header_bytes = select(2u, 4u, MINIMUM);
    let at = planes.x + run * (header_bytes + 20u);
    let header = unpack2x16float(load4(at));
    let bias = select(-16.0 * header.x, header.y, MINIMUM);
    let bits = load4(at + header_bytes);
    let nibbles = load16(at + header_bytes + 4u);
    return Run(
        scaled(byte_bits(nibbles, 0u, 15u) | fifth_bits(bits), header.x, bias),
        scaled(byte_bits(nibbles, 4u, 15u) | fifth_bits(bits >> 16u), header.x, bias),
    );
}
