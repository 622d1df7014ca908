//! The values that some encodings' quants stand for. They are part of those encodings' definitions.

pub mod iq1;
pub mod iq2;
pub mod iq3;

/// The table that an encoding's quants index.
#[derive(Clone, Copy, Debug)]
pub enum Codebook {
    /// A value for each nibble.
    Nibbles(&'static [i8; 16]),
    /// Four or eight weights for each index, a signed byte each, the first one lowest.
    Grid(&'static [u32]),
}

/// IQ4_NL's and IQ4_XS's value for each nibble.
pub const IQ4_VALUES: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice MXFP4's and NVFP4's value for each nibble, which makes them whole.
pub const MXFP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The scale that goes with [`MXFP4_VALUES`]: `2^(exponent - 128)`.
pub const fn mxfp4_scale(exponent: u8) -> f32 {
    let exponent = exponent as u32;
    f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 })
}

/// The value of an eight-bit float with four bits of exponent. It has no infinity.
pub const fn e4m3(byte: u8) -> f32 {
    let magnitude = match byte & 0x7f {
        0x7f => f32::NAN,
        small @ 0..8 => small as f32 / 512.0,
        bits => f32::from_bits((bits as u32 + (120 << 3)) << 20),
    };
    if byte < 0x80 { magnitude } else { -magnitude }
}

pub static IQ1_GRID: [u32; 2 * 2048] = spelled_out(&iq1::POINTS, &iq1::VALUES);
pub static IQ2_XXS_GRID: [u32; 2 * 256] = spelled_out(&iq2::XXS, &iq2::MAGNITUDES);
pub static IQ2_XS_GRID: [u32; 2 * 512] = spelled_out(&iq2::XS, &iq2::MAGNITUDES);
pub static IQ2_S_GRID: [u32; 2 * 1024] = spelled_out(&iq2::S, &iq2::MAGNITUDES);
pub static IQ3_XXS_GRID: [u32; 256] = spelled_out(&iq3::XXS, &iq3::XXS_MAGNITUDES);
pub static IQ3_S_GRID: [u32; 512] = spelled_out(&iq3::S, &iq3::S_MAGNITUDES);

/// A byte for each digit of `points`.
const fn spelled_out<const WORDS: usize>(points: &[u16], values: &[u8]) -> [u32; WORDS] {
    let digits = 4 * WORDS / points.len();
    let digit_bits = 16 / digits;
    let mut grid = [0; WORDS];
    let mut index = 0;
    while index < 4 * WORDS {
        let rest = points[index / digits] as usize >> (index % digits * digit_bits);
        grid[index / 4] |= (values[rest % (1 << digit_bits)] as u32) << (index % 4 * 8);
        index += 1;
    }
    grid
}
