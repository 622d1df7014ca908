// An f16 scale and 32 signed bytes. Flipping a byte's top bit adds 128 to it.

fn decode(planes: vec3<u32>, run: u32) -> Run {
    let at = planes.x + run * 34u;
    let scale = unpack2x16float(load2(at)).x;
    return Run(
        scaled(load16(at + 2u) ^ vec4(0x80808080u), scale, -128.0 * scale),
        scaled(load16(at + 18u) ^ vec4(0x80808080u), scale, -128.0 * scale),
    );
}
