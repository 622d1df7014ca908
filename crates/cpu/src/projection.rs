//! Matrix products, cut into tasks by rows and by tokens.

use crate::grid::{Grid, run};
use crate::kernels::product::{Input, Weights, product};
use crate::kernels::quantize::{Grain, STRETCH, Stretch, quantize};
use crate::kernels::simd::Isa;
use crate::memory::{carve, room};
use crate::pool::Pool;

/// Tokens in one task: enough to pay for decoding the weights, few enough that their inputs stay
/// in the second-level cache.
pub const TASK_TOKENS: usize = 128;

/// Tokens that are quantized at a time.
pub const BLOCK_TOKENS: usize = 256;

/// Tasks have whole tiles of rows on every instruction set.
const TILE_ROWS: usize = 32;

/// Each task starts its stream of weights cold, so small matrices get one task a thread.
const TASK_BYTES: usize = 512 << 10;

/// `0, 1, 2, ...`, for inputs that are taken in order.
pub static IN_ORDER: [u32; 1024] = {
    let mut numbers = [0; 1024];
    let mut number = 0;
    while number < numbers.len() {
        numbers[number] = number as u32;
        number += 1;
    }
    numbers
};

/// The workspace that `tokens` quantized rows take.
pub fn quantized_bytes(tokens: usize, columns: usize) -> usize {
    room::<Stretch>(tokens * columns.div_ceil(STRETCH))
}

/// Rows in each task, if `rows` are to make about `parts` tasks.
pub fn task_rows(rows: usize, parts: usize) -> usize {
    rows.div_ceil(parts).next_multiple_of(TILE_ROWS)
}

/// Makes `floats` ready for weights that want `grain`.
pub fn prepare<'a, S: Isa>(
    isa: S,
    pool: &mut Pool,
    workspace: &mut &'a mut [u8],
    (floats, columns): (&'a [f32], usize),
    grain: Option<Grain>,
) -> Input<'a> {
    let Some(grain) = grain else { return Input { floats, stretches: &[] } };
    let width = columns.div_ceil(STRETCH);
    let stretches = carve(workspace, floats.len() / columns * width);
    pool.for_each_row(Grid::new(stretches, width), columns, |token, out| {
        quantize(isa, out, &floats[token * columns..][..columns], grain);
    });
    Input { floats, stretches }
}

/// `out = x · weightsᵀ`. The calling thread does `errand` once for each block of tokens.
pub fn project<S: Isa>(
    isa: S,
    pool: &mut Pool,
    workspace: &mut [u8],
    (out, x): (&mut [f32], &[f32]),
    weights: Weights,
    mut errand: impl FnMut(),
) {
    let Weights { rows, columns, .. } = weights;
    for (out, x) in out.chunks_mut(BLOCK_TOKENS * rows).zip(x.chunks(BLOCK_TOKENS * columns)) {
        let input =
            prepare(isa, pool, &mut &mut *workspace, (x, columns), Grain::of(weights.encoding));
        let (out, tokens) = (Grid::new(out, rows), x.len() / columns);
        let rounds = (weights.bytes() * tokens / TASK_BYTES / pool.threads()).clamp(1, 8);
        let size = task_rows(rows, rounds * pool.threads());
        let (row_parts, token_parts) = (rows.div_ceil(size), tokens.div_ceil(TASK_TOKENS));
        let task = |task| {
            let rows = run(task % row_parts, size, rows);
            let tokens = run(task / row_parts, tokens.div_ceil(token_parts), tokens);
            // SAFETY: each task has its own pair of a run of tokens and a run of rows.
            let mut out = unsafe { out.part(tokens.clone(), rows.clone()) };
            product(isa, &mut out, weights.slice(rows), input, &IN_ORDER[tokens]);
        };
        pool.run_beside(row_parts * token_parts, task, &mut errand);
    }
}
