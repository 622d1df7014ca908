// A block of eight runs has 128 bytes of nibbles, 64 of bit pairs, a signed scale for every sixteen
// weights, and an f16 factor.

// `side` is 0 or 16.
fn sixteen(block: u32, run: u32, side: u32, scale: f32) -> mat4x4<f32> {
    let nibbles = load16(block + run / 4u * 64u + run % 2u * 32u + side);
    let pairs = load16(block + 128u + run / 4u * 32u + side);
    let low = byte_bits(nibbles, run % 4u / 2u * 4u, 15u);
    let high = byte_bits(pairs, run % 4u * 2u, 3u);
    return scaled(low | (high << vec4(4u)), scale, -32.0 * scale);
}

fn decode(planes: vec3<u32>, run: u32) -> Run {
    let block = planes.x + run / 8u * 210u;
    let factor = unpack2x16float(load2(block + 208u)).x;
    let scales = factor * vec2<f32>(unpack4xI8(load2(block + 192u + run % 8u * 2u)).xy);
    return Run(sixteen(block, run % 8u, 0u, scales.x), sixteen(block, run % 8u, 16u, scales.y));
}
