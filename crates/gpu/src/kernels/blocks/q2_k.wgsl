// A block of eight runs has a byte for every sixteen weights, with a scale and a minimum in its
// nibbles; 32 bytes of bit pairs for every four runs; and f16 factors for the scales and minimums.

const HALVES = true;
const BIASED = true;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 84u;
    let nibbles = (vec4(load2(block + run % 8u * 2u)) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u);
    let factors = unpack2x16float(load4(block + 80u)) * vec2(1.0, -1.0);
    let pairs = block + 16u + run % 8u / 4u * 32u;
    return Quants(
        byte_bits(load16(pairs), run % 4u * 2u, 3u),
        byte_bits(load16(pairs + 16u), run % 4u * 2u, 3u),
        factors.xyxy * vec4<f32>(nibbles),
    );
}
