const HALVES = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 98u;
    let index = run % 8u;
    let w = load8(block + 2u + index * 8u);
    let rest = load4(block + 66u + index * 4u);
    let signs = run_signs(rest);
    return uniform_run(
        with_signs(four_points(unpack4xU8(w.x)), signs),
        with_signs(four_points(unpack4xU8(w.y)), signs >> 16u),
        load_half(block) * 0.25 * odd(rest >> 28u),
        0.0,
    );
}
