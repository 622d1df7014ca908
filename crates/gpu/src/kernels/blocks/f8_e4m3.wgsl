// An E4M3 byte for each weight. Unless SCALE_BYTES is zero, the second plane has a scale for each
// tile, as `spillway_formats::Tiles` describes.

fn tile_scale(plane: u32, run: u32) -> f32 {
    if SCALE_BYTES == 0u {
        return 1.0;
    }
    let row = run / arguments.runs;
    let across = ((arguments.runs - 1u) >> RUN_SHIFT) + 1u;
    let tile = ((row + LEAD) >> ROW_SHIFT) * across + ((run - row * arguments.runs) >> RUN_SHIFT);
    let bits = load_anywhere(plane + tile * SCALE_BYTES, SCALE_BYTES);
    if SCALE_BYTES == 1u {
        return bitcast<f32>(max((bits & 255u) << 23u, 0x400000u));
    }
    return widened(bits, SCALE_TYPE);
}

// With its exponent one place lower, a weight is an f16 of a 256th of its value.
fn four_floats(word: u32, scale: f32) -> vec4<f32> {
    let bytes = vec2(word << 8u, word);
    return unpack4((bytes & vec2(0x80008000u)) | ((bytes >> vec2(1u)) & vec2(0x3f803f80u))).xzyw * scale;
}

fn sixteen_floats(at: u32, scale: f32) -> mat4x4<f32> {
    let w = load_quad(at, FLOATS_ALIGNED);
    return mat4x4(four_floats(w.x, scale), four_floats(w.y, scale), four_floats(w.z, scale), four_floats(w.w, scale));
}

fn decode_floats(planes: vec4<u32>, run: u32) -> Run {
    let scale = 256.0 * tile_scale(planes.y, run);
    return Run(sixteen_floats(planes.x + run * 32u, scale), sixteen_floats(planes.x + run * 32u + 16u, scale));
}
