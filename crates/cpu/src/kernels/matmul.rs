//! Quantized weights times many tokens. Bound by the integer multipliers.
//!
//! Two vectors' worth of rows are decoded into panels, where a lane holds four adjacent quants of
//! one row. Four bytes of a token, broadcast, then advance every row at once, and no sum ever has
//! to cross lanes.

use std::mem::MaybeUninit;

use super::blocks::{Blocks, Decoder, RUN, Scales, Shape, accumulate, dot_add};
use super::product::Weights;
use super::quantize::{STRETCH, Stretch};
use super::simd::{Isa, Lanes, Shuffles, dot_steps, prefetch_bytes};
use crate::grid::Grid;

/// Vectors of rows, and tokens, in a tile: eight sums, which leave AVX2 registers for operands.
const VECTORS: usize = 2;
const TOKENS: usize = 4;

/// Stretches decoded at a time. Longer rows carry their sums over in the output.
const PANELS: usize = 8;

pub const fn panel_rows<S: Isa>() -> usize {
    VECTORS * S::Wide::COUNT
}

/// One stretch of the rows.
struct Panel<L: Lanes> {
    quants: [[L::I; VECTORS]; STRETCH / 4],
    multipliers: [[L::I; VECTORS]; 16],
    minimums: [[L::I; 8]; VECTORS],
    /// The scale and offset of each block.
    headers: [[[L::F; 2]; VECTORS]; STRETCH / 32],
}

/// Fills the first `weights.rows` columns of `out`.
pub fn matmul<S: Isa, B: Decoder>(
    isa: S,
    out: &mut Grid,
    weights: Weights,
    input: &[Stretch],
    tokens: &[u32],
) {
    let stretches = weights.columns.div_ceil(STRETCH);
    assert!(weights.rows.is_multiple_of(panel_rows::<S>()) && weights.rows <= out.width());
    assert!(out.rows() == tokens.len());
    assert!(tokens.iter().all(|&token| (token as usize + 1) * stretches <= input.len()));
    let mut panels = MaybeUninit::<[Panel<S::Wide>; PANELS]>::uninit();
    let panels = panels.as_mut_ptr().cast::<Panel<S::Wide>>();
    for row in (0..weights.rows).step_by(panel_rows::<S>()) {
        for first in (0..stretches).step_by(PANELS) {
            let count =
                (weights.columns - first * STRETCH).min(PANELS * STRETCH) / B::Shape::WEIGHTS;
            isa.enter(
                #[inline(always)]
                || {
                    for vector in 0..VECTORS {
                        let mut blocks = weights.blocks(row + vector * S::Wide::COUNT);
                        for _ in 0..first * STRETCH / B::Shape::WEIGHTS {
                            blocks.advance::<B>();
                        }
                        // SAFETY: `isa` vouches for the instructions. The vector's rows exist and
                        // have `count` more blocks, which fit in the panels.
                        unsafe { decode::<S::Wide, B>(panels, vector, blocks, count) };
                    }
                },
            );
            let next_rows = weights.blocks(row + panel_rows::<S>());
            let upcoming_bytes = panel_rows::<S>() * next_rows.strides[0];
            let steps = count * tokens.len().div_ceil(TOKENS);
            let mut job = Job {
                panels,
                count,
                input: input[first..].as_ptr(),
                stretches,
                row,
                resumes: first > 0,
                upcoming: next_rows.planes[0],
                upcoming_bytes,
                prefetch_step_bytes: upcoming_bytes.div_ceil(steps).next_multiple_of(64),
            };
            let mut done = 0;
            while done < tokens.len() {
                // SAFETY: the panels hold `count` blocks of these rows, and the assertions above
                // cover the inputs and the outputs.
                done += unsafe {
                    match tokens.len() - done {
                        1 => job.tile::<S, B::Shape, 1>(isa, out, tokens, done),
                        2 | 3 => job.tile::<S, B::Shape, 2>(isa, out, tokens, done),
                        _ => job.tile::<S, B::Shape, TOKENS>(isa, out, tokens, done),
                    }
                };
            }
        }
    }
}

/// Decodes `count` blocks of a vector's rows into the panels.
#[inline(always)]
unsafe fn decode<L: Shuffles, B: Decoder>(
    panels: *mut Panel<L>,
    vector: usize,
    mut blocks: Blocks,
    count: usize,
) {
    let mut scales = Scales::<L>::new();
    let (groups, runs) = (B::Shape::GROUPS, B::Shape::WEIGHTS / RUN);
    for number in 0..count {
        let per_stretch = STRETCH / B::Shape::WEIGHTS;
        let (panel, block) = (panels.add(number / per_stretch), number % per_stretch);
        let header = B::header(&blocks, &mut scales);
        (*panel).headers[block][vector] = [header.scale, header.offset];
        if groups > 1 {
            for group in 0..groups {
                (*panel).multipliers[group][vector] = L::multiplier(header.multiplier(group));
            }
            for pair in 0..groups / 2 {
                (*panel).minimums[vector][pair] = header.minimums(pair);
            }
        }
        B::quants::<L>(
            &blocks,
            #[inline(always)]
            |run, words| {
                for word in 0..4 {
                    (*panel).quants[4 * (block * runs + run) + word][vector] = words[word];
                }
            },
        );
        blocks.advance::<B>();
    }
}

