// MLX's quants, in order from the lowest bits up: bytes, or nibbles if NIBBLES. Each group has a
// scale in the second plane and a bias in the third.

fn factor(plane: u32, group: u32) -> f32 {
    if arguments.float_type == FLOAT_F32 {
        return bitcast<f32>(load4(plane + group * 4u));
    }
    let bits = load2(plane + group * 2u);
    let brain = arguments.float_type == FLOAT_BF16;
    return select(unpack2x16float(bits).x, bitcast<f32>(bits << 16u), brain);
}

fn nibbles(words: vec2<u32>, scale: f32, bias: f32) -> mat4x4<f32> {
    let bytes = (words.xxyy >> vec4(0u, 4u, 0u, 4u)) & vec4(0x0f0f0f0fu);
    // The even weights of the first word, its odd ones, and the same for the second.
    let w = scaled(bytes, scale, bias);
    return mat4x4(
        vec4(w[0].x, w[1].x, w[0].y, w[1].y),
        vec4(w[0].z, w[1].z, w[0].w, w[1].w),
        vec4(w[2].x, w[3].x, w[2].y, w[3].y),
        vec4(w[2].z, w[3].z, w[2].w, w[3].w),
    );
}

fn decode(planes: vec3<u32>, run: u32) -> Run {
    let scale = factor(planes.y, run >> arguments.group_shift);
    let bias = factor(planes.z, run >> arguments.group_shift);
    if NIBBLES {
        let words = load16(planes.x + run * 16u);
        return Run(nibbles(words.xy, scale, bias), nibbles(words.zw, scale, bias));
    }
    let at = planes.x + run * 32u;
    return Run(scaled(load16(at), scale, bias), scaled(load16(at + 16u), scale, bias));
}
