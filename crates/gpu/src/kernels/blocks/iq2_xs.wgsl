const HALVES = true;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 74u;
    let index = run % 8u;
    let entries = load8(block + 2u + index * 8u).xxyy >> vec4(0u, 16u, 0u, 16u);
    let points = entries & vec4(511u);
    let signs = completed(pack4xU8((entries >> vec4(9u)) & vec4(127u)));
    let scales = two_scales(block, block + 66u + index);
    return halved_run(signed_points(points.xy, signs), signed_points(points.zw, signs >> 16u), scales);
}
