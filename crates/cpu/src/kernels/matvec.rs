//! Quantized weights times a few tokens. Bound by memory bandwidth with one, and by the integer
//! multipliers with four.
//!
//! Eight rows go together, read as they lie in the file. Their headers are decoded at once, a row
//! to a lane, and each block's products are gathered into the same lanes. The tokens share the
//! unpacking. The rows are adjacent in memory, so the next eight are prefetched as one linear stream.

use super::blocks::{Blocks, Format, Groups, PIECE, accumulate, dot_add};
use super::product::Weights;
use super::quantize::{STRETCH, Stretch};
use super::simd::{Isa, Octet, dot_steps, prefetch_bytes};
use crate::grid::Grid;

/// The most tokens that share the unpacking. Their sums and operands fill AVX2's registers.
const TOKENS: usize = 4;

/// Beyond the next eight rows, so that the last of them does not arrive late. Up to four times
/// this measures the same.
const LEAD_BYTES: usize = 1024;

/// Fills the columns of `out` from `first_row` on.
pub fn matvec<S: Isa, B: Format>(
    isa: S,
    out: &mut Grid,
    (weights, first_row): (Weights, usize),
    input: &[Stretch],
    tokens: &[u32],
) {
    let mut row = first_row;
    while row < weights.rows {
        let rows = if row + 8 <= weights.rows { 8 } else { 1 };
        for (number, tokens) in tokens.chunks(TOKENS).enumerate() {
            let kernel = match tokens.len() {
                1 => tile::<S, B, 1>,
                2 => tile::<S, B, 2>,
                3 => tile::<S, B, 3>,
                _ => tile::<S, B, TOKENS>,
            };
            kernel(isa, out, [number * TOKENS, row, rows], &weights, input, tokens);
        }
        row += rows;
    }
}

/// Multiplies eight `rows` or one, from `row` on, by `T` tokens, into `out` from `first` on.
fn tile<S: Isa, B: Format, const T: usize>(
    isa: S,
    out: &mut Grid,
    [first, row, rows]: [usize; 3],
    weights: &Weights,
    input: &[Stretch],
    tokens: &[u32],
) {
    assert!(row + rows <= weights.rows);
    let (count, stretches) = (weights.columns / B::WEIGHTS, weights.columns.div_ceil(STRETCH));
    let inputs: [_; T] = std::array::from_fn(|token| {
        input[tokens[token] as usize * stretches..][..stretches].as_ptr()
    });
    let mut blocks = weights.blocks(row);
    if rows != 8 {
        blocks.strides = [0; 3];
    }
    let ahead = 8 * blocks.strides[0] + LEAD_BYTES;
    let sums = isa.enter(
        #[inline(always)]
        // SAFETY: `isa` vouches for the instructions. The strides reach eight rows that exist, or
        // one row eight times, and a row and each input have `count` blocks.
        || unsafe { eight_rows::<S::Narrow, B, T>(blocks, count, inputs, ahead) },
    );
    for (token, sums) in sums.iter().enumerate() {
        match out.row(first + token)[row..].first_chunk_mut().filter(|_| rows == 8) {
            Some(eight) => *eight = *sums,
            None => out.row(first + token)[row] = sums[0],
        }
    }
}

