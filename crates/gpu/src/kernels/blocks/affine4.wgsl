// MLX's nibbles, in order from the lowest bits up.

const HALVES = false;
const BIASED = true;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let factors = affine_factors(planes, run);
    let bytes = load16(planes.x + run * 16u);
    let even = byte_bits(bytes, 0u, 15u);
    let odd = byte_bits(bytes, 4u, 15u);
    return uniform_run(interleaved(even.xy, odd.xy), interleaved(even.zw, odd.zw), factors.x, factors.y);
}
