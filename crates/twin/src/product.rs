//! Quantized weights times some tokens, as in `product.cuh` and `run.cuh`. Bound by memory with a few,
//! and by the integer multipliers with more.
//!
//! A run's products are summed exactly, in integers. A segment is a chain over its runs from zero,
//! and an output is the sum of its segments from left to right.

use std::mem::MaybeUninit;
use std::ops::Range;

use spillway_cpu::parts::{
    Blocks, Decoder, Grid, Isa, Lanes, Order, PerDecoder, Scales, Shape, Weights, dot_steps, find,
    prefetch_far,
};
use spillway_formats::{Encoding, Matrix};

use crate::form::Form;
use crate::gating::ORIGIN;
use crate::input::{RUN, RUNS, Run};
use crate::panel::{Piece, decode};

/// The most tokens that share a panel.
pub const MOST_TOKENS: usize = 16;

type Panel<S> = *mut Piece<<S as Isa>::Wide>;
type Floats<S> = <<S as Isa>::Wide as Lanes>::F;
type Decode<S> = unsafe fn(S, Panel<S>, usize, Form, (&mut Blocks, &mut Scales<<S as Isa>::Wide>));
type Multiply<S> = unsafe fn(S, &Operands<S>, *const Run, *mut Floats<S>);

/// A panel of so many runs, and the runs from one token's input to the next.
struct Operands<S: Isa> {
    panel: Panel<S>,
    runs: usize,
    form: Form,
    stride: usize,
}

/// What an encoding's decoder is like.
#[derive(Clone, Copy)]
pub struct Traits {
    pub order: Order,
    bits: usize,
    has_halves: bool,
}

impl PerDecoder for Traits {
    fn new<B: Decoder>() -> Self {
        Self { order: B::ORDER, bits: B::Shape::BITS, has_halves: B::Shape::GROUP < RUN }
    }
}

struct Decoding<S: Isa>(Decode<S>);

impl<S: Isa> PerDecoder for Decoding<S> {
    fn new<B: Decoder>() -> Self {
        Self(|isa, panel, runs, form, source| {
            isa.enter(
                #[inline(always)]
                // SAFETY: passed on to the caller of the pointer.
                || unsafe { decode::<S::Wide, B>(panel, runs, form, source) },
            )
        })
    }
}

/// The product of one of a layer's matrices, in any of its experts.
pub struct Kernel<'a, S: Isa> {
    isa: S,
    matrix: &'a Matrix,
    form: Form,
    decode: Decode<S>,
    /// For one, two and four tokens.
    multiply: [Multiply<S>; 3],
}

/// `None` if an encoding has no twin.
pub fn traits(encoding: Encoding) -> Option<Traits> {
    Form::of(encoding).and(find(encoding))
}

impl<'a, S: Isa> Kernel<'a, S> {
    /// The encoding must have a twin.
    pub fn new(isa: S, matrix: &'a Matrix) -> Self {
        fn of_width<S: Isa, const BITS: usize>(has_halves: bool) -> [Multiply<S>; 3] {
            if has_halves {
                [multiply::<S, BITS, 2, 1>, multiply::<S, BITS, 2, 2>, multiply::<S, BITS, 2, 4>]
            } else {
                [multiply::<S, BITS, 1, 1>, multiply::<S, BITS, 1, 2>, multiply::<S, BITS, 1, 4>]
            }
        }
        let encoding = matrix.encoding;
        let found = Form::of(encoding).zip(traits(encoding)).zip(find(encoding));
        let ((form, traits), Decoding(decode)) = found.expect("the layer has a twin");
        let has_halves = traits.has_halves && form != Form::Minimums;
        let multiply = match form.bits(traits.bits) {
            8 => of_width::<S, 8>(has_halves),
            ..=4 if const { S::Wide::SHORT_SUMS } => of_width::<S, 4>(has_halves),
            5 if const { S::Wide::SHORT_SUMS } => of_width::<S, 5>(has_halves),
            6 if const { S::Wide::SHORT_SUMS } => of_width::<S, 6>(has_halves),
            _ => of_width::<S, 7>(has_halves),
        };
        Self { isa, matrix, form, decode, multiply }
    }

