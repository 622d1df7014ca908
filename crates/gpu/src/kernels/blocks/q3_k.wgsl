// A block of eight runs has 32 bytes of third bits; 32 bytes of bit pairs for every four runs; a
// six-bit scale for every sixteen weights, as 8 bytes of nibbles and 4 of bit pairs; an f16 factor.

const HALVES = true;
const BIASED = false;

// `side` is 0 or 16.
fn sixteen(block: u32, run: u32, side: u32) -> vec4<u32> {
    let pairs = byte_bits(load16(block + 32u + run / 4u * 32u + side), run % 4u * 2u, 3u);
    return centered(pairs | (byte_bits(load16(block + side), run, 1u) << vec4(2u)), 4u);
}

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 110u;
    let index = run % 8u;
    let low = (load2(block + 96u + index % 4u * 2u) >> (index / 4u * 4u)) & 0x0f0fu;
    let high = (load2(block + 104u + index % 2u * 2u) >> (index / 2u * 2u)) & 0x0303u;
    let bytes = vec2<i32>(unpack4xU8(low | (high << 4u)).xy) - 32;
    let scales = load_half(block + 108u) * vec2<f32>(bytes);
    return halved_run(sixteen(block, index, 0u), sixteen(block, index, 16u), scales);
}
