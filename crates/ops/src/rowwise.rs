//! The operations that make each row of a result from the same row of their inputs.

use crate::{Rows, VectorId};

/// The residual streams that [`Rowwise::MixStreams`] mixes.
pub const MIXED_STREAMS: usize = 4;
/// A token's weights for them: `read[s]`, then `write[s]`, then `mix[s][d]`.
pub const STREAM_WEIGHTS: usize = MIXED_STREAMS * (2 + MIXED_STREAMS);
/// The most streams in the rows of [`Rowwise::AttendStreams`].
pub const MOST_ATTENDED_STREAMS: usize = 31;

/// What becomes of the rows `x`. A vector that is shorter than a row repeats along it.
///
/// Some treat a row as *streams*: equal parts, one after another, as many as the widths imply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rowwise {
    /// `x = value`, whatever it held.
    Fill(f32),
    /// `x *= factor`.
    Scale(f32),
    /// `x += vector`.
    AddVector(VectorId),
    /// `x *= vector`.
    MultiplyVector(VectorId),
    /// `x += rows`. They are as wide as `x`, and either one row or as many.
    Add(Rows),
    /// `x *= rows`, on the same terms.
    Multiply(Rows),
    /// `x *= sigmoid(rows)`. They are as wide as `x`.
    Gate(Rows),
    /// `x *= weight`. Then each run of `group` floats is multiplied by
    /// `min(1, limit / (its length + 1e-6))`, and by its row's one float of `factors`.
    Clip { group: usize, limit: f32, weight: Option<VectorId>, factors: Option<Rows> },
    /// The softmax of each row's first `columns`. The rest of the row becomes zero, whatever it held.
    Softmax { columns: usize },
    /// `x = activation(scale * x)`.
    Activate { activation: Activation, scale: f32 },
    /// `x = silu(min(x, limit)) * up`, with `up` held within ±`limit`.
    ClampedSwiglu { up: Rows, limit: f32 },
    /// Rows of `x` and of `from` are each cut into `parts` equal parts. Each part of `x` gets, from
    /// its column `to_column` on, `columns` floats of the same part of `from`, from `from_column`
    /// on. The rest of `x` is unchanged.
    Copy { from: Rows, parts: usize, from_column: usize, to_column: usize, columns: usize },
    /// Turns adjacent pairs among the last floats of each head. `angles` has a token's
    /// cosines and then its sines, one of each for a pair.
    Rotate { angles: Rows, head_width: usize },
    /// Every stream of `x`, which may be the only one, becomes a copy of the rows.
    Repeat(Rows),
    /// Each run of `group` floats is normalized by itself: less its mean if `centered`, and then
    /// divided by `sqrt(mean(squares) + epsilon)`. `x` is that, times `weight`.
    Normalize { from: Rows, group: usize, centered: bool, weight: Option<VectorId>, epsilon: f32 },
    /// `x = mean(sigmoid(gates[s]) * streams[s])` over the streams `s`. `gates` is as wide as they are.
    MergeStreams { streams: Rows, gates: Rows },
    /// `x[s] += scale * sigmoid(gate_scale * gates[s]) * from`, with one gate for each stream `s`.
    AddToStreams { from: Rows, gates: Rows, gate_scale: f32, scale: f32 },
    /// One float for each stream `s`: `sign(d) * sqrt(max(|d|, 1e-6))`, where `d` is
    /// `keys[s] · queries[s] / sqrt(a stream's width)`, and the sign of zero is zero.
    MatchStreams { keys: Rows, queries: Rows },
    /// Turns logits into [`STREAM_WEIGHTS`], or into `read` alone if `x` is only that wide. Each of
    /// the three parts has one of the `scales`, and `z = scale * x + biases`.
    ///
    /// ```text
    /// read  = sigmoid(z) + epsilon
    /// write = 2 * sigmoid(z)
    /// mix   = softmax(z[s]) + epsilon, for each s
    /// ```
    ///
    /// Sinkhorn's `iterations` then divide each row of `mix` by its sum plus `epsilon`, and each
    /// column likewise. The first leaves out the rows.
    WeighStreams { scales: VectorId, biases: VectorId, iterations: usize, epsilon: f32 },
    /// `x = Σ read[s] * streams[s]`, where the rows of `weights` start with `read`.
    SumStreams { streams: Rows, weights: Rows },
    /// `x[d] = write[d] * from + Σ mix[s][d] * x[s]`, by [`STREAM_WEIGHTS`].
    MixStreams { from: Rows, weights: Rows },
    /// Attention of one `query` to the `streams` whose bits are set in `chosen`, and to `last`. Each
    /// is divided by `sqrt(mean(squares) + 1e-6)`, and is then both key and value. Scores are divided
    /// by the root of the query's width. The result goes to stream `to` of `x`, and the rest is unchanged.
    AttendStreams { streams: Rows, chosen: u32, last: Option<Rows>, query: VectorId, to: usize },
    /// `x = (1 - tanh(x)) * pair[0] + tanh(gains) * pair[1]`, where `pair` has two streams.
    BlendPair { pair: Rows, gains: Rows },
    /// The [shortlist](crate::shortlist) of each of the rows.
    Shortlist(Rows),
}

impl Rowwise {
    /// The rows that it reads besides `x`, in the order of their fields.
    pub fn inputs(self) -> [Option<Rows>; 2] {
        match self {
            Self::Fill(_)
            | Self::Scale(_)
            | Self::AddVector(_)
            | Self::MultiplyVector(_)
            | Self::Softmax { .. }
            | Self::WeighStreams { .. }
            | Self::Activate { .. } => [None, None],
            Self::Clip { factors, .. } => [factors, None],
            Self::AttendStreams { streams, last, .. } => [Some(streams), last],
            Self::Add(from)
            | Self::Gate(from)
            | Self::Multiply(from)
            | Self::Repeat(from)
            | Self::Shortlist(from)
            | Self::ClampedSwiglu { up: from, .. }
            | Self::Copy { from, .. }
            | Self::Rotate { angles: from, .. }
            | Self::Normalize { from, .. } => [Some(from), None],
            Self::MergeStreams { streams: first, gates: second }
            | Self::BlendPair { pair: first, gains: second }
            | Self::AddToStreams { from: first, gates: second, .. }
            | Self::SumStreams { streams: first, weights: second }
            | Self::MixStreams { from: first, weights: second }
            | Self::MatchStreams { keys: first, queries: second } => [Some(first), Some(second)],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Sigmoid,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x * sigmoid(2 * sqrt(2 / π) * (x + 0.044715 x³))`, which is GELU's form with `tanh`.
    Gelu,
}
