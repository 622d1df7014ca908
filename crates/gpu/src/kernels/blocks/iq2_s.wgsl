const HALVES = true;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 82u;
    let index = run % 8u;
    let upper = (vec4(load1(block + 66u + index)) << vec4(8u, 6u, 4u, 2u)) & vec4(0x300u);
    let points = unpack4xU8(load4(block + 2u + index * 4u)) | upper;
    let signs = load4(block + 34u + index * 4u);
    let scales = two_scales(block, block + 74u + index);
    return halved_run(signed_points(points.xy, signs), signed_points(points.zw, signs >> 16u), scales);
}
