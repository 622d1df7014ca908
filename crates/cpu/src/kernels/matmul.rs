//! Quantized weights times many tokens. Bound by the integer multipliers.
//!
//! Two vectors' worth of rows are decoded into panels, where a lane holds four adjacent quants of
//! one row. Four bytes of a token, broadcast, then advance every row at once, and no sum ever has
//! to cross lanes.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::blocks::{
    Blocks, Decoder, RUN, Scales, Shape, accumulate, add_partial, dot_add, prepared,
};
use super::product::Weights;
use super::quantize::{STRETCH, Stretch};
use super::simd::{ByteKernel, Isa, Lanes, Shuffles, dot_steps, prefetch_bytes};
use crate::grid::Grid;

/// Vectors of rows, and tokens, in a tile: eight sums, which leave AVX2 registers for operands.
pub const VECTORS: usize = 2;
const TOKENS: usize = 4;

/// Stretches decoded at a time. Longer rows carry their sums over in the output.
const PANELS: usize = 8;

pub const fn panel_rows<S: Isa>() -> usize {
    VECTORS * S::Wide::COUNT
}

/// One stretch of the rows.
#[repr(C)]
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
            let job = Job::<B::Shape> {
                shape: PhantomData,
                out,
                tokens,
                panels: panels.cast(),
                count,
                input: input[first..].as_ptr(),
                stretches,
                row,
                resumes: first > 0,
                upcoming: next_rows.planes[0],
                upcoming_bytes,
                prefetch_step_bytes: upcoming_bytes.div_ceil(steps).next_multiple_of(64),
            };
            // SAFETY: the panels hold `count` blocks of these rows, and the assertions above cover
            // the inputs and the outputs.
            unsafe { isa.enter_extended(job) };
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
                (*panel).multipliers[block * groups + group][vector] =
                    header.multiplier::<B::Shape>(group);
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
struct Job<'a, 'b, B> {
    shape: PhantomData<B>,
    out: &'a mut Grid<'b>,
    tokens: &'a [u32],
    /// Their layout is the same with the extension and without.
    panels: *mut (),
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

impl<B: Shape> ByteKernel for Job<'_, '_, B> {
    /// Multiplies the panels by all the tokens.
    #[inline(always)]
    unsafe fn run<L: Lanes>(mut self) {
        self.prepare::<L>();
        let mut done = 0;
        while done < self.tokens.len() {
            done += match self.tokens.len() - done {
                1 => self.tile::<L, 1>(done),
                2 | 3 => self.tile::<L, 2>(done),
                _ => self.tile::<L, TOKENS>(done),
            };
        }
    }
}

impl<B: Shape> Job<'_, '_, B> {
    /// Brings the panels to the form that these lanes take.
    #[inline(always)]
    unsafe fn prepare<L: Lanes>(&mut self) {
        for number in 0..self.count {
            let (stretch, block) =
                (number / (STRETCH / B::WEIGHTS), number % (STRETCH / B::WEIGHTS));
            let panel = self.panels.cast::<Panel<L>>().add(stretch);
            for vector in 0..VECTORS {
                if L::PAIRS_TOKENS {
                    for word in (block * B::WEIGHTS / 4..(block + 1) * B::WEIGHTS / 4).step_by(2) {
                        let pair = L::pair_words([
                            (*panel).quants[word][vector],
                            (*panel).quants[word + 1][vector],
                        ]);
                        (*panel).quants[word][vector] = pair[0];
                        (*panel).quants[word + 1][vector] = pair[1];
                    }
                }
                if B::GROUPS > 1 {
                    for group in block * B::GROUPS..(block + 1) * B::GROUPS {
                        let multiplier = &mut (*panel).multipliers[group][vector];
                        *multiplier = prepared::<B, L>(*multiplier);
                    }
                }
            }
        }
    }

