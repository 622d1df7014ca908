//! Quantized weights times a few tokens. Bound by memory bandwidth with one, and by the integer
//! multipliers with four.
//!
//! Rows go together, a row to a lane, and each run of quants is multiplied as soon as it is decoded.
//! The tokens share the decoding. Which rows go together depends on how the processor reads memory
//! best: see [`Walk`].

use super::blocks::{
    Blocks, Decoder, RUN, Scales, Shape, accumulate, add_partial, dot_add, prepared,
};
use super::product::Weights;
use super::quantize::{STRETCH, Stretch};
use super::simd::{Isa, Lanes, MOST_LANES, Shuffles, dot_steps};
use super::walk::{Order, Prefetcher, Walk};
use crate::grid::{Grid, run};

/// The most tokens that share the decoding. Their sums and operands fill AVX2's registers.
const TOKENS: usize = 4;

/// The most tokens for which each can have four vectors of sums.
const ROW_WISE_TOKENS: usize = 2;

/// Tiles that are done at a time, so that further tokens find them in the cache.
const BATCH_TILES: usize = 8;

/// Fills the columns of `out` from `first_row` on.
pub fn matvec<S: Isa, B: Decoder>(
    isa: S,
    out: &mut Grid,
    (weights, first_row): (Weights, usize),
    input: &[Stretch],
    tokens: &[u32],
) {
    for walk in Walk::over(first_row..weights.rows, S::Wide::COUNT, Order::fastest()) {
        let batch_tiles = if tokens.len() <= TOKENS { walk.tiles } else { BATCH_TILES };
        for batch in 0..walk.tiles.div_ceil(batch_tiles) {
            let some = walk.part(run(batch, batch_tiles, walk.tiles));
            for (number, tokens) in tokens.chunks(TOKENS).enumerate() {
                let kernel = match tokens.len() {
                    1 => tiles::<S, B, 1>,
                    2 => tiles::<S, B, 2>,
                    3 => tiles::<S, B, 3>,
                    _ => tiles::<S, B, TOKENS>,
                };
                kernel(isa, (out, number * TOKENS), some, &weights, input, tokens);
            }
        }
    }
}

/// Multiplies a walk's rows by `T` tokens, whose results go to the rows of `out` from `first` on.
fn tiles<S: Isa, B: Decoder, const T: usize>(
    isa: S,
    (out, first): (&mut Grid, usize),
    walk: Walk,
    weights: &Weights,
    input: &[Stretch],
    tokens: &[u32],
) {
    assert!(walk.end() <= weights.rows && weights.rows == out.width());
    let (count, stretches) =
        (weights.columns / B::Shape::WEIGHTS, weights.columns.div_ceil(STRETCH));
    let inputs: [_; T] = std::array::from_fn(|token| {
        input[tokens[token] as usize * stretches..][..stretches].as_ptr()
    });
    let outputs: [_; T] = std::array::from_fn(|token| out.row(first + token).as_mut_ptr());
    isa.enter(
        #[inline(always)]
        // SAFETY: `isa` vouches for the instructions. The assertion covers the lanes' rows and
        // their outputs, and a row and each input have `count` blocks.
        || unsafe {
            let mut start = weights.blocks(walk.first_row);
            let (row_bytes, lane_rows) = (start.strides, walk.lane_rows);
            start.strides = row_bytes.map(|bytes| bytes * lane_rows);
            start.tile_bytes = row_bytes.map(|bytes| bytes * walk.tile_rows);
            walk.prefetch_start(start.planes[0], row_bytes[0]);
            let mut ahead = walk.prefetcher(start.planes[0], row_bytes[0]);
            for tile in 0..walk.tiles {
                let sums = tile_sums::<S::Wide, B, T>(&mut { start }, count, inputs, &mut ahead);
                for token in 0..T {
                    let out = outputs[token].add(walk.row(tile, 0));
                    if lane_rows == 1 {
                        out.copy_from_nonoverlapping(sums[token].as_ptr(), S::Wide::COUNT);
                    } else {
                        for lane in 0..S::Wide::COUNT {
                            out.add(lane * lane_rows).write(sums[token][lane]);
                        }
                    }
                }
                for plane in 0..3 {
                    start.planes[plane] = start.planes[plane].wrapping_add(start.tile_bytes[plane]);
                }
            }
        },
    );
}

