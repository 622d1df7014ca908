//! F32, F16 and BF16 weights times `f32` activations.
//!
//! Each output is one vector of running sums along its row, folded at the end. A tile of rows and
//! tokens shares its loads: with one token it is bound by memory, with three by the multipliers.
//! For a few tokens, its rows are chosen as in [`super::walk`].

use spillway_formats::Float;

use super::product::Weights;
use super::simd::{Isa, Lanes};
use super::walk::{PREFERS_ONE_STREAM, Prefetcher};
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
    let whole = weights.rows / ROWS;
    let is_few = tokens.len() <= 2 * TOKENS;
    let is_one_stream = is_few && *PREFERS_ONE_STREAM;
    let (pitch, step) = if is_few && !is_one_stream { (whole, 1) } else { (1, ROWS) };
    let tiles = (0..whole).map(|tile| (tile * step, ROWS));
    for (row, rows) in tiles.chain((whole * ROWS..weights.rows).map(|row| (row, 1))) {
        let some = weights.slice(row..row + (rows - 1) * pitch + 1);
        let mut done = 0;
        while done < tokens.len() {
            let kernel = match (rows, tokens.len() - done) {
                (ROWS, TOKENS..) => tile::<S, ROWS, TOKENS>,
                (ROWS, _) => tile::<S, ROWS, 1>,
                _ => tile::<S, 1, 1>,
            };
            done +=
                kernel(isa, out, (done, row), (some, pitch, is_one_stream), input, &tokens[done..]);
        }
    }
}

/// Multiplies `R` rows, `pitch` apart, by the first `T` of `tokens`, into `out` from `corner` on.
/// Returns `T`.
fn tile<S: Isa, const R: usize, const T: usize>(
    isa: S,
    out: &mut Grid,
    corner: (usize, usize),
    (weights, pitch, is_one_stream): (Weights, usize, bool),
    input: &[f32],
    tokens: &[u32],
) -> usize {
    assert!(weights.rows > (R - 1) * pitch);
    let (columns, blocks) = (weights.columns, weights.blocks(0));
    let rows = (blocks.planes[0], pitch * blocks.strides[0]);
    let ahead = Prefetcher::new(rows.0, rows.1, R, is_one_stream);
    let inputs: [_; T] =
        std::array::from_fn(|token| input[tokens[token] as usize * columns..][..columns].as_ptr());
    let sums = isa.enter(
        #[inline(always)]
        // SAFETY: `isa` vouches for the instructions. The rows and the inputs have `columns`
        // elements each, a multiple of 32.
        || unsafe {
            match blocks.float {
                Float::F32 => dots::<S::Wide, R, T>(Float::F32, rows, ahead, inputs, columns),
                Float::F16 => dots::<S::Wide, R, T>(Float::F16, rows, ahead, inputs, columns),
                Float::Bf16 => dots::<S::Wide, R, T>(Float::Bf16, rows, ahead, inputs, columns),
            }
        },
    );
    for (token, sums) in sums.iter().enumerate() {
        let out = out.row(corner.0 + token);
        for row in 0..R {
            out[corner.1 + row * pitch] = sums[row];
        }
    }
    T
}

#[inline(always)]
unsafe fn dots<L: Lanes, const R: usize, const T: usize>(
    float: Float,
    (rows, row_bytes): (*const u8, usize),
    mut ahead: Prefetcher,
    inputs: [*const f32; T],
    columns: usize,
) -> [[f32; R]; T] {
    let step_bytes = L::COUNT * float.bytes();
    let mut sums = [[L::splat(0.0); R]; T];
    for step in 0..columns / L::COUNT {
        ahead.fetch(R * step_bytes, R);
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
