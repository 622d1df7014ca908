fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let w = vec3(load8(planes.x + run * 12u), load4(planes.x + run * 12u + 8u));
    let low = vec4(w.x, w.x >> 12u, (w.x >> 24u) | (w.y << 8u), w.y >> 4u);
    let high = vec4(w.y >> 16u, (w.y >> 28u) | (w.z << 4u), w.z >> 8u, w.z >> 20u);
    return affine_run(planes, run, spread(low, 3u), spread(high, 3u));
}
