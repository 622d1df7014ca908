// For the encodings whose nibbles stand for values. The codebook has a word for each byte, with the
// value of its low nibble in byte 0. That of its high nibble is in byte 2, or in byte 1 for the
// planar encodings, whose nibbles are in order.

const BIASED = false;

// The values of a word's four low nibbles, and of its four high ones.
fn look_up(word: u32) -> vec2<u32> {
    let at = unpack4xU8(word);
    let first = codebook[at.x] | (codebook[at.y] << 8u);
    let second = codebook[at.z] | (codebook[at.w] << 8u);
    return vec2((first & 0xffffu) | (second << 16u), (first >> 16u) | (second & 0xffff0000u));
}

// The low nibbles come first, as in Q4_0.
fn coded_run(nibbles: vec4<u32>, scale: f32) -> Quants {
    let a = look_up(nibbles.x);
    let b = look_up(nibbles.y);
    let c = look_up(nibbles.z);
    let d = look_up(nibbles.w);
    return uniform_run(vec4(a.x, b.x, c.x, d.x), vec4(a.y, b.y, c.y, d.y), scale, 0.0);
}

fn sixteen_in_order(nibbles: vec2<u32>) -> vec4<u32> {
    let a = unpack4xU8(nibbles.x);
    let b = unpack4xU8(nibbles.y);
    let even = vec4(codebook[a.x], codebook[a.z], codebook[b.x], codebook[b.z]);
    return even | (vec4(codebook[a.y], codebook[a.w], codebook[b.y], codebook[b.w]) << vec4(16u));
}

// Half of MXFP4's scale, because its codebook has twice its values.
fn mxfp4_scale(exponent: u32) -> f32 {
    return bitcast<f32>(select((exponent - 1u) << 23u, 0x200000u << (exponent & 1u), exponent < 2u));
}
