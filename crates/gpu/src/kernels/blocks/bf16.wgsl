fn four_floats(pairs: vec2<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>((pairs.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}
