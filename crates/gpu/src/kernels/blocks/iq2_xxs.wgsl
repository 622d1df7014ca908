const HALVES = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 66u;
    let index = run % 8u;
    let w = load8(block + 2u + index * 8u);
    let points = unpack4xU8(w.x);
    let signs = run_signs(w.y);
    let scale = load_half(block) * 0.125 * odd(w.y >> 28u);
    return uniform_run(signed_points(points.xy, signs), signed_points(points.zw, signs >> 16u), scale, 0.0);
}
