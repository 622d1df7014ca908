// Loads from any byte. None touches a word that holds no byte of its own.

@group(1) @binding(0) var<storage, read> weights: array<u32>;

// In two steps, because a shift by 32 is a shift by zero.
fn joined(low: u32, high: u32, at: u32) -> u32 {
    let shift = at % 4u * 8u;
    return (low >> shift) | ((high << 1u) << (31u - shift));
}

// The upper half of the result is unspecified.
fn load2(at: u32) -> u32 {
    return joined(weights[at / 4u], weights[(at + 1u) / 4u], at);
}

fn load4(at: u32) -> u32 {
    return joined(weights[at / 4u], weights[(at + 3u) / 4u], at);
}

fn load16(at: u32) -> vec4<u32> {
    let word = at / 4u;
    let words = vec4(weights[word], weights[word + 1u], weights[word + 2u], weights[word + 3u]);
    return vec4(
        joined(words.x, words.y, at),
        joined(words.y, words.z, at),
        joined(words.z, words.w, at),
        joined(words.w, weights[(at + 15u) / 4u], at),
    );
}
