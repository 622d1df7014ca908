//! The routed experts: the cached ones while the reads fly, then each miss as it lands.
//!
//! Every assignment's output is kept until the layer ends, so that experts can run in any order
//! and still be summed in router order.

use std::ops::Range;

use spillway_ops::{Expert, ExpertBiases, Gating, MixtureShape, Result, VectorId};
use spillway_store::{Lease, Store};

use crate::grid::{Grid, run};
use crate::kernels::elementwise::{PIECE, add_scaled, join};
use crate::kernels::product::{Input, Weights, product};
use crate::kernels::quantize::Grain;
use crate::kernels::simd::Isa;
use crate::memory::{carve, room};
use crate::pool::Pool;
use crate::projection::{IN_ORDER, Size, TASK_TOKENS, for_each_run, prepare, quantized_bytes};
use crate::routing::Routing;
use crate::weights::Dense;

/// The most experts, and the most assignments, that go through each phase together.
const WAVE_EXPERTS: usize = 16;
const WAVE_ROWS: usize = IN_ORDER.len();

/// The workspace that `mix` needs for any number of tokens, and for each token.
pub fn workspace_bytes(shape: &MixtureShape) -> (usize, usize) {
    let (width, hidden) = (shape.expert.gate.rows, shape.expert.gate.columns);
    let wave = 2 * room::<f32>(WAVE_ROWS * width) + quantized_bytes(WAVE_ROWS, width);
    (wave, room::<f32>(shape.per_token * hidden) + 2 * quantized_bytes(1, hidden))
}

/// `residual += scale * Σ weight * expert(x)`, once the store has been asked for the experts.
pub fn mix<'a, S: Isa>(
    shape: &MixtureShape,
    (isa, pool, store, dense): (S, &mut Pool, &mut Store, &Dense),
    mut workspace: &'a mut [u8],
    routing: &Routing,
    (residual, x): (&mut [f32], &'a [f32]),
    scale: f32,
) -> Result<()> {
    let Expert { gate, up, .. } = shape.expert;
    let hidden = gate.columns;
    let outputs = carve::<f32>(&mut workspace, routing.picks.len() * hidden);
    let grains = [gate, up].map(|matrix| Grain::of(matrix.encoding));
    let for_gate = prepare(isa, pool, &mut workspace, (x, hidden), grains[0]);
    let for_up = match grains[1] {
        same if same == grains[0] => for_gate,
        other => prepare(isa, pool, &mut workspace, (x, hidden), other),
    };
    let inputs = [for_gate, for_up];
    let mut layer = Layer { isa, pool, shape, dense, routing, inputs, outputs, workspace };
    // Half of a small cache stays free for the reads that come next.
    let wave_experts = WAVE_EXPERTS.min(store.index().capacity().div_ceil(2));
    while let Some(first) = store.wait()? {
        let mut leases = [const { None }; WAVE_EXPERTS];
        leases[0] = Some(first);
        for lease in &mut leases[1..wave_experts] {
            *lease = store.take()?;
        }
        layer.run_experts(store, leases.iter().flatten());
    }
    assert_eq!(store.remaining(), 0, "a cache with a slot can always make progress");

    let (outputs, per_token) = (&*layer.outputs, routing.per_token);
    let scales = shape.router.expert_scales.map(|scales| dense.vector(scales));
    layer.pool.for_each_row(Grid::new(residual, hidden), per_token * hidden, |token, residual| {
        for pick in token * per_token..(token + 1) * per_token {
            let output = &outputs[routing.assignments[pick] as usize * hidden..][..hidden];
            let own = scales.map_or(1.0, |scales| scales[usize::from(routing.picks[pick])]);
            add_scaled(isa, residual, output, scale * routing.weights[pick] * own);
        }
    });
    Ok(())
}

/// One expert and some of its assignments, which have a wave's rows from `row` on.
#[derive(Clone)]
struct Job<'a> {
    expert: usize,
    weights: [Weights<'a>; 3],
    assignments: Range<usize>,
    row: usize,
}

impl Job<'_> {
    fn rows(&self) -> Range<usize> {
        self.row..self.row + self.assignments.len()
    }
}

struct Layer<'a, S> {
    isa: S,
    pool: &'a mut Pool,
    shape: &'a MixtureShape,
    dense: &'a Dense,
    routing: &'a Routing,
    /// For the gate and for the up projection.
    inputs: [Input<'a>; 2],
    /// A row for each assignment.
    outputs: &'a mut [f32],
    workspace: &'a mut [u8],
}

