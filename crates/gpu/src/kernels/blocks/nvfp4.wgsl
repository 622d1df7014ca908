// A block of two runs has an E4M3 scale for every sixteen weights, and then eight bytes for each of
// those, whose low nibbles come first.

const HALVES = true;

fn sixteen(nibbles: vec2<u32>) -> vec4<u32> {
    return vec4(look_up(nibbles.x), look_up(nibbles.y)).xzyw;
}

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 2u * 36u;
    let codes = unpack4xU8(load2(block + run % 2u * 2u)).xy;
    let scales = select(0.5 * e4m3_magnitudes(codes), vec2(0.0), codes == vec2(127u));
    let w = load16(block + 4u + run % 2u * 16u);
    return halved_run(sixteen(w.xy), sixteen(w.zw), scales);
}
