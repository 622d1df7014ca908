// For MLX's encodings, whose quants lie in order from the lowest bits up.

const HALVES = false;
const BIASED = true;

fn load_float(plane: u32, index: u32, float_type: u32) -> f32 {
    if float_type == FLOAT_F32 {
        return bitcast<f32>(load4(plane + index * 4u));
    }
    return widened(load2(plane + index * 2u), float_type);
}

// The scale and the bias of a run's group, from the second plane and the third.
fn affine_factors(planes: vec4<u32>, run: u32) -> vec2<f32> {
    let group = run >> ((planes.w >> CODE_GROUP) & 3u);
    let float_type = (planes.w >> CODE_FLOAT_TYPE) & 3u;
    return vec2(load_float(planes.y, group, float_type), load_float(planes.z, group, float_type));
}

fn affine_run(planes: vec4<u32>, run: u32, low: vec4<u32>, high: vec4<u32>) -> Quants {
    let factors = affine_factors(planes, run);
    return uniform_run(low, high, factors.x, factors.y);
}
