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
use super::walk::{Prefetcher, Walk};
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
    let mut row = first_row;
    while row < weights.rows {
        let walk = Walk::over(row..weights.rows, S::Wide::COUNT);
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
        row = walk.end(S::Wide::COUNT);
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
    assert!(walk.end(S::Wide::COUNT) <= weights.rows && weights.rows == out.width());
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
            let row_bytes = start.strides;
            start.strides = row_bytes.map(|bytes| bytes * walk.lane_rows);
            start.tile_bytes = row_bytes.map(|bytes| bytes * walk.tile_rows);
            let mut ahead = Prefetcher::new(
                start.planes[0],
                start.strides[0],
                S::Wide::COUNT,
                walk.tile_rows > 1,
            );
            for tile in 0..walk.tiles {
                let sums = lane_rows::<S::Wide, B, T>(&mut { start }, count, inputs, &mut ahead);
                let row = walk.first_row + tile * walk.tile_rows;
                for token in 0..T {
                    for lane in 0..S::Wide::COUNT {
                        outputs[token].add(row + lane * walk.lane_rows).write(sums[token][lane]);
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
unsafe fn lane_rows<N: Shuffles, B: Decoder, const T: usize>(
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
    let steps = dot_steps::<N>(B::Shape::BITS).min(4);
    let (mut totals, mut runs) = ([N::splat_int(0); T], 0_usize);
    B::quants::<N>(
        blocks,
        #[inline(always)]
        |run, words| {
            if runs.is_multiple_of(2) {
                prefetch_two_runs::<N, B>(ahead);
            }
            runs += 1;
            for token in 0..T {
                let (mut total, input) =
                    (totals[token], run_of::<B>(inputs[token], block, run).cast::<i32>());
                for part in 0..4 / steps {
                    let mut partial = N::splat_int(0);
                    for word in part * steps..(part + 1) * steps {
                        let input = N::splat_int(input.add(word).read());
                        partial = dot_add::<B::Shape, N>(partial, words[word], input);
                    }
                    let group = run * RUN / B::Shape::GROUP;
                    let terms = [total, partial, multipliers[group]];
                    total = add_partial::<B::Shape, N>(
                        terms,
                        inputs[token],
                        block * B::Shape::GROUPS + group,
                    );
                }
                totals[token] = N::settled(total);
            }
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
