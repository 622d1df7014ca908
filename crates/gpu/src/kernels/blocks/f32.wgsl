fn sixteen_floats(at: u32) -> mat4x4<f32> {
    return mat4x4(
        bitcast<vec4<f32>>(load_quad(at, FLOATS_ALIGNED)),
        bitcast<vec4<f32>>(load_quad(at + 16u, FLOATS_ALIGNED)),
        bitcast<vec4<f32>>(load_quad(at + 32u, FLOATS_ALIGNED)),
        bitcast<vec4<f32>>(load_quad(at + 48u, FLOATS_ALIGNED)),
    );
}

fn decode_floats(planes: vec4<u32>, run: u32) -> Run {
    let at = planes.x + run * 128u;
    return Run(sixteen_floats(at), sixteen_floats(at + 64u));
}
