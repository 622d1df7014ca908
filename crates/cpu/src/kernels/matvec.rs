//! Quantized weights times one token. Bound by memory bandwidth.
//!
//! Eight rows go together, read as they lie in the file. Their headers are decoded at once, a row
//! to a lane, and each block's products are gathered into the same lanes. The rows are adjacent in
//! memory, so the next eight are prefetched as one linear stream.

use super::blocks::{Blocks, Format, Groups, PIECE, accumulate, dot_add};
use super::product::Weights;
use super::quantize::{STRETCH, Stretch};
use super::simd::{Isa, Octet, dot_steps, prefetch_bytes};

pub fn matvec<S: Isa, B: Format>(isa: S, out: &mut [f32], weights: Weights, input: &[Stretch]) {
    assert!(out.len() == weights.rows && input.len() == weights.columns.div_ceil(STRETCH));
    let count = weights.columns / B::WEIGHTS;
    isa.enter(
        #[inline(always)]
        || {
            let mut row = 0;
            while row < weights.rows {
                let mut blocks = weights.blocks(row);
                let rows = if row + 8 <= weights.rows { 8 } else { 1 };
                if rows == 1 {
                    blocks.strides = [0; 3];
                }
                let ahead = if row + 8 < weights.rows { 8 * blocks.strides[0] } else { 0 };
                // SAFETY: `isa` vouches for the instructions. The strides reach eight rows that
                // exist, or one row eight times, and a row has `count` blocks.
                let sums = unsafe { eight_rows::<S::Narrow, B>(blocks, count, input, ahead) };
                if rows == 8 {
                    out[row..row + 8].copy_from_slice(&sums);
                } else {
                    out[row] = sums[0];
                }
                row += rows;
            }
        },
    );
}

#[inline(always)]
unsafe fn eight_rows<N: Octet, B: Format>(
    mut blocks: Blocks,
    count: usize,
    input: &[Stretch],
    ahead_bytes: usize,
) -> [f32; 8] {
    let mut upcoming = blocks.planes[0].wrapping_add(ahead_bytes);
    if B::PLANAR {
        for plane in 1..3 {
            let bytes = 8 * blocks.strides[plane];
            prefetch_bytes(blocks.planes[plane].wrapping_add(bytes), bytes);
        }
    }
    let mut groups = Groups::<N>::zeroed();
    let mut multipliers = [[0_i32; 8]; 16];
    let mut sums = N::splat(0.0);
    for number in 0..count {
        let per_stretch = STRETCH / B::WEIGHTS;
        let (stretch, block) = (input.get_unchecked(number / per_stretch), number % per_stretch);
        let inputs = stretch.quants.as_ptr().add(block * B::WEIGHTS).cast::<u8>();
        let header = B::header(&blocks, &mut groups);
        let mut products = [N::splat_int(0); 8];
        if B::GROUPS == 1 {
            prefetch_bytes(upcoming, 8 * B::BYTES);
            for row in 0..8 {
                products[row] = plain_block::<N, B>(blocks.row(row), inputs);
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
                products[row] = grouped_block::<N, B>(blocks.row(row), inputs, multipliers, row);
            }
        }
        sums = accumulate::<B, N>(
            sums,
            N::sum_rows(products),
            header,
            groups.minimums.as_ptr(),
            stretch,
            block,
        );
        upcoming = upcoming.wrapping_add(8 * B::BYTES);
        blocks.advance::<B>();
    }
    let mut out = [0.0; 8];
    N::store(out.as_mut_ptr(), sums);
    out
}

/// Lanes that sum to the products of a block of one group.
#[inline(always)]
unsafe fn plain_block<N: Octet, B: Format>(block: *const u8, inputs: *const u8) -> N::I {
    const { assert!(!N::SHIFTS_SIGNED) };
    let run = dot_steps::<N>(B::BITS).min(B::PIECES);
    let mut total = N::splat_int(0);
    for first in 0..B::PIECES / run {
        let mut partial = N::splat_int(0);
        for piece in first * run..(first + 1) * run {
            let inputs = N::load_int(inputs.add(piece * PIECE));
            partial = dot_add::<B, N>(partial, B::quants::<N>(block, piece), inputs);
        }
        total = N::dot_finish(total, partial);
    }
    total
}

/// Lanes that sum to the products of a block, each group's times its multiplier.
#[inline(always)]
unsafe fn grouped_block<N: Octet, B: Format>(
    block: *const u8,
    inputs: *const u8,
    multipliers: &[[i32; 8]; 16],
    row: usize,
) -> N::I {
    let mut total = N::splat_int(0);
    for piece in 0..B::PIECES {
        let inputs = N::load_int(inputs.add(piece * PIECE));
        let partial = dot_add::<B, N>(N::splat_int(0), B::quants::<N>(block, piece), inputs);
        let multiplier = if B::GROUP == PIECE {
            N::splat_int(multipliers[piece][row])
        } else {
            N::splat_halves(multipliers[2 * piece][row], multipliers[2 * piece + 1][row])
        };
        total = N::dot_finish_scaled(total, partial, multiplier);
    }
    total
}
