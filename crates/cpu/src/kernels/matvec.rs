//! Quantized weights times a few tokens. Bound by memory bandwidth with one, and by the integer
//! multipliers with four.
//!
//! Eight rows go together, a row to a lane, and each run of quants is multiplied as soon as it is
//! decoded. The tokens share the decoding. The matrix is cut into eight bands, and each lane works
//! down its own: a core reads eight streams from memory much faster than it reads one.

use std::ops::Range;

use super::blocks::{Blocks, Format, RUN, Scales, Shape, Words, accumulate, dot_add};
use super::product::Weights;
use super::quantize::{STRETCH, Stretch};
use super::simd::{Isa, Octet, dot_steps, prefetch_bytes};
use crate::grid::{Grid, run};

/// The most tokens that share the decoding. Their sums and operands fill AVX2's registers.
const TOKENS: usize = 4;

/// Rows of each band that are done at a time, so that further tokens find them in the cache.
const BATCH_ROWS: usize = 8;

/// How far each band is prefetched beyond the current block.
const LEAD_BYTES: usize = 256;

/// Runs between prefetches: enough that few lines are asked for twice.
const PREFETCH_RUNS: usize = 2;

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
        // With bands of no rows, every lane takes the same one.
        let band_rows = (weights.rows - row) / 8;
        let rows = band_rows.max(1);
        for batch in 0..rows.div_ceil(BATCH_ROWS) {
            let some = run(batch, BATCH_ROWS, rows);
            for (number, tokens) in tokens.chunks(TOKENS).enumerate() {
                let kernel = match tokens.len() {
                    1 => tiles::<S, B, 1>,
                    2 => tiles::<S, B, 2>,
                    3 => tiles::<S, B, 3>,
                    _ => tiles::<S, B, TOKENS>,
                };
                let lanes = (row + some.start..row + some.end, band_rows);
                kernel(isa, (out, number * TOKENS), lanes, &weights, input, tokens);
            }
        }
        row += (8 * band_rows).max(1);
    }
}

/// Multiplies `rows` of the first band, and the same rows of the others, by `T` tokens. Their
/// results go to the rows of `out` from `first` on.
fn tiles<S: Isa, B: Format, const T: usize>(
    isa: S,
    (out, first): (&mut Grid, usize),
    (rows, band_rows): (Range<usize>, usize),
    weights: &Weights,
    input: &[Stretch],
    tokens: &[u32],
) {
    assert!(rows.end + 7 * band_rows <= weights.rows && weights.rows == out.width());
    let (count, stretches) =
        (weights.columns / B::Shape::WEIGHTS, weights.columns.div_ceil(STRETCH));
    let inputs: [_; T] = std::array::from_fn(|token| {
        input[tokens[token] as usize * stretches..][..stretches].as_ptr()
    });
    let outputs: [_; T] = std::array::from_fn(|token| out.row(first + token).as_mut_ptr());
    let mut blocks = weights.blocks(rows.start);
    blocks.strides = blocks.strides.map(|stride| stride * band_rows);
    isa.enter(
        #[inline(always)]
        // SAFETY: `isa` vouches for the instructions. The assertion covers the lanes' rows and
        // their outputs, and a row and each input have `count` blocks.
        || unsafe {
            let mut turn = 0;
            for row in rows {
                let sums = eight_rows::<S::Narrow, B, T>(&mut blocks, count, inputs, &mut turn);
                for token in 0..T {
                    for lane in 0..8 {
                        outputs[token].add(row + lane * band_rows).write(sums[token][lane]);
                    }
                }
            }
        },
    );
}

/// Leaves `blocks` at the start of the next rows. The lanes take `turn`s to be prefetched.
#[inline(always)]
unsafe fn eight_rows<N: Octet, B: Format, const T: usize>(
    blocks: &mut Blocks,
    count: usize,
    inputs: [*const Stretch; T],
    turn: &mut usize,
) -> [[f32; 8]; T] {
    let (weights, groups) = (B::Shape::WEIGHTS, B::Shape::GROUPS);
    let mut scales = Scales::<N>::new();
    let (mut multipliers, mut minimums) = ([N::splat_int(0); 16], [N::splat_int(0); 8]);
    let mut sums = [N::splat(0.0); T];
    for number in 0..count {
        let (stretch, block) = (number / (STRETCH / weights), number % (STRETCH / weights));
        let header = B::header(blocks, &mut scales);
        if groups > 1 {
            for group in 0..groups {
                multipliers[group] = N::multiplier(header.multiplier(group));
            }
        }
        let (mut products, mut runs) = ([N::splat_int(0); T], 0_usize);
        B::quants::<N>(
            blocks,
            #[inline(always)]
            |run, words| {
                let period = PREFETCH_RUNS.min(weights / RUN);
                if runs.is_multiple_of(period) {
                    let ahead = *turn % 8 * blocks.strides[0] + B::BYTES + LEAD_BYTES;
                    let bytes = 8 * B::BYTES * RUN * period / weights;
                    prefetch_bytes(blocks.planes[0].wrapping_add(ahead), bytes);
                    *turn += 1;
                }
                runs += 1;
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
