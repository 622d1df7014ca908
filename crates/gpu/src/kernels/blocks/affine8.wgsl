fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let factors = affine_factors(planes, run);
    // Flipping a byte's top bit takes 128 from it.
    let low = load16(planes.x + run * 32u) ^ vec4(0x80808080u);
    let high = load16(planes.x + run * 32u + 16u) ^ vec4(0x80808080u);
    return uniform_run(low, high, factors.x, fma(128.0, factors.x, factors.y));
}
