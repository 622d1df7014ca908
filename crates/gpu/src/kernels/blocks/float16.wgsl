// For the floats of 16 bits, each of which defines `four_floats`.

fn sixteen_floats(at: u32) -> mat4x4<f32> {
    let low = load_quad(at, FLOATS_ALIGNED);
    let high = load_quad(at + 16u, FLOATS_ALIGNED);
    return mat4x4(four_floats(low.xy), four_floats(low.zw), four_floats(high.xy), four_floats(high.zw));
}

fn decode_floats(planes: vec4<u32>, run: u32) -> Run {
    let at = planes.x + run * 64u;
    return Run(sixteen_floats(at), sixteen_floats(at + 32u));
}