/// One tile's sums.
#[inline(always)]
unsafe fn tile_sums<N: Shuffles, B: Decoder, const T: usize>(
    blocks: &mut Blocks,
    count: usize,
    inputs: [*const Stretch; T],
    ahead: &mut Prefetcher,
) -> [[f32; MOST_LANES]; T] {
    let (weights, groups) = (B::Shape::WEIGHTS, B::Shape::GROUPS);
    let mut scales = Scales::<N>::new();
    let (mut multipliers, mut minimums) = ([N::splat_int(0); 16], [N::splat_int(0); 8]);
    let mut sums = [N::splat(0.0); T];
    for number in 0..count {
        let (stretch, block) = (number / (STRETCH / weights), number % (STRETCH / weights));
        let header = B::header(blocks, &mut scales);
        if groups > 1 {
            for group in 0..groups {
                multipliers[group] = prepared::<B::Shape, N>(header.multiplier::<B::Shape>(group));
            }
        }
        let mut stretches = inputs;
        for token in 0..T {
            stretches[token] = inputs[token].add(stretch);
        }
        let products = if const { B::BYTEWISE && T <= ROW_WISE_TOKENS } {
            row_wise::<N, B, T>(blocks, (stretches, block), ahead)
        } else {
            lane_wise::<N, B, T>(blocks, (stretches, block), &multipliers, ahead)
        };
        for pair in 0..groups / 2 {
            minimums[pair] = header.minimums(pair);
        }
        for token in 0..T {
            sums[token] = accumulate::<B::Shape, N>(
                sums[token],
                products[token],
                [header.scale, header.offset],
                minimums.as_ptr(),
                &*stretches[token],
                block,
            );
        }
        blocks.advance::<B>();
    }
    let mut out = [[0.0; MOST_LANES]; T];
    for token in 0..T {
        N::store(out[token].as_mut_ptr(), sums[token]);
    }
    out
}

/// Prefetches as many bytes as two runs of all lanes take.
#[inline(always)]
fn prefetch_two_runs<N: Lanes, B: Decoder>(ahead: &mut Prefetcher) {
    ahead.fetch(2 * N::COUNT * RUN * B::BYTES / B::Shape::WEIGHTS, N::COUNT);
}

#[inline(always)]
unsafe fn run_of<B: Decoder>(input: *const Stretch, block: usize, run: usize) -> *const i8 {
    (*input).quants.as_ptr().add(block * B::Shape::WEIGHTS + run * RUN)
}

/// The exact products of a block, for each token and row.
#[inline(always)]
unsafe fn lane_wise<N: Shuffles, B: Decoder, const T: usize>(
    blocks: &Blocks,
    (inputs, block): ([*const Stretch; T], usize),
    multipliers: &[N::I; 16],
    ahead: &mut Prefetcher,
) -> [N::I; T] {
    let steps = dot_steps::<N>(B::Shape::BITS).min(if B::PAIRS_RUNS { 8 } else { 4 });
    let (mut totals, mut partials, mut runs) =
        ([N::splat_int(0); T], [N::splat_int(0); T], 0_usize);
    B::quants::<N>(
        blocks,
        #[inline(always)]
        |run, words| {
            if runs.is_multiple_of(2) {
                prefetch_two_runs::<N, B>(ahead);
            }
            let group = run * RUN / B::Shape::GROUP;
            for token in 0..T {
                let input = run_of::<B>(inputs[token], block, run).cast::<i32>();
                for word in 0..4 {
                    let input = N::splat_int(input.add(word).read());
                    partials[token] = dot_add::<B::Shape, N>(partials[token], words[word], input);
                    if (4 * runs + word + 1).is_multiple_of(steps) {
                        let terms = [totals[token], partials[token], multipliers[group]];
                        let number = block * B::Shape::GROUPS + group;
                        totals[token] = add_partial::<B::Shape, N>(terms, inputs[token], number);
                        partials[token] = N::splat_int(0);
                    }
                }
                totals[token] = N::settled(totals[token]);
            }
            runs += 1;
        },
    );
    totals
}

/// The same, with the bytes left as they lie and only the block's sums transposed. That takes fewer
/// instructions, and more registers.
#[inline(always)]
unsafe fn row_wise<N: Shuffles, B: Decoder, const T: usize>(
    blocks: &Blocks,
    (inputs, block): ([*const Stretch; T], usize),
    ahead: &mut Prefetcher,
) -> [N::I; T] {
    let has_room = dot_steps::<N>(B::Shape::BITS) >= B::Shape::WEIGHTS / RUN;
    let (mut sums, mut runs) = ([[N::splat_int(0); 4]; T], 0_usize);
    B::quants::<N>(
        &Blocks { is_transposed: false, ..*blocks },
        #[inline(always)]
        |run, rows| {
            if runs.is_multiple_of(2) {
                prefetch_two_runs::<N, B>(ahead);
            }
            runs += 1;
            for token in 0..T {
                let input = N::load_repeated(run_of::<B>(inputs[token], block, run).cast());
                for row in 0..4 {
                    let sum = sums[token][row];
                    sums[token][row] = N::settled(if has_room {
                        dot_add::<B::Shape, N>(sum, rows[row], input)
                    } else {
                        N::dot_finish(
                            sum,
                            dot_add::<B::Shape, N>(N::splat_int(0), rows[row], input),
                        )
                    });
                }
            }
        },
    );
    let mut totals = [N::splat_int(0); T];
    for token in 0..T {
        if has_room {
            for row in 0..4 {
                sums[token][row] = N::dot_finish(N::splat_int(0), sums[token][row]);
            }
        }
        totals[token] = N::sum_rows(sums[token]);
    }
    totals
}
