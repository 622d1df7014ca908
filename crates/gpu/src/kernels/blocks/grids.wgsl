// For the encodings that store an index for every four or eight weights. A block has eight runs.
// `spillway_formats::dequantize` describes them.
//
// The codebook has a word for each point of four weights. Points of eight weights have only three
// values, so a word holds two of them as digits: each byte has a digit of all four of their halves.

const BIASED = false;

// The digits of two points of eight weights, a byte each.
fn digits(points: vec2<u32>) -> vec4<u32> {
    let both = vec2(codebook[points.x / 2u], codebook[points.y / 2u]) >> (points % 2u * 4u);
    return (both.xxyy >> vec4(0u, 2u, 0u, 2u)) & vec4(0x03030303u);
}

// IQ1's weights are -1, 0 or 1, plus or minus an eighth. This gives eight times that.
fn shifted(points: vec2<u32>, is_less: vec2<bool>) -> vec4<u32> {
    let lowest = select(vec2(121u * 0x01010101u), vec2(119u * 0x01010101u), is_less);
    return (digits(points) * 8u + lowest.xxyy) ^ vec4(0x80808080u);
}

// No magnitude is zero, so the ones that complete the negation never carry.
fn with_signs(magnitudes: vec4<u32>, signs: u32) -> vec4<u32> {
    let ones = bits_to_bytes(signs);
    return (magnitudes ^ (ones * 255u)) + ones;
}

// IQ2's magnitudes are 8, 25 and 43.
fn signed_points(points: vec2<u32>, signs: u32) -> vec4<u32> {
    let own = digits(points);
    return with_signs(own * 17u + (byte_bits(own, 1u, 1u) | vec4(0x08080808u)), signs);
}

fn four_points(at: vec4<u32>) -> vec4<u32> {
    return vec4(codebook[at.x], codebook[at.y], codebook[at.z], codebook[at.w]);
}

// Each byte has seven signs. Its eighth makes the number of minus signs even.
fn completed(sevens: u32) -> u32 {
    let fours = sevens ^ (sevens << 4u);
    let twos = fours ^ (fours << 2u);
    return sevens | ((twos ^ (twos << 1u)) & 0x80808080u);
}

// A run's signs, from four times seven bits in a row.
fn run_signs(word: u32) -> u32 {
    let pairs = (word & 0x3fffu) | ((word << 2u) & 0x3fff0000u);
    return completed((pairs & 0x007f007fu) | ((pairs << 1u) & 0x7f007f00u));
}

fn odd(digit: u32) -> f32 {
    return f32(2u * digit + 1u);
}

// The scales of IQ2_XS and IQ2_S, from the byte at `at`.
fn two_scales(block: u32, at: u32) -> vec2<f32> {
    let nibbles = load1(at);
    return load_half(block) * 0.125 * vec2(odd(nibbles & 15u), odd(nibbles >> 4u));
}