/// Decoded panels, and where their inputs and outputs are.
struct Job<L: Lanes> {
    panels: *const Panel<L>,
    /// Blocks in the panels.
    count: usize,
    /// The first panel's stretch of the first input row, and the stretches in a row.
    input: *const Stretch,
    stretches: usize,
    row: usize,
    resumes: bool,
    /// The part of the next rows' weights that has not been prefetched yet.
    upcoming: *const u8,
    upcoming_bytes: usize,
    /// Spreads that over all the blocks of all the tiles.
    prefetch_step_bytes: usize,
}

impl<L: Lanes> Job<L> {
    /// Multiplies the panels by `T` tokens from `first` on, and returns `T`.
    unsafe fn tile<S: Isa<Wide = L>, B: Shape, const T: usize>(
        &mut self,
        isa: S,
        out: &mut Grid,
        tokens: &[u32],
        first: usize,
    ) -> usize {
        let inputs = std::array::from_fn(|token| {
            self.input.add(tokens[first + token] as usize * self.stretches)
        });
        let outputs = std::array::from_fn(|token| out.row(first + token)[self.row..].as_mut_ptr());
        isa.enter(
            #[inline(always)]
            || self.multiply::<B, T>(inputs, outputs),
        );
        T
    }

    #[inline(always)]
    unsafe fn multiply<B: Shape, const T: usize>(
        &mut self,
        inputs: [*const Stretch; T],
        outputs: [*mut f32; T],
    ) {
        let mut sums = [[L::splat(0.0); VECTORS]; T];
        if self.resumes {
            for token in 0..T {
                for vector in 0..VECTORS {
                    sums[token][vector] = L::load(outputs[token].add(vector * L::COUNT));
                }
            }
        }
        for number in 0..self.count {
            let per_stretch = STRETCH / B::WEIGHTS;
            let (stretch, block) = (number / per_stretch, number % per_stretch);
            if self.upcoming_bytes > 0 {
                let bytes = self.prefetch_step_bytes;
                prefetch_bytes(self.upcoming, bytes);
                self.upcoming = self.upcoming.wrapping_add(bytes);
                self.upcoming_bytes = self.upcoming_bytes.saturating_sub(bytes);
            }
            let panel = self.panels.add(stretch);
            let mut quants = [std::ptr::null(); T];
            for token in 0..T {
                quants[token] = (*inputs[token].add(stretch)).quants.as_ptr().cast();
            }
            let products = block_products::<L, B, T>(panel, block, quants);
            for vector in 0..VECTORS {
                let header = (*panel).headers[block][vector];
                let minimums = (&raw const (*panel).minimums[vector]).cast();
                for token in 0..T {
                    let (sum, input) = (&mut sums[token][vector], &*inputs[token].add(stretch));
                    *sum = accumulate::<B, L>(
                        *sum,
                        products[token][vector],
                        header,
                        minimums,
                        input,
                        block,
                    );
                }
            }
        }
        for token in 0..T {
            for vector in 0..VECTORS {
                L::store(outputs[token].add(vector * L::COUNT), sums[token][vector]);
            }
        }
    }
}

/// The exact products of one block, for each token and row.
#[inline(always)]
unsafe fn block_products<L: Lanes, B: Shape, const T: usize>(
    panel: *const Panel<L>,
    block: usize,
    inputs: [*const i32; T],
) -> [[L::I; VECTORS]; T] {
    let run = dot_steps::<L>(B::BITS).min(B::GROUP / 4).min(8);
    let weights = (&raw const (*panel).quants).cast::<[L::I; VECTORS]>();
    let mut totals = [[L::splat_int(0); VECTORS]; T];
    for part in 0..B::WEIGHTS / 4 / run {
        let mut partials = [[L::splat_int(0); VECTORS]; T];
        for step in 0..run {
            let word = block * B::WEIGHTS / 4 + part * run + step;
            let weights = weights.add(word).read();
            for token in 0..T {
                let input = L::splat_int(inputs[token].add(word).read());
                for vector in 0..VECTORS {
                    let partial = &mut partials[token][vector];
                    *partial = L::settled(dot_add::<B, L>(*partial, weights[vector], input));
                }
            }
        }
        for vector in 0..VECTORS {
            for token in 0..T {
                let (total, partial) = (totals[token][vector], partials[token][vector]);
                totals[token][vector] = if B::GROUPS == 1 {
                    L::dot_finish(total, partial)
                } else {
                    let multiplier = (*panel).multipliers[4 * part * run / B::GROUP][vector];
                    L::dot_finish_scaled(total, partial, multiplier)
                };
            }
        }
    }
    totals
}
