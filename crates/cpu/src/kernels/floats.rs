//! F32, F16 and BF16 weights times `f32` activations.
//!
//! Each output is one vector of running sums along its row, folded at the end. A tile of rows and
//! tokens shares its loads: with one token it is bound by memory, with three by the multipliers.

use spillway_formats::Float;

use super::product::Weights;
use super::simd::{Isa, Lanes, prefetch};
use crate::grid::Grid;

/// Twelve sums, three inputs and a weight fill AVX2's registers.
const ROWS: usize = 4;
const TOKENS: usize = 3;

pub fn float_product<S: Isa>(
    isa: S,
    out: &mut Grid,
    weights: Weights,
    input: &[f32],
    tokens: &[u32],
) {
    let mut row = 0;
    while row < weights.rows {
        let rows = if row + ROWS <= weights.rows { ROWS } else { 1 };
        let some = weights.slice(row..row + rows);
        let mut done = 0;
        while done < tokens.len() {
            let kernel = match (rows, tokens.len() - done) {
                (ROWS, TOKENS..) => tile::<S, ROWS, TOKENS>,
                (ROWS, _) => tile::<S, ROWS, 1>,
                _ => tile::<S, 1, 1>,
            };
            done += kernel(isa, out, (done, row), some, input, &tokens[done..]);
        }
        row += rows;
    }
}

/// Multiplies `R` rows by the first `T` of `tokens`, into `out` from `corner` on. Returns `T`.
fn tile<S: Isa, const R: usize, const T: usize>(
    isa: S,
    out: &mut Grid,
    corner: (usize, usize),
    weights: Weights,
    input: &[f32],
    tokens: &[u32],
) -> usize {
    assert!(weights.rows == R);
    let (columns, blocks) = (weights.columns, weights.blocks(0));
    let rows = blocks.planes[0];
    let inputs: [_; T] =
        std::array::from_fn(|token| input[tokens[token] as usize * columns..][..columns].as_ptr());
    let sums = isa.enter(
        #[inline(always)]
        // SAFETY: `isa` vouches for the instructions. The rows and the inputs have `columns`
        // elements each, a multiple of 32.
        || unsafe {
            match blocks.float {
                Float::F32 => dots::<S::Wide, R, T>(Float::F32, rows, inputs, columns),
                Float::F16 => dots::<S::Wide, R, T>(Float::F16, rows, inputs, columns),
                Float::Bf16 => dots::<S::Wide, R, T>(Float::Bf16, rows, inputs, columns),
            }
        },
    );
    for (token, sums) in sums.iter().enumerate() {
        out.row(corner.0 + token)[corner.1..corner.1 + R].copy_from_slice(sums);
    }
    T
}

#[inline(always)]
unsafe fn dots<L: Lanes, const R: usize, const T: usize>(
    float: Float,
    rows: *const u8,
    inputs: [*const f32; T],
    columns: usize,
) -> [[f32; R]; T] {
    let (row_bytes, step_bytes) = (columns * float.bytes(), L::COUNT * float.bytes());
    let mut sums = [[L::splat(0.0); R]; T];
    for step in 0..columns / L::COUNT {
        if T == 1 {
            for line in 0..(R * step_bytes).div_ceil(64) {
                prefetch(rows.wrapping_add(R * (row_bytes + step * step_bytes) + 64 * line));
            }
        }
        let mut values = [L::splat(0.0); T];
        for token in 0..T {
            values[token] = L::load(inputs[token].add(step * L::COUNT));
        }
        for row in 0..R {
            let from = rows.add(row * row_bytes + step * step_bytes);
            let weights = match float {
                Float::F32 => L::load(from.cast()),
                Float::F16 => L::load_f16(from.cast()),
                Float::Bf16 => L::load_bf16(from.cast()),
            };
            for token in 0..T {
                sums[token][row] = L::fma(weights, values[token], sums[token][row]);
            }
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
