//! F32, F16 and BF16 weights times `f32` activations.
//!
//! Each output is one vector of running sums along its row, folded at the end. A tile of rows and
//! tokens shares its loads: with one token it is bound by memory, with three by the multipliers.
//! For a few tokens, its rows are chosen as in [`super::walk`].

use spillway_formats::Float;

use super::product::Weights;
use super::simd::{Isa, Lanes};
use super::walk::{Order, Prefetcher, Walk};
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
    let order = if tokens.len() <= 2 * TOKENS { Order::fastest() } else { Order::Adjacent };
    for walk in Walk::over(0..weights.rows, ROWS, order) {
        for one in (0..walk.tiles).map(|tile| walk.part(tile..tile + 1)) {
            let mut done = 0;
            while done < tokens.len() {
                let kernel =
                    if tokens.len() - done < TOKENS { tile::<S, 1> } else { tile::<S, TOKENS> };
                done += kernel(isa, (out, done), one, &weights, input, &tokens[done..]);
            }
        }
    }
}

/// Multiplies a walk's one tile by the first `T` of `tokens`, whose results go to the rows of `out`
/// from `first` on. Returns `T`.
fn tile<S: Isa, const T: usize>(
    isa: S,
    (out, first): (&mut Grid, usize),
    walk: Walk,
    weights: &Weights,
    input: &[f32],
    tokens: &[u32],
) -> usize {
    assert!(walk.end() <= weights.rows);
    let (columns, blocks) = (weights.columns, weights.blocks(walk.first_row));
    let rows = (blocks.planes[0], walk.lane_rows * blocks.strides[0]);
    let ahead = walk.prefetcher(rows.0, blocks.strides[0]);
    let inputs: [_; T] =
        std::array::from_fn(|token| input[tokens[token] as usize * columns..][..columns].as_ptr());
    let sums = isa.enter(
        #[inline(always)]
        // SAFETY: `isa` vouches for the instructions. The rows and the inputs have `columns`
        // elements each, a multiple of 32.
        || unsafe {
            match blocks.float {
                Float::F32 => dots::<S::Wide, T>(Float::F32, rows, ahead, inputs, columns),
                Float::F16 => dots::<S::Wide, T>(Float::F16, rows, ahead, inputs, columns),
                Float::Bf16 => dots::<S::Wide, T>(Float::Bf16, rows, ahead, inputs, columns),
            }
        },
    );
    for (token, sums) in sums.iter().enumerate() {
        let out = out.row(first + token);
        for row in 0..ROWS {
            out[walk.row(0, row)] = sums[row];
        }
    }
    T
}

#[inline(always)]
unsafe fn dots<L: Lanes, const T: usize>(
    float: Float,
    (rows, row_bytes): (*const u8, usize),
    mut ahead: Prefetcher,
    inputs: [*const f32; T],
    columns: usize,
) -> [[f32; ROWS]; T] {
    let step_bytes = L::COUNT * float.bytes();
    let mut sums = [[L::splat(0.0); ROWS]; T];
    for step in 0..columns / L::COUNT {
        ahead.fetch(ROWS * step_bytes, ROWS);
        let mut values = [L::splat(0.0); T];
        for token in 0..T {
            values[token] = L::load(inputs[token].add(step * L::COUNT));
        }
        for row in 0..ROWS {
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
    let mut out = [[0.0; ROWS]; T];
    for token in 0..T {
        for row in 0..ROWS {
            out[token][row] = L::sum(sums[token][row]);
        }
    }
    out
}
