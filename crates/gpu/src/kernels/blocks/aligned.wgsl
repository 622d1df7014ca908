// Loads from weights whose planes and blocks start at multiples of sixteen bytes.

@group(1) @binding(0) var<storage, read> weights: array<vec4<u32>>;

// The upper half of the result is unspecified.
fn load2(at: u32) -> u32 {
    return load4(at) >> (at % 4u * 8u);
}

fn load4(at: u32) -> u32 {
    return weights[at / 16u][at / 4u % 4u];
}

fn load16(at: u32) -> vec4<u32> {
    return weights[at / 16u];
}
