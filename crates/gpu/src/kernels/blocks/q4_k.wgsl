// Q4_K, or Q5_K if FIFTH_BITS. A block of eight runs has two f16 factors, twelve bytes of six-bit
// scales and minimums, 32 bytes of fifth bits, and 32 bytes of nibbles for every two runs.

const HALVES = false;
const BIASED = true;

fn scale_and_minimum(packed: vec3<u32>, run: u32) -> vec2<f32> {
    let bytes = packed >> vec3(run % 4u * 8u);
    let early = bytes.xy & vec2(63u);
    let late = (vec2(bytes.z, bytes.z >> 4u) & vec2(15u)) | ((bytes.xy >> vec2(2u)) & vec2(48u));
    return vec2<f32>(select(late, early, run < 4u));
}

// `side` is 0 or 16.
fn sixteen(block: u32, run: u32, side: u32) -> vec4<u32> {
    let nibbles = block + select(16u, 48u, FIFTH_BITS) + run / 2u * 32u;
    let low = byte_bits(load16(nibbles + side), run % 2u * 4u, 15u);
    if FIFTH_BITS {
        return low | (byte_bits(load16(block + 16u + side), run, 1u) << vec4(4u));
    }
    return low;
}

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * select(144u, 176u, FIFTH_BITS);
    let header = load16(block);
    let factors = unpack2x16float(header.x) * scale_and_minimum(header.yzw, run % 8u);
    return uniform_run(sixteen(block, run % 8u, 0u), sixteen(block, run % 8u, 16u), factors.x, -factors.y);
}