    /// Multiplies the panels by `T` tokens from `first` on, and returns `T`.
    #[inline(always)]
    unsafe fn tile<L: Lanes, const T: usize>(&mut self, first: usize) -> usize {
        let (mut inputs, mut outputs) = ([self.input; T], [std::ptr::null_mut(); T]);
        for token in 0..T {
            inputs[token] = self.input.add(self.tokens[first + token] as usize * self.stretches);
            outputs[token] = self.out.row(first + token)[self.row..].as_mut_ptr();
        }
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
            let panel = self.panels.cast::<Panel<L>>().add(stretch);
            let mut stretches = inputs;
            for token in 0..T {
                stretches[token] = inputs[token].add(stretch);
            }
            let products = block_products::<L, B, T>(panel, block, stretches);
            for vector in 0..VECTORS {
                let header = (*panel).headers[block][vector];
                let minimums = (&raw const (*panel).minimums[vector]).cast();
                for token in 0..T {
                    let (sum, input) = (&mut sums[token][vector], &*stretches[token]);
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
        T
    }
}

/// The exact products of one block, for each token and row.
#[inline(always)]
unsafe fn block_products<L: Lanes, B: Shape, const T: usize>(
    panel: *const Panel<L>,
    block: usize,
    inputs: [*const Stretch; T],
) -> [[L::I; VECTORS]; T] {
    let run = dot_steps::<L>(B::BITS).min(B::GROUP / 4).min(8);
    let weights = (&raw const (*panel).quants).cast::<[L::I; VECTORS]>();
    let mut totals = [[L::splat_int(0); VECTORS]; T];
    for part in 0..B::WEIGHTS / 4 / run {
        let first = block * B::WEIGHTS / 4 + part * run;
        let mut words = [std::ptr::null(); T];
        for token in 0..T {
            words[token] = (*inputs[token]).quants.as_ptr().cast::<i32>().add(first);
        }
        let partials = if L::PAIRS_TOKENS {
            paired_partials::<L, T>(weights.add(first), words, run)
        } else {
            partials::<L, B, T>(weights.add(first), words, run)
        };
        let group = block * B::GROUPS + 4 * part * run / B::GROUP;
        for vector in 0..VECTORS {
            let multiplier =
                if B::GROUPS > 1 { (*panel).multipliers[group][vector] } else { L::splat_int(1) };
            for token in 0..T {
                let terms = [totals[token][vector], partials[token][vector], multiplier];
                totals[token][vector] = add_partial::<B, L>(terms, inputs[token], group);
            }
        }
    }
    totals
}

/// The partial sums of so many `words`, for each token and row.
#[inline(always)]
unsafe fn partials<L: Lanes, B: Shape, const T: usize>(
    weights: *const [L::I; VECTORS],
    inputs: [*const i32; T],
    words: usize,
) -> [[L::I; VECTORS]; T] {
    let mut partials = [[L::splat_int(0); VECTORS]; T];
    for word in 0..words {
        let weights = weights.add(word).read();
        for token in 0..T {
            let input = L::splat_int(inputs[token].add(word).read());
            for vector in 0..VECTORS {
                let partial = &mut partials[token][vector];
                *partial = L::settled(dot_add::<B, L>(*partial, weights[vector], input));
            }
        }
    }
    partials
}

/// The same, two tokens at a time. One that is alone is paired with itself.
#[inline(always)]
unsafe fn paired_partials<L: Lanes, const T: usize>(
    weights: *const [L::I; VECTORS],
    inputs: [*const i32; T],
    words: usize,
) -> [[L::I; VECTORS]; T] {
    let mut partials = [[L::splat_int(0); VECTORS]; T];
    for pair in 0..T.div_ceil(2) {
        let (first, second) = (2 * pair, (2 * pair + 1).min(T - 1));
        let mut sums = [[L::splat_int(0); 2]; VECTORS];
        for step in 0..words / 2 {
            let (early, late) = (weights.add(2 * step).read(), weights.add(2 * step + 1).read());
            let inputs = [inputs[first].add(2 * step), inputs[second].add(2 * step)];
            for vector in 0..VECTORS {
                sums[vector] =
                    L::dot_add_pairs(sums[vector], [early[vector], late[vector]], inputs);
            }
        }
        for vector in 0..VECTORS {
            [partials[first][vector], partials[second][vector]] = L::unpair(sums[vector]);
        }
    }
    partials
}
