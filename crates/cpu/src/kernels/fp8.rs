//! FP8 weights times `f32` activations.
//!
//! A byte becomes an `f16` by a shift, and a weight by one product with its tile's scale. From there
//! the arithmetic is that of [`super::floats`]. One token is bound by memory. More tokens share the
//! decoding, so a prompt takes as many of them at once as the registers hold.

use spillway_formats::{Float, TileScale, Tiles};

use super::product::Weights;
use super::simd::{Isa, Lanes};
use super::walk::{Order, Prefetcher, Walk};
use crate::grid::Grid;

const ROWS: usize = 4;
/// With [`ROWS`] rows their sums fill 24 of AVX-512's registers, and with half as many 12 of AVX2's.
const TOKENS: usize = 6;

/// The columns of the narrowest tile.
const RUN: usize = 32;
/// The scales of a row that are made ready together.
const SCALES: usize = 64;
/// What [`Lanes::load_e4m3`] leaves out.
const FACTOR: f32 = 256.0;

pub fn fp8_product<S: Isa>(
    isa: S,
    out: &mut Grid,
    (weights, tiles): (Weights, Option<Tiles>),
    input: &[f32],
    tokens: &[u32],
) {
    let order = if tokens.len() <= TOKENS { Order::fastest() } else { Order::Adjacent };
    for walk in Walk::over(0..weights.rows, ROWS, order) {
        for tile in 0..walk.tiles {
            let rows: [_; ROWS] = std::array::from_fn(|lane| {
                let number = walk.row(tile, lane);
                let [bytes, scales] = weights.row(number);
                Row { number, bytes, scales }
            });
            let mut done = 0;
            while done < tokens.len() {
                let mut task = Task { isa, out, done, tiles, walk, input, tokens: &tokens[done..] };
                done += match tokens.len() - done {
                    TOKENS.. if S::Wide::COUNT == 16 => task.run::<ROWS, TOKENS>(&rows),
                    TOKENS.. => task.run::<{ ROWS / 2 }, TOKENS>(&rows),
                    3.. => task.run::<ROWS, 3>(&rows),
                    2 => task.run::<ROWS, 2>(&rows),
                    _ => task.run::<ROWS, 1>(&rows),
                };
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Row<'a> {
    number: usize,
    bytes: &'a [u8],
    /// Those of the tiles that it crosses.
    scales: &'a [u8],
}

/// The `tokens` that are left, whose results go into `out` from row `done` on.
struct Task<'a, 'b, S> {
    isa: S,
    out: &'a mut Grid<'b>,
    done: usize,
    tiles: Option<Tiles>,
    walk: Walk,
    input: &'a [f32],
    tokens: &'a [u32],
}

impl<S: Isa> Task<'_, '_, S> {
    /// Multiplies `rows`, `R` at a time, by the first `T` tokens. Returns `T`.
    fn run<const R: usize, const T: usize>(&mut self, rows: &[Row]) -> usize {
        let (columns, tiles) = (rows[0].bytes.len(), self.tiles);
        let inputs: [_; T] = std::array::from_fn(|token| {
            self.input[self.tokens[token] as usize * columns..][..columns].as_ptr()
        });
        for rows in rows.as_chunks::<R>().0 {
            let ahead = self.walk.prefetcher(rows[0].bytes.as_ptr(), columns);
            let sums = self.isa.enter(
                #[inline(always)]
                // SAFETY: `isa` vouches for the instructions. The rows and the inputs have `columns`
                // elements each, and both that and a tile's width are multiples of `RUN`.
                || unsafe { dots::<S::Wide, R, T>(rows, ahead, tiles, inputs, columns) },
            );
            for (token, sums) in sums.iter().enumerate() {
                let out = self.out.row(self.done + token);
                rows.iter().zip(sums).for_each(|(row, &sum)| out[row.number] = sum);
            }
        }
        T
    }
}

#[inline(always)]
unsafe fn dots<L: Lanes, const R: usize, const T: usize>(
    rows: &[Row; R],
    mut ahead: Prefetcher,
    tiles: Option<Tiles>,
    inputs: [*const f32; T],
    columns: usize,
) -> [[f32; R]; T] {
    let shift = tiles.map_or(Tiles::WHOLE, |tiles| tiles.column_shift);
    let mut sums = [[L::splat(0.0); R]; T];
    let mut scales = [[FACTOR; SCALES]; R];
    let mut column = 0;
    while column < columns {
        if let Some(tiles) = tiles {
            for row in 0..R {
                widen::<L>(tiles.scale, rows[row].scales, column >> shift, &mut scales[row]);
            }
        }
        let end = columns.min(column + (SCALES << shift));
        while column < end {
            let tile = (column >> shift) % SCALES;
            ahead.fetch(ROWS * RUN, ROWS);
            for step in 0..RUN / L::COUNT {
                let at = column + step * L::COUNT;
                let mut weights = [L::splat(0.0); R];
                for row in 0..R {
                    let values = L::load_e4m3(rows[row].bytes.as_ptr().add(at));
                    weights[row] = L::mul(values, L::splat(scales[row][tile]));
                }
                for token in 0..T {
                    let values = L::load(inputs[token].add(at));
                    for row in 0..R {
                        sums[token][row] = L::fma(weights[row], values, sums[token][row]);
                    }
                }
            }
            column += RUN;
        }
    }
    let mut out = [[0.0; R]; T];
    for token in 0..T {
        for row in 0..R {
            out[token][row] = L::sum(sums[token][row]);
        }
    }
    out
}

/// A row's scales from number `first` on, as far as they reach, times [`FACTOR`].
#[inline(always)]
unsafe fn widen<L: Lanes>(kind: TileScale, bytes: &[u8], first: usize, out: &mut [f32; SCALES]) {
    #[inline(always)]
    fn each<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
        let scales = bytes.as_chunks().0;
        for index in 0..scales.len().min(out.len()) {
            out[index] = FACTOR * value(scales[index]);
        }
    }
    let bytes = &bytes[first * kind.bytes()..];
    match kind {
        TileScale::Float(Float::F32) => each(bytes, out, f32::from_le_bytes),
        TileScale::Float(Float::F16) => {
            let (mut halves, length) = ([0; 2 * SCALES], bytes.len().min(2 * SCALES));
            halves[..length].copy_from_slice(&bytes[..length]);
            for step in 0..SCALES / L::COUNT {
                let values = L::load_f16(halves.as_ptr().add(2 * step * L::COUNT).cast());
                L::store(out.as_mut_ptr().add(step * L::COUNT), L::mul(values, L::splat(FACTOR)));
            }
        }
        TileScale::Float(Float::Bf16) => {
            each(bytes, out, |it| f32::from_bits(u32::from(u16::from_le_bytes(it)) << 16));
        }
        // The smallest is subnormal.
        TileScale::Exponent => {
            each(bytes, out, |[byte]| f32::from_bits((u32::from(byte) << 23).max(1 << 22)));
        }
    }
}
