// An f16 scale and sixteen bytes, whose low nibbles come first.

fn decode(planes: vec3<u32>, run: u32) -> Run {
    let at = planes.x + run * 18u;
    let scale = unpack2x16float(load2(at)).x;
    let nibbles = load16(at + 2u);
    return Run(
        scaled(byte_bits(nibbles, 0u, 15u), scale, -8.0 * scale),
        scaled(byte_bits(nibbles, 4u, 15u), scale, -8.0 * scale),
    );
}
