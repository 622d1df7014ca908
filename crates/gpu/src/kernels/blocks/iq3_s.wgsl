const HALVES = false;

fn sixteen(indices: u32, ninth_bits: u32, signs: u32) -> vec4<u32> {
    let at = unpack4xU8(indices) | ((vec4(ninth_bits) << vec4(8u, 7u, 6u, 5u)) & vec4(256u));
    // The negative of an odd byte has all its bits but the lowest flipped.
    return four_points(at) ^ (bits_to_bytes(signs) * 254u);
}

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 110u;
    let index = run % 8u;
    let ninth_bits = load1(block + 66u + index);
    let signs = load4(block + 74u + index * 4u);
    let nibble = (load1(block + 106u + index / 2u) >> (index % 2u * 4u)) & 15u;
    return uniform_run(
        sixteen(load4(block + 2u + index * 8u), ninth_bits, signs),
        sixteen(load4(block + 6u + index * 8u), ninth_bits >> 4u, signs >> 16u),
        load_half(block) * odd(nibble),
        0.0,
    );
}
