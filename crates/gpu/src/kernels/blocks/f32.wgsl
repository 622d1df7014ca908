fn sixteen(at: u32) -> mat4x4<f32> {
    return mat4x4(
        bitcast<vec4<f32>>(load16(at)),
        bitcast<vec4<f32>>(load16(at + 16u)),
        bitcast<vec4<f32>>(load16(at + 32u)),
        bitcast<vec4<f32>>(load16(at + 48u)),
    );
}

fn decode(planes: vec3<u32>, run: u32) -> Run {
    let at = planes.x + run * 128u;
    return Run(sixteen(at), sixteen(at + 64u));
}
