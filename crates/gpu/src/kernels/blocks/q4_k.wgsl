// A block of eight runs has two f16 factors, twelve bytes of six-bit scales and minimums, and 32
// bytes of nibbles for every two runs.

const HALVES = false;
const BIASED = true;

// `side` is 0 or 16.
fn sixteen(block: u32, run: u32, side: u32) -> vec4<u32> {
    return byte_bits(load16(block + 16u + run / 2u * 32u + side), run % 2u * 4u, 15u);
}

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let block = planes.x + run / 8u * 144u;
    let factors = scale_and_minimum(load16(block), run % 8u);
    return uniform_run(sixteen(block, run % 8u, 0u), sixteen(block, run % 8u, 16u), factors.x, -factors.y);
}