    /// Row `n` of `out` becomes the products of some `rows` with token `n` of `inputs`.
    pub fn run(&self, out: &mut Grid, planes: [&[u8]; 3], rows: Range<usize>, inputs: &[Run]) {
        let (weights, lanes) = (Weights::new(self.matrix, planes), S::Wide::COUNT);
        let (tokens, runs) = (out.rows(), weights.columns / RUN);
        assert!(
            rows.end <= weights.rows
                && rows.len() == out.width()
                && out.width().is_multiple_of(lanes)
        );
        assert!(tokens <= MOST_TOKENS && inputs.len() == tokens * runs);
        let factor = self.matrix.factor(planes).unwrap_or(1.0);
        let mut panel = MaybeUninit::<[Piece<S::Wide>; RUNS]>::uninit();
        let panel = panel.as_mut_ptr().cast();
        self.isa.enter(
            #[inline(always)]
            // SAFETY: `isa` vouches for the instructions. The assertions cover the lanes' rows, their
            // outputs and the inputs. A segment is whole blocks, and fits the panel.
            || unsafe {
                let mut ahead = Ahead::new(weights.blocks(rows.start), lanes, rows.len(), runs);
                for row in rows.clone().step_by(lanes) {
                    let (mut blocks, mut scales) = (weights.blocks(row), Scales::new());
                    let mut totals = [S::Wide::splat(0.0); MOST_TOKENS];
                    ahead.next_tile();
                    for first in (0..runs).step_by(RUNS) {
                        let (form, stride) = (self.form, runs);
                        let operands =
                            Operands { panel, runs: RUNS.min(runs - first), form, stride };
                        ahead.fetch();
                        (self.decode)(
                            self.isa,
                            panel,
                            operands.runs,
                            form,
                            (&mut blocks, &mut scales),
                        );
                        ahead.fetch();
                        let mut token = 0;
                        while token < tokens {
                            let size = (tokens - token).min(4).ilog2() as usize;
                            let input = inputs.as_ptr().add(token * runs + first);
                            self.multiply[size](
                                self.isa,
                                &operands,
                                input,
                                totals.as_mut_ptr().add(token),
                            );
                            token += 1 << size;
                        }
                    }
                    for token in 0..tokens {
                        let to = out.row(token).as_mut_ptr().add(row - rows.start);
                        S::Wide::store(to, S::Wide::mul(totals[token], S::Wide::splat(factor)));
                    }
                }
            },
        );
    }
}

/// Most cores read a few streams from memory faster than one.
const STREAMS: usize = 4;

/// Prefetches the rows of the next tile, as a few streams, while one is multiplied.
struct Ahead {
    tile: *const u8,
    end: *const u8,
    tile_bytes: usize,
    /// The bytes of each stream, of which so many have been asked for, and so many more are each time.
    stream_bytes: usize,
    done_bytes: usize,
    step_bytes: usize,
}

impl Ahead {
    /// Asks for all of the first tile.
    #[inline(always)]
    fn new(first: Blocks, lanes: usize, rows: usize, runs: usize) -> Self {
        let (tile, tile_bytes) = (first.planes[0], lanes * first.strides[0]);
        let (end, stream_bytes) =
            (tile.wrapping_add(rows * first.strides[0]), tile_bytes / STREAMS);
        let step_bytes = stream_bytes.div_ceil(2 * runs.div_ceil(RUNS)).next_multiple_of(64);
        let mut ahead = Self { tile, end, tile_bytes, stream_bytes, done_bytes: 0, step_bytes };
        while ahead.done_bytes < stream_bytes {
            ahead.fetch();
        }
        for plane in 1..3 {
            prefetch_far(first.planes[plane], rows * first.strides[plane]);
        }
        ahead
    }

    #[inline(always)]
    fn next_tile(&mut self) {
        self.tile = self.tile.wrapping_add(self.tile_bytes);
        self.done_bytes = if self.tile < self.end { 0 } else { self.stream_bytes };
    }

