// A block of eight runs has 128 bytes of nibbles, 64 of bit pairs, a signed scale for every sixteen
// weights, and an f16 factor.

const HALVES = true;
const BIASED = false;

// `side` is 0 or 16.
fn sixteen(block: u32, run: u32, side: u32) -> vec4<u32> {
    let nibbles = load16(block + run / 4u * 64u + run % 2u * 32u + side);
    let pairs = load16(block + 128u + run / 4u * 32u + side);
    let low = byte_bits(nibbles, run % 4u / 2u * 4u, 15u);
    return centered(low | (byte_bits(pairs, run % 4u * 2u, 3u) << vec4(4u)), 32u);
}

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 210u;
    let bytes = unpack4xI8(load2(block + 192u + run % 8u * 2u)).xy;
    let scales = load_half(block + 208u) * vec2<f32>(bytes);
    return halved_run(sixteen(block, run % 8u, 0u), sixteen(block, run % 8u, 16u), scales);
}
