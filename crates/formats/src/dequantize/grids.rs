//! The encodings that store an index into a grid for every four or eight weights.
//!
//! A block has 256 weights. All but IQ1_M open with an `f16` factor.

use half::f16;

use super::{bits, half, nibble_in_order};
use crate::codebooks::{IQ1_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID};

/// Weight `index` of a block, from a grid whose points have `weights` weights.
fn coordinate(grid: &[u32], weights: usize, point: usize, index: usize) -> f32 {
    let byte = point * weights + index % weights;
    f32::from(grid[byte / 4].to_le_bytes()[byte % 4] as i8)
}

fn signed(magnitude: f32, sign: usize) -> f32 {
    if sign == 1 { -magnitude } else { magnitude }
}

/// Seven bits give eight weights' signs: the last one makes the number of minus signs even.
fn completed_sign(seven: usize, index: usize) -> usize {
    (seven | (seven.count_ones() as usize % 2) << 7) >> (index % 8) & 1
}

fn odd(digit: usize) -> f32 {
    (2 * digit + 1) as f32
}

/// For every 32 weights: four indices, four times seven signs, and a nibble of scale.
pub fn iq2_xxs(block: &[u8], index: usize) -> f32 {
    let (group, part) = (&block[2 + index / 32 * 8..], index / 8 % 4);
    let scale = half(block) * odd(bits(group, 60, 4)) / 8.0;
    let magnitude = coordinate(&IQ2_XXS_GRID, 8, group[part].into(), index);
    scale * signed(magnitude, completed_sign(bits(group, 32 + 7 * part, 7), index))
}

/// For every eight weights, an index of nine bits and seven signs; a nibble of scale for every 16.
pub fn iq2_xs(block: &[u8], index: usize) -> f32 {
    let entry = &block[2 + index / 8 * 2..];
    let scale = half(block) * odd(nibble_in_order(&block[66..], index / 16).into()) / 8.0;
    let magnitude = coordinate(&IQ2_XS_GRID, 8, bits(entry, 0, 9), index);
    scale * signed(magnitude, completed_sign(bits(entry, 9, 7), index))
}

/// For every eight weights, the low byte of an index; a sign for each weight; the indices' upper
/// bit pairs; a nibble of scale for every 16 weights.
pub fn iq2_s(block: &[u8], index: usize) -> f32 {
    let point = bits(&block[66..], index / 8 * 2, 2) << 8 | usize::from(block[2 + index / 8]);
    let scale = half(block) * odd(nibble_in_order(&block[74..], index / 16).into()) / 8.0;
    scale * signed(coordinate(&IQ2_S_GRID, 8, point, index), bits(&block[34..], index, 1))
}

/// An index for every four weights; for every 32, four times seven signs and a nibble of scale.
pub fn iq3_xxs(block: &[u8], index: usize) -> f32 {
    let group = &block[66 + index / 32 * 4..];
    let scale = half(block) * odd(bits(group, 28, 4)) / 4.0;
    let magnitude = coordinate(&IQ3_XXS_GRID, 4, block[2 + index / 4].into(), index);
    scale * signed(magnitude, completed_sign(bits(group, index / 8 % 4 * 7, 7), index))
}

/// For every four weights, the low byte of an index; those indices' ninth bits; a sign for each
/// weight; a nibble of scale for every 32 weights.
pub fn iq3_s(block: &[u8], index: usize) -> f32 {
    let point = bits(&block[66..], index / 4, 1) << 8 | usize::from(block[2 + index / 4]);
    let scale = half(block) * odd(nibble_in_order(&block[106..], index / 32).into());
    scale * signed(coordinate(&IQ3_S_GRID, 4, point, index), bits(&block[74..], index, 1))
}

/// For every eight weights, the low byte of an index. Then 16 bits for every 32 weights: four
/// indices' upper three bits, three bits of scale, and the sign of an eighth that is added.
pub fn iq1_s(block: &[u8], index: usize) -> f32 {
    let group = &block[34 + index / 32 * 2..];
    let point = bits(group, index / 8 % 4 * 3, 3) << 8 | usize::from(block[2 + index / 8]);
    let shift = signed(0.125, bits(group, 15, 1));
    half(block) * odd(bits(group, 12, 3)) * (coordinate(&IQ1_GRID, 8, point, index) + shift)
}

/// For every eight weights, the low byte of an index; then a nibble, with its upper three bits and
/// the sign of an eighth that is added. Then 16 bits for every 64 weights: four scales of three
/// bits, and a nibble of the `f16` factor.
pub fn iq1_m(block: &[u8], index: usize) -> f32 {
    let factor: usize = (0..4).map(|at| bits(&block[48 + 2 * at..], 12, 4) << (4 * at)).sum();
    let scale = odd(bits(&block[48 + index / 64 * 2..], index / 16 % 4 * 3, 3));
    let nibble = usize::from(nibble_in_order(&block[32..], index / 8));
    let point = (nibble & 7) << 8 | usize::from(block[index / 8]);
    let value = coordinate(&IQ1_GRID, 8, point, index) + signed(0.125, nibble >> 3);
    f16::from_bits(factor as u16).to_f32() * scale * value
}
