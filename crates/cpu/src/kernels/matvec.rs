//! Quantized weights times a few tokens. Bound by memory bandwidth with one, and by the integer
//! multipliers with four.
//!
//! Eight rows go together, a row to a lane, and each run of quants is multiplied as soon as it is
//! decoded. The tokens share the decoding. The rows are adjacent in memory, so the next eight are
//! prefetched as one linear stream.

use super::blocks::{Blocks, Format, RUN, Shape, Words, accumulate, dot_add};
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
    let (count, stretches) =
        (weights.columns / B::Shape::WEIGHTS, weights.columns.div_ceil(STRETCH));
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
    let (weights, groups) = (B::Shape::WEIGHTS, B::Shape::GROUPS);
    let mut upcoming = blocks.planes[0].wrapping_add(ahead_bytes);
    for plane in 1..3 {
        if B::steps(blocks.float)[plane] > 0 {
            let bytes = 8 * blocks.strides[plane];
            prefetch_bytes(blocks.planes[plane].wrapping_add(bytes), bytes);
        }
    }
    let (mut multipliers, mut minimums) = ([N::splat_int(0); 16], [N::splat_int(0); 8]);
    let mut sums = [N::splat(0.0); T];
    for number in 0..count {
        let (stretch, block) = (number / (STRETCH / weights), number % (STRETCH / weights));
        let header = B::header::<N>(&blocks);
        if groups > 1 {
            for group in 0..groups {
                multipliers[group] = N::multiplier(header.multiplier(group));
            }
        }
        let mut products = [N::splat_int(0); T];
        B::quants::<N>(
            &blocks,
            #[inline(always)]
            |run, words| {
                let step_bytes = 8 * B::BYTES * RUN / weights;
                prefetch_bytes(upcoming, step_bytes);
                upcoming = upcoming.wrapping_add(step_bytes);
                let multiplier = multipliers[run * RUN / B::Shape::GROUP];
                for token in 0..T {
                    let quants = (*inputs[token].add(stretch)).quants.as_ptr();
                    let input = quants.add(block * weights + run * RUN).cast();
                    let total = add_run::<N, B::Shape>(products[token], words, input, multiplier);
                    products[token] = N::settled(total);
                }
            },
        );
        for pair in 0..groups / 2 {
            minimums[pair] = header.minimums(pair);
        }
        for token in 0..T {
            sums[token] = accumulate::<B::Shape, N>(
                sums[token],
                products[token],
                [header.scale, header.offset],
                minimums.as_ptr(),
                &*inputs[token].add(stretch),
                block,
            );
        }
        blocks.advance::<B>();
    }
    let mut out = [[0.0; 8]; T];
    for token in 0..T {
        N::store(out[token].as_mut_ptr(), sums[token]);
    }
    out
}

/// `total` plus the products of a run of each row, times its group's multiplier.
#[inline(always)]
unsafe fn add_run<N: Octet, B: Shape>(
    mut total: N::I,
    words: Words<N>,
    input: *const i32,
    multiplier: N::I,
) -> N::I {
    const { assert!(!N::SHIFTS_SIGNED) };
    let steps = dot_steps::<N>(B::BITS).min(4);
    for part in 0..4 / steps {
        let mut partial = N::splat_int(0);
        for word in part * steps..(part + 1) * steps {
            partial = dot_add::<B, N>(partial, words[word], N::splat_int(input.add(word).read()));
        }
        total = if B::GROUPS == 1 {
            N::dot_finish(total, partial)
        } else {
            N::dot_finish_scaled(total, partial, multiplier)
        };
    }
    total
}
