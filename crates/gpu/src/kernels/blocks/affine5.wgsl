fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let w = load16(planes.x + run * 20u);
    let last = load4(planes.x + run * 20u + 16u);
    let low = vec4(w.x, (w.x >> 20u) | (w.y << 12u), w.y >> 8u, (w.y >> 28u) | (w.z << 4u));
    let high = vec4((w.z >> 16u) | (w.w << 16u), w.w >> 4u, (w.w >> 24u) | (last << 8u), last >> 12u);
    return affine_run(planes, run, spread(low, 5u), spread(high, 5u));
}
