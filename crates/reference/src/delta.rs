//! The gated delta rule and the convolution. The state is the history, oldest token first, then `[head][value][key]`.

use spillway_ops::{Convolution, Ending, GatedDelta, Rows, State};

use crate::backend::Scalar;
use crate::math;

impl Scalar {
    pub(crate) fn delta(&mut self, out: Rows, delta: &GatedDelta) {
        let State::Delta(heads) = self.manifest.states[delta.state.0] else {
            panic!("the delta rule needs a delta state");
        };
        let mut state = std::mem::take(&mut self.states[delta.sequence.0][delta.state.0]);
        if delta.position == 0 {
            state.fill(0.0);
        }
        for token in 0..out.count {
            let (history, matrices) = state.split_at_mut(heads.history_floats());
            let taps = &self.vectors[delta.convolution.0];
            let weight = |channel, tap| taps[channel * heads.taps + tap];
            let sums = convolve(history, &self.row(delta.mixed, token), weight, 1);
            let mixed = Vec::from_iter(sums.into_iter().map(math::silu));
            let (queries, rest) = mixed.split_at(heads.key_heads * heads.key_width);
            let (keys, values) = rest.split_at(queries.len());
            let (alpha, beta) = (self.row(delta.alpha, token), self.row(delta.beta, token));

            let mut result = Vec::new();
            let matrix_floats = heads.key_width * heads.value_width;
            for (head, matrix) in matrices.chunks_mut(matrix_floats).enumerate() {
                let start = delta.pairing.key_head(head, &heads) * heads.key_width;
                let length = 1.0 / (heads.key_width as f64).sqrt();
                let query = with_length(&queries[start..][..heads.key_width], length);
                let key = with_length(&keys[start..][..heads.key_width], 1.0);
                let rate = self.vectors[delta.decay_rate.0][head];
                let step = |at: usize| alpha[at] + self.vectors[delta.decay_bias.0][at];
                let decays = Vec::from_iter((0..heads.key_width).map(|element| {
                    if !heads.decays_by_channel {
                        return (rate * math::softplus(step(head))).exp();
                    }
                    let step = step(head * heads.key_width + element);
                    (delta.decay_floor * math::sigmoid(-rate * step)).exp()
                }));

                let values = &values[head * heads.value_width..];
                let mut output = Vec::new();
                for (column, value) in matrix.chunks_mut(heads.key_width).zip(values) {
                    column.iter_mut().zip(&decays).for_each(|(cell, decay)| *cell *= decay);
                    let error = value - math::dot(column, &key) as f32;
                    let change = error * math::sigmoid(beta[head]);
                    column.iter_mut().zip(&key).for_each(|(cell, key)| *cell += key * change);
                    output.push(math::dot(column, &query) as f32);
                }
                math::rms_norm(&mut output, &self.vectors[delta.norm.weight.0], delta.norm.epsilon);
                result.extend(output);
            }
            for (result, gate) in result.iter_mut().zip(self.row(delta.gate, token)) {
                *result *= math::activate(delta.activation, gate);
            }
            self.row_mut(out, token).copy_from_slice(&result);
            if token + 1 + delta.tentative == out.count {
                self.states[delta.sequence.0][delta.state.0] = state.clone();
            }
        }
    }

    pub(crate) fn convolution(&mut self, out: Rows, convolution: &Convolution) {
        let Convolution { input, dilation, state, sequence, position, tentative, .. } =
            *convolution;
        let mut history = std::mem::take(&mut self.states[sequence.0][state.0]);
        if position == 0 {
            history.fill(0.0);
        }
        for token in 0..out.count {
            let (row, own) = (self.row(input, token), self.row(convolution.own_weights, token));
            let weights = &self.vectors[convolution.weights.0];
            let taps = weights.len() / row.len();
            let weight = |channel: usize, tap: usize| {
                let group = channel * (own.len() / taps) / row.len();
                let own = own.get(group * taps + taps - 1 - tap);
                weights[tap * row.len() + channel] + own.unwrap_or(&0.0)
            };
            let sums = convolve(&mut history, &row, weight, dilation);
            for ((out, sum), input) in self.row_mut(out, token).iter_mut().zip(sums).zip(row) {
                *out = match convolution.ending {
                    Ending::Silu => math::silu(sum),
                    Ending::Residual { scale, adds: false } => scale * (sum + input),
                    Ending::Residual { scale, adds: true } => *out + scale * (sum + input),
                };
            }
            if token + 1 + tentative == out.count {
                self.states[sequence.0][state.0] = history.clone();
            }
        }
    }
}

/// The sums under the `weight` of each channel and tap. It also moves `input` into `history`.
fn convolve(
    history: &mut [f32],
    input: &[f32],
    weight: impl Fn(usize, usize) -> f32,
    dilation: usize,
) -> Vec<f32> {
    let channels = input.len();
    let window = [history, input].concat();
    history.copy_from_slice(&window[channels..]);
    let mut output = Vec::new();
    for channel in 0..channels {
        let inputs: Vec<f32> =
            window[channel..].iter().step_by(dilation * channels).copied().collect();
        let taps = Vec::from_iter((0..inputs.len()).map(|tap| weight(channel, tap)));
        output.push(math::dot(&inputs, &taps) as f32);
    }
    output
}

fn with_length(head: &[f32], length: f64) -> Vec<f32> {
    let factor = length / (math::dot(head, head) + 1e-6).sqrt();
    head.iter().map(|&x| (f64::from(x) * factor) as f32).collect()
}
