// F16, or BF16 if BRAIN.

fn four(words: vec2<u32>) -> vec4<f32> {
    if BRAIN {
        return bitcast<vec4<f32>>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
    }
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn sixteen(at: u32) -> mat4x4<f32> {
    let low = load16(at);
    let high = load16(at + 16u);
    return mat4x4(four(low.xy), four(low.zw), four(high.xy), four(high.zw));
}

fn decode(planes: vec3<u32>, run: u32) -> Run {
    let at = planes.x + run * 64u;
    return Run(sixteen(at), sixteen(at + 32u));
}
