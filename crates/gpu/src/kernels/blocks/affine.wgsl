// MLX's quants, in order from the lowest bits up: bytes, or nibbles if NIBBLES. Each group has a
// scale in the second plane and a bias in the third.

const HALVES = false;
const BIASED = true;

fn group_factor(plane: u32, group: u32, float_type: u32) -> f32 {
    if float_type == FLOAT_F32 {
        return bitcast<f32>(load4(plane + group * 4u));
    }
    let bits = load2(plane + group * 2u);
    return select(unpack2x16float(bits).x, bitcast<f32>(bits << 16u), float_type == FLOAT_BF16);
}

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let group = run >> ((planes.w >> CODE_GROUP) & 3u);
    let float_type = (planes.w >> CODE_FLOAT_TYPE) & 3u;
    let scale = group_factor(planes.y, group, float_type);
    let bias = group_factor(planes.z, group, float_type);
    if NIBBLES {
        let bytes = load16(planes.x + run * 16u);
        let even = byte_bits(bytes, 0u, 15u);
        let odd = byte_bits(bytes, 4u, 15u);
        return uniform_run(interleaved(even.xy, odd.xy), interleaved(even.zw, odd.zw), scale, bias);
    }
    // Flipping a byte's top bit takes 128 from it.
    let low = load16(planes.x + run * 32u) ^ vec4(0x80808080u);
    let high = load16(planes.x + run * 32u + 16u) ^ vec4(0x80808080u);
    return uniform_run(low, high, scale, fma(128.0, scale, bias));
}
