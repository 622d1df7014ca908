fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let w = load8(planes.x + run * 8u);
    return affine_run(planes, run, two_bits(w.x), two_bits(w.y));
}
