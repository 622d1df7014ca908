//! Cuts some experts' work into tasks: their inputs, then gate, up and the activation, then down.

use std::ops::Range;

use spillway_cpu::parts::{Grid, Isa, Pool, run};
use spillway_store::Lease;

use crate::gating::join;
use crate::input::{RUN, RUNS, Run, Segment};
use crate::layer::Layer;
use crate::product::{Kernel, MOST_TOKENS};

/// The most runs of an expert's hidden row that a task makes, and of its output.
const HIDDEN_RUNS: usize = 4;
const OUTPUT_RUNS: usize = 16;
/// Picks whose inputs are worth a task.
const TASK_PICKS: usize = 8;

/// One of [`Work::experts`], and up to [`MOST_TOKENS`] of the rows.
pub struct Job {
    pub expert: usize,
    pub rows: Range<usize>,
}

/// Each pick has a row in the last three.
pub struct Work<'a> {
    pub layer: &'a Layer,
    pub experts: &'a [Lease],
    pub jobs: &'a [Job],
    pub picks: &'a [u32],
    /// The rows of all the layer's tokens.
    pub tokens: &'a [Segment],
    pub inputs: &'a mut [Run],
    pub hidden: &'a mut [Run],
    pub outputs: &'a mut [f32],
}

pub fn compute<S: Isa>(pool: &mut Pool, work: Work) {
    let Work { layer, experts, jobs, picks, tokens, inputs, hidden, outputs } = work;
    let (isa, expert) = (S::detect(false).expect("`Processor` checked"), &layer.shape.expert);
    let (width_runs, hidden_runs) = (expert.gate.columns / RUN, expert.down.columns / RUN);
    let [gate, up, down] = [&expert.gate, &expert.up, &expert.down].map(|it| Kernel::new(isa, it));

    let (grid, segments) = (Grid::new(inputs, width_runs), width_runs.div_ceil(RUNS));
    pool.run(picks.len().div_ceil(TASK_PICKS), |task| {
        let rows = run(task, TASK_PICKS, picks.len());
        // SAFETY: each task has its own rows.
        let mut band = unsafe { grid.band(rows.clone()) };
        isa.enter(
            #[inline(always)]
            || {
                for (row, &pick) in picks[rows].iter().enumerate() {
                    let token = &tokens[pick as usize / layer.shape.per_token * segments..];
                    for (number, to) in band.row(row).iter_mut().enumerate() {
                        *to = Run::of(token, number, layer.orders[0]);
                    }
                }
            },
        );
    });

    let (inputs, grid) = (&*inputs, Grid::new(hidden, hidden_runs));
    for_each_span(pool, jobs, [hidden_runs, HIDDEN_RUNS], |Job { expert, rows }, runs| {
        // SAFETY: each task has its own runs of its job's rows.
        let mut out = unsafe { grid.part(rows.clone(), runs.clone()) };
        let inputs = &inputs[rows.start * width_runs..rows.end * width_runs];
        inward(isa, &mut out, (layer, &experts[*expert]), [&gate, &up], runs, inputs);
    });

    let (hidden, grid) = (&*hidden, Grid::new(outputs, expert.down.rows));
    for_each_span(pool, jobs, [width_runs, OUTPUT_RUNS], |Job { expert, rows }, runs| {
        let columns = RUN * runs.start..RUN * runs.end;
        // SAFETY: each task has its own columns of its job's rows.
        let mut out = unsafe { grid.part(rows.clone(), columns.clone()) };
        let hidden = &hidden[rows.start * hidden_runs..rows.end * hidden_runs];
        down.run(&mut out, experts[*expert].parts().as_chunks().0[2], columns, hidden);
    });
}

/// Cuts each job's `runs` into spans of at most so many, of the size that the threads end soonest with.
fn for_each_span(
    pool: &mut Pool,
    jobs: &[Job],
    [runs, most]: [usize; 2],
    work: impl Fn(&Job, Range<usize>) + Sync,
) {
    // A task's start, when nothing has been prefetched, costs about a quarter of a run.
    let time = |size: &usize| {
        (jobs.len() * runs.div_ceil(*size)).div_ceil(pool.threads()) * (4 * size + 1)
    };
    let size = (1..=most).min_by_key(time).unwrap_or(1);
    let spans = runs.div_ceil(size);
    pool.run(jobs.len() * spans, |task| work(&jobs[task / spans], run(task % spans, size, runs)));
}

/// Makes some `runs` of the input of an expert's last matrix.
fn inward<S: Isa>(
    isa: S,
    out: &mut Grid<Run>,
    (layer, expert): (&Layer, &Lease),
    kernels: [&Kernel<S>; 2],
    runs: Range<usize>,
    inputs: &[Run],
) {
    let (shape, Range { start, end }) = (&layer.shape, RUN * runs.start..RUN * runs.end);
    let (height, count) = (shape.expert.gate.rows, end - start);
    let rows = if shape.interleaved {
        let [start, end] = [2 * start, 2 * end];
        [start.min(height)..end.min(height), start.max(height) - height..end.max(height) - height]
    } else {
        [start..end, start..end]
    };
    // For each token, the results of the gate's rows and then of up's.
    let mut floats = [0.0; MOST_TOKENS * 2 * HIDDEN_RUNS * RUN];
    let (mut results, mut column) =
        (Grid::new(&mut floats[..out.rows() * 2 * count], 2 * count), 0);
    for (matrix, rows) in rows.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
        // SAFETY: there is one part at a time.
        let mut part = unsafe { results.part(0..out.rows(), column..column + rows.len()) };
        column += rows.len();
        kernels[matrix].run(&mut part, expert.parts().as_chunks().0[matrix], rows.clone(), inputs);
        let first = (2 * usize::from(expert.expert()) + matrix) * height + rows.start;
        if let Some(biases) = layer.biases.get(first..) {
            for token in 0..part.rows() {
                part.row(token).iter_mut().zip(biases).for_each(|(result, bias)| *result += bias);
            }
        }
    }
    isa.enter(
        #[inline(always)]
        || {
            for token in 0..out.rows() {
                let results = results.row(token);
                for (number, to) in out.row(token).iter_mut().enumerate() {
                    let (mut gates, mut ups) = ([0.0; RUN], [0.0; RUN]);
                    if shape.interleaved {
                        let pairs = &results[2 * RUN * number..][..2 * RUN];
                        for at in 0..RUN {
                            (gates[at], ups[at]) = (pairs[2 * at], pairs[2 * at + 1]);
                        }
                    } else {
                        gates.copy_from_slice(&results[RUN * number..][..RUN]);
                        ups.copy_from_slice(&results[count + RUN * number..][..RUN]);
                    }
                    *to = Run::rounded(&join(shape.gating, gates, ups), layer.orders[1]);
                }
            }
        },
    );
}
