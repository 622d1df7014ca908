const HALVES = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 50u;
    let index = run % 8u;
    let rest = load2(block + 34u + index * 2u);
    let upper = (vec4(rest << 8u) >> vec4(0u, 3u, 6u, 9u)) & vec4(0x700u);
    let points = unpack4xU8(load4(block + 2u + index * 4u)) | upper;
    let is_less = vec2((rest & 0x8000u) != 0u);
    let scale = load_half(block) * 0.125 * odd((rest >> 12u) & 7u);
    return uniform_run(shifted(points.xy, is_less), shifted(points.zw, is_less), scale, 0.0);
}