    #[inline(always)]
    fn fetch(&mut self) {
        let bytes = self.step_bytes.min(self.stream_bytes - self.done_bytes);
        for stream in 0..STREAMS {
            prefetch_far(
                self.tile.wrapping_add(stream * self.stream_bytes + self.done_bytes),
                bytes,
            );
        }
        self.done_bytes += bytes;
    }
}

/// Adds a panel's sums to the totals of `T` tokens. A run has `PARTS` scales, and quants of `BITS`.
unsafe fn multiply<S: Isa, const BITS: usize, const PARTS: usize, const T: usize>(
    isa: S,
    &Operands { panel, runs, form, stride }: &Operands<S>,
    inputs: *const Run,
    totals: *mut Floats<S>,
) {
    isa.enter(
        #[inline(always)]
        || {
            let mut sums = [S::Wide::splat(0.0); T];
            for run in 0..runs {
                let mut own = [inputs; T];
                for token in 0..T {
                    own[token] = inputs.add(token * stride + run);
                }
                add_run::<S::Wide, BITS, PARTS, T>(&mut sums, panel.add(run), form, own);
            }
            for token in 0..T {
                *totals.add(token) = S::Wide::add(*totals.add(token), sums[token]);
            }
        },
    );
}

#[inline(always)]
unsafe fn add_run<N: Lanes, const BITS: usize, const PARTS: usize, const T: usize>(
    sums: &mut [N::F; T],
    piece: *const Piece<N>,
    form: Form,
    inputs: [*const Run; T],
) {
    let zero = form.zero() + if BITS == 8 && N::SHIFTS_SIGNED { 128 } else { 0 };
    let (zero, words) = (i32::from(-zero as u16), RUN / 4 / PARTS);
    let steps = dot_steps::<N>(BITS).min(words);
    for part in 0..PARTS {
        let zeros = N::splat_int(if PARTS == 1 { zero | zero << 16 } else { zero << (16 * part) });
        let mut integers = [zeros; T];
        for token in 0..T {
            integers[token] = weighted_sums::<N>(zeros, inputs[token]);
        }
        for group in 0..words / steps {
            let mut partials = [N::splat_int(0); T];
            for step in 0..steps {
                let word = part * words + group * steps + step;
                for token in 0..T {
                    let (partial, weights) = (partials[token], (*piece).words[word]);
                    let input = N::splat_int(inputs[token].cast::<i32>().add(word).read());
                    partials[token] = N::settled(if BITS == 8 {
                        N::dot_add_signed(partial, weights, input)
                    } else {
                        N::dot_add(partial, weights, input)
                    });
                }
            }
            for token in 0..T {
                integers[token] = N::dot_finish(integers[token], partials[token]);
            }
        }
        for token in 0..T {
            add_integers::<N>(
                &mut sums[token],
                integers[token],
                (*piece).scales[part],
                inputs[token],
            );
        }
    }
    if PARTS == 1 && form == Form::Offset {
        for token in 0..T {
            sums[token] = N::fma((*piece).offset, N::splat((*inputs[token]).total), sums[token]);
        }
    } else if PARTS == 1 && form == Form::Minimums {
        for token in 0..T {
            let integers = weighted_sums::<N>((*piece).minimums, inputs[token]);
            add_integers::<N>(&mut sums[token], integers, (*piece).scales[1], inputs[token]);
        }
    }
}

/// The bits of [`ORIGIN`], plus each half of `weights` times the sum of that half of the input.
#[inline(always)]
unsafe fn weighted_sums<N: Lanes>(weights: N::I, input: *const Run) -> N::I {
    let sums = N::splat_int((&raw const (*input).sums).cast::<i32>().read());
    N::pair_dot(N::splat_int(ORIGIN.to_bits() as i32), weights, sums)
}

#[inline(always)]
unsafe fn add_integers<N: Lanes>(sum: &mut N::F, integers: N::I, scale: N::F, input: *const Run) {
    let scaled = N::fma(N::as_float(integers), scale, N::mul(N::splat(-ORIGIN), scale));
    *sum = N::fma(scaled, N::splat((*input).scale), *sum);
}
