// As Q4_K, with 32 bytes of fifth bits before the nibbles.

const HALVES = false;
const BIASED = true;

// `side` is 0 or 16.
fn sixteen(block: u32, run: u32, side: u32) -> vec4<u32> {
    let low = byte_bits(load16(block + 48u + run / 2u * 32u + side), run % 2u * 4u, 15u);
    return low | (byte_bits(load16(block + 16u + side), run, 1u) << vec4(4u));
}

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 176u;
    let factors = scale_and_minimum(load16(block), run % 8u);
    return uniform_run(sixteen(block, run % 8u, 0u), sixteen(block, run % 8u, 16u), factors.x, -factors.y);
}
