fn four_floats(pairs: vec2<u32>) -> vec4<f32> {
    return unpack4(pairs);
}
