// An exponent and the nibbles. Or, if PLANAR, the nibbles in order, and exponents in the second plane.

// Half of the format's scale, because the codebook has twice its values.
fn power(exponent: u32) -> f32 {
    return bitcast<f32>(select((exponent - 1u) << 23u, 0x200000u << (exponent & 1u), exponent < 2u));
}

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    if !PLANAR {
        let at = planes.x + run * 17u;
        return coded_run(load16(at + 1u), power(load1(at)));
    }
    let w = coded_run(load16(planes.x + run * 16u), power(load1(planes.y + run)));
    return Quants(interleaved(w.low.xy, w.high.xy), interleaved(w.low.zw, w.high.zw), w.factors);
}