#[inline(always)]
unsafe fn eight_rows<N: Octet, B: Format, const T: usize>(
    mut blocks: Blocks,
    count: usize,
    inputs: [*const Stretch; T],
    ahead_bytes: usize,
) -> [[f32; 8]; T] {
    let mut upcoming = blocks.planes[0].wrapping_add(ahead_bytes);
    if B::PLANAR {
        for plane in 1..3 {
            let bytes = 8 * blocks.strides[plane];
            prefetch_bytes(blocks.planes[plane].wrapping_add(bytes), bytes);
        }
    }
    let mut groups = Groups::<N>::zeroed();
    let mut multipliers = [[0_i32; 8]; 16];
    let mut sums = [N::splat(0.0); T];
    for number in 0..count {
        let per_stretch = STRETCH / B::WEIGHTS;
        let (stretch, block) = (number / per_stretch, number % per_stretch);
        let mut quants = [std::ptr::null(); T];
        for token in 0..T {
            let stretch = &*inputs[token].add(stretch);
            quants[token] = stretch.quants.as_ptr().add(block * B::WEIGHTS).cast::<u8>();
        }
        let header = B::header(&blocks, &mut groups);
        let mut products = [[N::splat_int(0); 8]; T];
        if B::GROUPS == 1 {
            prefetch_bytes(upcoming, 8 * B::BYTES);
            for row in 0..8 {
                let totals = plain_block::<N, B, T>(blocks.row(row), quants);
                for token in 0..T {
                    products[token][row] = totals[token];
                }
            }
        } else {
            for group in 0..B::GROUPS {
                let prepared = N::multiplier(groups.multipliers[group]);
                N::store_int(multipliers[group].as_mut_ptr().cast(), prepared);
            }
            // Broadcasting from memory is a mere load; from a register it is a slow shuffle.
            let multipliers = std::hint::black_box(&multipliers);
            for row in 0..8 {
                prefetch_bytes(upcoming.wrapping_add(row * B::BYTES), B::BYTES);
                let totals = grouped_block::<N, B, T>(blocks.row(row), quants, multipliers, row);
                for token in 0..T {
                    products[token][row] = totals[token];
                }
            }
        }
        for token in 0..T {
            sums[token] = accumulate::<B, N>(
                sums[token],
                N::sum_rows(products[token]),
                header,
                groups.minimums.as_ptr(),
                &*inputs[token].add(stretch),
                block,
            );
        }
        upcoming = upcoming.wrapping_add(8 * B::BYTES);
        blocks.advance::<B>();
    }
    let mut out = [[0.0; 8]; T];
    for token in 0..T {
        N::store(out[token].as_mut_ptr(), sums[token]);
    }
    out
}

/// For each token, lanes that sum to the products of a block of one group.
#[inline(always)]
unsafe fn plain_block<N: Octet, B: Format, const T: usize>(
    block: *const u8,
    inputs: [*const u8; T],
) -> [N::I; T] {
    const { assert!(!N::SHIFTS_SIGNED) };
    let run = dot_steps::<N>(B::BITS).min(B::PIECES);
    let mut totals = [N::splat_int(0); T];
    for first in 0..B::PIECES / run {
        let mut partials = [N::splat_int(0); T];
        for piece in first * run..(first + 1) * run {
            let quants = B::quants::<N>(block, piece);
            for token in 0..T {
                let input = N::load_int(inputs[token].add(piece * PIECE));
                partials[token] = dot_add::<B, N>(partials[token], quants, input);
            }
        }
        for token in 0..T {
            totals[token] = N::dot_finish(totals[token], partials[token]);
        }
    }
    totals
}

/// For each token, lanes that sum to the products of a block, each group's times its multiplier.
#[inline(always)]
unsafe fn grouped_block<N: Octet, B: Format, const T: usize>(
    block: *const u8,
    inputs: [*const u8; T],
    multipliers: &[[i32; 8]; 16],
    row: usize,
) -> [N::I; T] {
    let mut totals = [N::splat_int(0); T];
    // With several tokens the compiler would keep a loop, and work out each piece's shifts in it.
    macro_rules! pieces {
        ($($piece:literal)*) => {$({
            let quants = B::quants::<N>(block, $piece);
            let multiplier = if B::GROUP == PIECE {
                N::splat_int(multipliers[$piece][row])
            } else {
                N::splat_halves(multipliers[2 * $piece][row], multipliers[2 * $piece + 1][row])
            };
            for token in 0..T {
                let input = N::load_int(inputs[token].add($piece * PIECE));
                let partial = dot_add::<B, N>(N::splat_int(0), quants, input);
                let total = N::dot_finish_scaled(totals[token], partial, multiplier);
                totals[token] = if T == 1 { total } else { N::settled(total) };
            }
        })*};
    }
    const { assert!(B::GROUPS == 1 || B::PIECES == 8) };
    pieces!(0 1 2 3 4 5 6 7);
    totals
}
