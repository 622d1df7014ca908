fn sixteen(w: vec3<u32>) -> vec4<u32> {
    return spread(vec4(w.x, (w.x >> 24u) | (w.y << 8u), (w.y >> 16u) | (w.z << 16u), w.z >> 8u), 6u);
}

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let w = load16(planes.x + run * 24u);
    let last = load8(planes.x + run * 24u + 16u);
    return affine_run(planes, run, sixteen(w.xyz), sixteen(vec3(w.w, last)));
}
