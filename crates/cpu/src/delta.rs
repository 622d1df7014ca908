//! The gated delta rule, cut into tasks by heads.

use spillway_ops::{Activation, DeltaHeads, GatedDelta, MOST_TENTATIVE_CALL};

use crate::grid::{Grid, run};
use crate::kernels::delta::{Step, convolve, recur};
use crate::kernels::elementwise::{
    bounded_decay, gate_by_sigmoid, gate_by_silu, multiply, scale, sigmoid, sum_of_squares,
};
use crate::kernels::simd::Isa;
use crate::pool::Pool;
use crate::weights::Dense;

/// Tokens whose queries and keys fit in the first-level cache beside a strip of the state.
const BATCH_TOKENS: usize = 8;

/// A gated delta operation with its weights resolved.
pub struct Delta<'a, S> {
    pub isa: S,
    pub operation: &'a GatedDelta,
    pub heads: DeltaHeads,
    pub dense: &'a Dense,
}

impl<S: Isa> Delta<'_, S> {
    /// `state` is each head's convolution history, then each value head's matrix. `workspace` has
    /// room for a copy of `mixed`.
    pub fn run(
        &self,
        pool: &mut Pool,
        (state, workspace): (&mut [f32], &mut [f32]),
        [out, mixed, gate, alpha, beta]: [&mut [f32]; 5],
    ) {
        if self.operation.position == 0 {
            state.fill(0.0);
        }
        let (history, matrices) = state.split_at_mut(self.heads.history_floats());
        let convolved = &mut workspace[..mixed.len()];
        self.convolve(pool, history, convolved, mixed);
        let inputs = [&*convolved, gate, alpha, beta];
        // What tentative tokens do to a strip is lost at the end of their batch.
        let is_long = self.operation.tentative > 0 && self.operation.mixed.count > BATCH_TOKENS;
        let recur = match (is_long, self.heads.decays_by_channel) {
            (false, false) => Self::recur::<BATCH_TOKENS, 0>,
            (true, false) => Self::recur::<MOST_TENTATIVE_CALL, 0>,
            (false, true) => Self::recur::<BATCH_TOKENS, { DeltaHeads::MOST_DECAYS }>,
            (true, true) => Self::recur::<MOST_TENTATIVE_CALL, { DeltaHeads::MOST_DECAYS }>,
        };
        recur(self, pool, matrices, out, inputs);
    }

    fn convolve(&self, pool: &mut Pool, history: &mut [f32], out: &mut [f32], mixed: &[f32]) {
        let DeltaHeads { key_heads, value_heads, key_width, value_width, taps, .. } = self.heads;
        let weights = self.dense.vector(self.operation.convolution);
        let history = Grid::new(history, self.heads.history_floats());
        let out = Grid::new(out, self.heads.channels());
        pool.run(2 * key_heads + value_heads, |head| {
            let (start, width) = match head.checked_sub(2 * key_heads) {
                None => (head * key_width, key_width),
                Some(value_head) => {
                    (2 * key_heads * key_width + value_head * value_width, value_width)
                }
            };
            let kept = start * (taps - 1)..(start + width) * (taps - 1);
            // SAFETY: each task has its own head's channels, and their history.
            let (mut channels, mut history) = unsafe {
                (out.part(0..out.rows(), start..start + width), history.part(0..1, kept))
            };
            for token in 0..channels.rows() {
                channels.row(token).copy_from_slice(&mixed[token * out.width() + start..][..width]);
            }
            let weights = &weights[start * taps..][..width * taps];
            convolve(self.isa, &mut channels, weights, history.row(0), self.operation.tentative);
            if head < 2 * key_heads {
                let length = if head < key_heads { (key_width as f32).sqrt().recip() } else { 1.0 };
                for token in 0..channels.rows() {
                    let row = channels.row(token);
                    scale(row, length / (sum_of_squares(self.isa, row) + 1e-6).sqrt());
                }
            }
        });
    }

    fn recur<const BATCH: usize, const DECAYS: usize>(
        &self,
        pool: &mut Pool,
        matrices: &mut [f32],
        out: &mut [f32],
        [mixed, gate, alpha, beta]: [&[f32]; 4],
    ) {
        let DeltaHeads { key_heads, value_heads, key_width, value_width, .. } = self.heads;
        let Self { isa, operation, dense, .. } = *self;
        let (rates, biases) =
            (dense.vector(operation.decay_rate), dense.vector(operation.decay_bias));
        let is_sigmoid = operation.activation == Activation::Sigmoid;
        let gate_by = if is_sigmoid { gate_by_sigmoid::<S> } else { gate_by_silu::<S> };
        let out = Grid::new(out, value_heads * value_width);
        let matrices = Grid::new(matrices, key_width * value_width);
        pool.for_each_row(matrices, usize::MAX, |head, matrix| {
            let key_head = operation.pairing.key_head(head, &self.heads);
            let columns = head * value_width..(head + 1) * value_width;
            let mut steps = [Step::<DECAYS>::BLANK; BATCH];
            for number in 0..out.rows().div_ceil(BATCH) {
                let tokens = run(number, BATCH, out.rows());
                // SAFETY: each task has its own head's columns.
                let mut values = unsafe { out.part(tokens.clone(), columns.clone()) };
                for (row, (token, step)) in tokens.clone().zip(&mut steps).enumerate() {
                    let (queries, rest) =
                        mixed[token * self.heads.channels()..].split_at(key_heads * key_width);
                    let (keys, all_values) = rest.split_at(key_heads * key_width);
                    step.query[..key_width]
                        .copy_from_slice(&queries[key_head * key_width..][..key_width]);
                    step.key[..key_width]
                        .copy_from_slice(&keys[key_head * key_width..][..key_width]);
                    let at = token * value_heads + head;
                    if DECAYS == 0 {
                        step.decay = (rates[head] * softplus(alpha[at] + biases[head])).exp();
                    } else {
                        let (decays, key) =
                            (&mut step.decays[..key_width], &mut step.decayed_key[..key_width]);
                        decays.copy_from_slice(&alpha[at * key_width..][..key_width]);
                        let biases = &biases[head * key_width..][..key_width];
                        bounded_decay(isa, decays, biases, -rates[head], operation.decay_floor);
                        key.copy_from_slice(&step.key[..key_width]);
                        multiply(isa, key, decays, 1.0);
                    }
                    step.beta = sigmoid(beta[at]);
                    values.row(row).copy_from_slice(&all_values[columns.clone()]);
                }
                recur(isa, matrix, &mut values, &steps[..tokens.len()], operation.tentative);
                for (row, token) in tokens.enumerate() {
                    dense.normalize(isa, values.row(row), operation.norm);
                    gate_by(isa, values.row(row), &gate[token * out.width()..][columns.clone()]);
                }
            }
        });
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}
