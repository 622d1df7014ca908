// The nibbles in order, with an E4M3 scale for every sixteen in the second plane.

const HALVES = true;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let codes = unpack4xU8(load2(planes.y + run * 2u)).xy;
    let magnitudes = bitcast<vec2<u32>>(0.5 * e4m3_magnitudes(codes));
    let bits = select(magnitudes, vec2(0x7fc00000u), (codes & vec2(127u)) == vec2(127u));
    let scales = bitcast<vec2<f32>>(bits | ((codes >> vec2(7u)) << vec2(31u)));
    let w = load16(planes.x + run * 16u);
    return halved_run(sixteen_in_order(w.xy), sixteen_in_order(w.zw), scales);
}