impl<S: Isa> Layer<'_, S> {
    fn run_experts<'a>(&mut self, store: &mut Store, leases: impl Iterator<Item = &'a Lease>) {
        let mut jobs = [const { None }; WAVE_EXPERTS];
        let (mut count, mut row) = (0, 0);
        for lease in leases {
            let parts = lease.parts();
            let (Expert { gate, up, down }, expert) = (self.shape.expert, lease.expert().into());
            let matrices = [gate, up, down];
            let weights = [0, 1, 2].map(|at| Weights::new(&matrices[at], parts.as_chunks().0[at]));
            let all = self.routing.assignments_of(lease.expert());
            let size = all.len().div_ceil(all.len().div_ceil(TASK_TOKENS));
            for start in all.clone().step_by(size) {
                if count == jobs.len() || row + size > WAVE_ROWS {
                    self.run_wave(store, &jobs[..count], row);
                    (count, row) = (0, 0);
                }
                let job =
                    Job { expert, weights, assignments: start..all.end.min(start + size), row };
                row = job.rows().end;
                jobs[count] = Some(job);
                count += 1;
            }
        }
        self.run_wave(store, &jobs[..count], row);
    }

    fn run_wave(&mut self, store: &mut Store, jobs: &[Option<Job>], rows: usize) {
        let Self { isa, inputs, routing, dense, .. } = *self;
        let MixtureShape { expert: shape, gating, interleaved, biases, .. } = *self.shape;
        let (width, hidden) = (shape.gate.rows, shape.gate.columns);
        let add_bias = |rows: &mut Grid, bias: fn(ExpertBiases) -> VectorId, start: usize| {
            let Some(biases) = biases else { return };
            let bias = &dense.vector(bias(biases))[start..][..rows.width()];
            (0..rows.rows()).for_each(|row| add_scaled(isa, rows.row(row), bias, 1.0));
        };
        let mut workspace = &mut *self.workspace;
        let gates = carve::<f32>(&mut workspace, rows * width);
        let ups = Grid::new(carve::<f32>(&mut workspace, rows * width), width);
        let job_of = |number: usize| jobs[number].as_ref().expect("a wave has no gaps");
        let sizes = |rows, bytes| {
            jobs.iter().flatten().map(move |job| Size { rows, bytes, tokens: job.rows().len() })
        };

        let activations = Grid::new(&mut *gates, width);
        let widen = |number, part: Range<usize>| {
            let job = job_of(number);
            let tokens = &routing.tokens[job.assignments.clone()];
            // SAFETY: each task has its own pair of a job's rows and a run of columns.
            let [mut gates, mut ups] =
                [&activations, &ups].map(|grid| unsafe { grid.part(job.rows(), part.clone()) });
            product(isa, &mut gates, job.weights[0].slice(part.clone()), inputs[0], tokens);
            product(isa, &mut ups, job.weights[1].slice(part.clone()), inputs[1], tokens);
            let halves =
                if interleaved { [2 * job.expert, 2 * job.expert + 1] } else { [job.expert; 2] };
            add_bias(&mut gates, |biases| biases.gate, halves[0] * width + part.start);
            add_bias(&mut ups, |biases| biases.up, halves[1] * width + part.start);
            if !interleaved {
                (0..tokens.len()).for_each(|row| join(isa, gates.row(row), ups.row(row), gating));
            }
        };
        let bytes = shape.gate.bytes() + shape.up.bytes();
        for_each_run(self.pool, sizes(width, bytes), widen, || store.poll());
        if interleaved {
            self.pool.for_each_row(activations, width, |row, first| {
                // SAFETY: each call has its own row.
                let mut second = unsafe { ups.band(row..row + 1) };
                join_interleaved(isa, first, second.row(0), gating);
            });
        }

        let grain = Grain::of(shape.down.encoding);
        let input = prepare(isa, self.pool, &mut workspace, (gates, width), grain);
        let outputs = Grid::new(self.outputs, hidden);
        let narrow = |number, part: Range<usize>| {
            let job = job_of(number);
            // SAFETY: each task has its own pair of a job's assignments and a run of columns.
            let mut out = unsafe { outputs.part(job.assignments.clone(), part.clone()) };
            product(
                isa,
                &mut out,
                job.weights[2].slice(part.clone()),
                input,
                &IN_ORDER[job.rows()],
            );
            add_bias(&mut out, |biases| biases.down, job.expert * hidden + part.start);
        };
        for_each_run(self.pool, sizes(hidden, shape.down.bytes()), narrow, || store.poll());
    }
}

/// Joins each pair of floats in `first` and then `second`, and leaves the results in `first`.
fn join_interleaved<S: Isa>(isa: S, first: &mut [f32], second: &[f32], gating: Gating) {
    for piece in (0..first.len().div_ceil(PIECE)).map(|number| run(number, PIECE, second.len())) {
        let (mut gates, mut ups) = ([0.0; PIECE], [0.0; PIECE]);
        let pairs = first.as_chunks().0.iter().chain(second.as_chunks().0).skip(piece.start);
        for ((gate, up), pair) in gates.iter_mut().zip(&mut ups).zip(pairs) {
            [*gate, *up] = *pair;
        }
        join(isa, &mut gates[..piece.len()], &ups[..piece.len()], gating);
        first[piece.clone()].copy_from_slice(&gates[..piece.len()]);
    }
}
