fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let w = load16(planes.x + run * 16u);
    let shifts = vec4(0u, 16u, 0u, 16u);
    return affine_run(planes, run, spread(w.xxyy >> shifts, 4u), spread(w.zzww >> shifts, 4u));
}
