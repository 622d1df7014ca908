const HALVES = true;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 56u;
    let index = run % 8u;
    let nibbles = vec4(load2(block + 32u + index * 2u) << 8u) >> vec4(0u, 4u, 8u, 12u);
    let points = unpack4xU8(load4(block + index * 4u)) | (nibbles & vec4(0x700u));
    let is_less = (nibbles & vec4(0x800u)) != vec4(0u);
    let last = load8(block + 48u);
    let tops = ((last.x >> 12u) & 0x000f000fu) | ((last.y >> 4u) & 0x0f000f00u);
    let factor = unpack2x16float(tops | (tops >> 12u)).x * 0.125;
    let own = select(last.x, last.y, index >= 4u) >> (index / 2u % 2u * 16u + index % 2u * 6u);
    let scales = factor * vec2(odd(own & 7u), odd((own >> 3u) & 7u));
    return halved_run(shifted(points.xy, is_less.xy), shifted(points.zw, is_less.zw), scales);
}
