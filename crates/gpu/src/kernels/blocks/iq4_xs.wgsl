// A block of eight runs has an f16 factor; a six-bit scale for each run, as 2 bytes of bit pairs and
// 4 of nibbles; and each run's nibbles.

const HALVES = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 136u;
    let index = run % 8u;
    let header = load4(block);
    let low = (load4(block + 4u) >> (index * 4u)) & 15u;
    let high = (header >> (16u + index * 2u)) & 3u;
    let scale = unpack2x16float(header).x * f32(i32(low | (high << 4u)) - 32);
    return coded_run(load16(block + 8u + index * 16u), scale);
}
