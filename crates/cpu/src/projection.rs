//! Matrix products, cut into tasks by rows and by tokens.

use std::ops::Range;

use crate::grid::{Grid, run};
use crate::kernels::product::{Input, Weights, product, tile_rows};
use crate::kernels::quantize::{Grain, STRETCH, Stretch, quantize};
use crate::kernels::simd::Isa;
use crate::memory::{carve, room};
use crate::pool::Pool;

/// Tokens in one task: enough to pay for decoding the weights, few enough that their inputs stay
/// in the second-level cache.
pub const TASK_TOKENS: usize = 128;

/// Tokens that are quantized at a time.
pub const BLOCK_TOKENS: usize = 256;

/// A task starts its bands of weights cold, so small matrices get one task a thread.
const TASK_BYTES: usize = 512 << 10;

/// Enough that the threads end within a few percent of each other.
const MOST_THREAD_TASKS: usize = 64;

/// Reading weights from memory takes about as long as multiplying them by this many tokens.
const TOKENS_PER_READ: usize = 8;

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

/// A product, as far as its time goes.
#[derive(Clone, Copy)]
pub struct Size {
    pub rows: usize,
    pub bytes: usize,
    pub tokens: usize,
}

impl Size {
    /// The bytes that one token would go through in the time that a row takes.
    fn row_cost(self) -> usize {
        (self.bytes * (TOKENS_PER_READ - 1 + self.tokens)).div_ceil(self.rows * TOKENS_PER_READ)
    }
}

/// Lays the products' rows end to end, and cuts them into tasks that take equally long. `work` gets
/// each product's number with each run of its rows. The calling thread first does `errand`.
pub fn for_each_run(
    pool: &mut Pool,
    sizes: impl Iterator<Item = Size> + Clone + Sync,
    work: impl Fn(usize, Range<usize>) + Sync,
    errand: impl FnOnce(),
) {
    let total: usize = sizes.clone().map(|size| size.rows * size.row_cost()).sum();
    let tiles = sizes.clone().map(|size| size.rows.div_ceil(tile_rows(size.tokens))).sum();
    let each = (total / TASK_BYTES / pool.threads()).clamp(1, MOST_THREAD_TASKS);
    let tasks = (each * pool.threads()).min(tiles);
    let task = |task: usize| {
        let mut ends = [task, task + 1].map(|task| total * task / tasks);
        for (number, size) in sizes.clone().enumerate() {
            let (cost, tile) = (size.row_cost(), tile_rows(size.tokens));
            let [start, end] = ends.map(|end| (end / cost).next_multiple_of(tile).min(size.rows));
            if start < end {
                work(number, start..end);
            }
            ends = ends.map(|end| end.saturating_sub(size.rows * cost));
        }
    };
    pool.run_beside(tasks, task, errand);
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
    errand: impl FnMut(),
) {
    project_all(isa, pool, workspace, x, &mut [(Grid::new(out, weights.rows), weights)], errand);
}

/// The same for several matrices. Neighbours that take `x` in the same form share its quantization
/// and one barrier.
pub fn project_all<S: Isa>(
    isa: S,
    pool: &mut Pool,
    workspace: &mut [u8],
    x: &[f32],
    products: &mut [(Grid, Weights)],
    mut errand: impl FnMut(),
) {
    let (columns, mut left) = (products[0].1.columns, &*products);
    while !left.is_empty() {
        let grains = left.iter().map(|(_, weights)| Grain::of(weights.encoding));
        let grain = grains.clone().flatten().next();
        let products;
        (products, left) =
            left.split_at(grains.take_while(|own| own.is_none() || *own == grain).count());
        for (block, x) in x.chunks(BLOCK_TOKENS * columns).enumerate() {
            let input = prepare(isa, pool, &mut &mut *workspace, (x, columns), grain);
            let (first, tokens) = (block * BLOCK_TOKENS, x.len() / columns);
            let parts = tokens.div_ceil(TASK_TOKENS);
            let part = |number: usize| {
                let tokens = run(number / products.len(), tokens.div_ceil(parts), tokens);
                (&products[number % products.len()], tokens)
            };
            let sizes = (0..parts * products.len()).map(part).map(|((_, weights), tokens)| Size {
                rows: weights.rows,
                bytes: weights.bytes(),
                tokens: tokens.len(),
            });
            let multiply = |number, rows: Range<usize>| {
                let ((out, weights), tokens) = part(number);
                // SAFETY: each call has its own pair of a run of tokens and a run of a matrix's rows.
                let mut out =
                    unsafe { out.part(first + tokens.start..first + tokens.end, rows.clone()) };
                product(isa, &mut out, weights.slice(rows), input, &IN_ORDER[tokens]);
            };
            for_each_run(pool, sizes, multiply, &mut errand);
        }
    }
}

/// The same for a matrix in groups. Each row of `x` has a part for each, and meets its rows with it.
pub fn project_groups<S: Isa>(
    isa: S,
    pool: &mut Pool,
    workspace: &mut [u8],
    (out, x): (Grid, &[f32]),
    weights: Weights,
    mut errand: impl FnMut(),
) {
    let (columns, grain) = (weights.columns, Grain::of(weights.encoding));
    let groups = x.len() / out.rows() / columns;
    let (group_rows, bytes) = (weights.rows / groups, weights.bytes() / groups);
    for (block, x) in x.chunks(TASK_TOKENS * groups * columns).enumerate() {
        let input = prepare(isa, pool, &mut &mut *workspace, (x, columns), grain);
        let tokens = run(block, TASK_TOKENS, out.rows());
        let sizes = (0..groups).map(|_| Size { rows: group_rows, bytes, tokens: tokens.len() });
        let multiply = |group: usize, rows: Range<usize>| {
            let rows = group * group_rows + rows.start..group * group_rows + rows.end;
            let parts: [u32; TASK_TOKENS] = std::array::from_fn(|at| (at * groups + group) as u32);
            // SAFETY: each call has its own run of the matrix's rows.
            let mut out = unsafe { out.part(tokens.clone(), rows.clone()) };
            product(isa, &mut out, weights.slice(rows), input, &parts[..tokens.len()]);
        };
        for_each_run(pool, sizes, multiply, &mut errand);
    }
}
