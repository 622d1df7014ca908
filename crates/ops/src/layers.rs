//! The arguments of the token mixers.

use std::ops::Range;

use crate::{Activation, Rows, SequenceId, StateId, VectorId};

/// `x / sqrt(mean(x²) + epsilon) * weight`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub weight: VectorId,
    pub epsilon: f32,
}

/// Which elements of a head rotate together, given `n` angles. The rest of the head is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rotation {
    /// `i` with `i + n`.
    Halves,
    /// `2i` with `2i + 1`.
    Adjacent,
}

/// Grouped-query attention: norm and rotate the queries and keys, store the keys and values
/// as `f16`, then attend over the stored ones. `queries`, `keys` and `values` may be overwritten.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// `heads` heads a row. If `gated`, each head is followed by a gate of the same width, and
    /// the head's output is multiplied by the gate's sigmoid.
    pub queries: Rows,
    pub keys: Rows,
    pub values: Rows,
    /// For each token, the cosines of its `n` angles and then their sines. `n` may be zero.
    pub angles: Rows,
    /// A [`crate::State::KeyValues`] or a [`crate::State::Window`]. Query head `h` reads its head
    /// `h / (heads / its heads)`.
    pub state: StateId,
    pub sequence: SequenceId,
    /// The position of the first row. Whatever was stored from there on is forgotten.
    pub position: usize,
    pub heads: usize,
    pub gated: bool,
    /// Applied to each head.
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    pub rotation: Rotation,
    /// Multiplies the scores.
    pub scale: f32,
    /// If not, each row also sees all the later rows of this call. Only then does a result depend on
    /// how the tokens are divided among calls.
    pub causal: bool,
    /// For each head, one more score in the softmax, whose value is zero. It is not scaled.
    pub sinks: Option<VectorId>,
    /// Limits what each row sees. Only for causal attention to [`crate::State::KeyValues`], with
    /// heads of at most 256.
    pub picked: Option<Picked>,
    /// Only for causal attention with neither `sinks` nor `picked`.
    pub biases: Option<Biases>,
}

impl Attention {
    /// The same for some of the tokens.
    pub fn slice(&self, tokens: Range<usize>) -> Self {
        let [queries, keys, values, angles] = [self.queries, self.keys, self.values, self.angles]
            .map(|all| all.slice(tokens.clone()));
        let position = self.position + tokens.start;
        let biases = self.biases.map(|all| {
            let [weights, sinks] = [all.weights, all.sinks].map(|all| all.slice(tokens.clone()));
            Biases { weights, sinks, ..all }
        });
        let picked = self.picked.map(|all| Picked { groups: all.groups.slice(tokens), ..all });
        Self { queries, keys, values, angles, position, picked, biases, ..*self }
    }
}

/// What each token adds to the scores of its own heads. None of it is scaled.
///
/// A key that lies `distance` positions back gets `Σ weights[head][p] * profiles[p][distance]`, or
/// nothing if the profiles end before that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Biases {
    pub weights: Rows,
    pub profiles: VectorId,
    /// For each head, one more score in the softmax, whose value is zero.
    pub sinks: Rows,
}

impl Biases {
    /// The number of profiles.
    pub fn rank(&self) -> usize {
        self.weights.width / self.sinks.width
    }
}

/// The positions that a token sees: its groups, and then its own group as far as itself, if that
/// group is not complete with it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Picked {
    /// The result of [`crate::Operation::Select`] for the same tokens.
    pub groups: Rows,
    pub group_positions: usize,
}

/// Picks the groups of positions that each token attends to. `queries` and `keys` may be overwritten.
///
/// Group `g` is the `group_positions` positions from `g * group_positions` on. Its key is made when
/// its last token comes, and kept as `f16`:
///
/// ```text
/// key[g]   = rotate(norm(mean of its tokens' keys, each rounded to f16))
/// score[g] = Σ max(0, rotate(norm(query[head])) · key[g]) over the heads
/// ```
///
/// Of the groups that end at or before a token, those with the highest scores are picked, as many as
/// the result is wide; the earlier group wins a tie, and `max` makes a NaN zero. The token's row gets
/// their numbers as floats, in ascending order. If there are too few, the rest of it is -1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Selection {
    /// Some heads, each as wide as a key.
    pub queries: Rows,
    pub keys: Rows,
    /// As in [`Attention`], with [`Rotation::Halves`].
    pub angles: Rows,
    /// The same for the first token of each token's group. They rotate the group's key.
    pub group_angles: Rows,
    /// A [`crate::State::Index`].
    pub state: StateId,
    pub sequence: SequenceId,
    /// The position of the first row. Whatever was stored from there on is forgotten.
    pub position: usize,
    pub query_norm: Norm,
    pub key_norm: Norm,
    pub group_positions: usize,
}

/// A causal convolution of each channel by itself. With `lag = taps - 1 - tap`:
/// `sum[t] = Σ (weights[tap] + own_weights[t][lag]) * input[t - lag * dilation]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Convolution {
    pub input: Rows,
    /// `[tap][channel]`.
    pub weights: VectorId,
    /// Each token's `[group][lag]`, for equal groups of channels. They may have no width.
    pub own_weights: Rows,
    pub ending: Ending,
    pub dilation: usize,
    /// A [`crate::State::History`] of `(taps - 1) * dilation` rows.
    pub state: StateId,
    pub sequence: SequenceId,
    /// The position of the first row. At zero the history is all zeros.
    pub position: usize,
    /// As in [`GatedDelta`].
    pub tentative: usize,
}

impl Convolution {
    /// The same for some of the tokens.
    pub fn slice(&self, tokens: Range<usize>) -> Self {
        let [input, own_weights] =
            [self.input, self.own_weights].map(|all| all.slice(tokens.clone()));
        Self { input, own_weights, position: self.position + tokens.start, ..*self }
    }
}

/// What becomes of a convolution's sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// `out = silu(sum)`.
    Silu,
    /// `out = scale * (sum + input)`, or `out +=` that if it `adds`.
    Residual { scale: f32, adds: bool },
}

/// The shape of a gated delta layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaHeads {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// Taps of the causal convolution.
    pub taps: usize,
    /// Whether each element of a key has a decay of its own, and not only each head. Keys are then
    /// at most [`Self::MOST_DECAYS`] wide.
    pub decays_by_channel: bool,
}

impl DeltaHeads {
    pub const MOST_DECAYS: usize = 128;

    /// The decays of one token.
    pub fn decays(&self) -> usize {
        self.value_heads * if self.decays_by_channel { self.key_width } else { 1 }
    }

    /// The convolution's channels: all queries, then all keys, then all values.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_width + self.value_heads * self.value_width
    }

    pub fn history_floats(&self) -> usize {
        (self.taps - 1) * self.channels()
    }

    pub fn matrix_floats(&self) -> usize {
        self.value_heads * self.key_width * self.value_width
    }
}

/// Which key head serves value head `h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadPairing {
    /// `h / (value_heads / key_heads)`.
    Grouped,
    /// `h % key_heads`.
    Tiled,
}

impl HeadPairing {
    pub fn key_head(self, value_head: usize, heads: &DeltaHeads) -> usize {
        match self {
            Self::Grouped => value_head / (heads.value_heads / heads.key_heads),
            Self::Tiled => value_head % heads.key_heads,
        }
    }
}

/// The most rows in a call of which some are [tentative](GatedDelta::tentative).
pub const MOST_TENTATIVE_CALL: usize = 16;

/// The gated delta rule, token by token. Its inputs are not overwritten.
///
/// ```text
/// q, k, v = silu(convolution(mixed))
/// q, k    = q / sqrt(Σq² + 1e-6) / sqrt(key_width),  k / sqrt(Σk² + 1e-6)
/// S       = S * exp(decay_rate * softplus(alpha + decay_bias))
/// S       = S + k ⊗ (v - Sᵀk) * sigmoid(beta)
/// out     = norm(Sᵀq) * activation(gate)
/// ```
///
/// Where it [decays by channel](DeltaHeads::decays_by_channel), the row of `S` for each element of the
/// key is instead multiplied by `exp(decay_floor * sigmoid(-decay_rate * (alpha + decay_bias)))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatedDelta {
    /// [`DeltaHeads::channels`] floats a row.
    pub mixed: Rows,
    pub gate: Rows,
    /// [`DeltaHeads::decays`] floats a row, and `decay_bias` has as many.
    pub alpha: Rows,
    /// One float for each value head, as is `decay_rate`.
    pub beta: Rows,
    /// A [`crate::State::Delta`].
    pub state: StateId,
    pub sequence: SequenceId,
    /// The position of the first row. At zero the state starts from zeros.
    pub position: usize,
    /// So many of the last rows get their results, but stay out of the state. A call with any has
    /// at least one other row, and at most [`MOST_TENTATIVE_CALL`] in all.
    pub tentative: usize,
    /// `[channel][tap]`; the last tap weighs the current token.
    pub convolution: VectorId,
    pub decay_rate: VectorId,
    pub decay_bias: VectorId,
    /// Below zero, for decay by channel.
    pub decay_floor: f32,
    /// Applied to each value head.
    pub norm: Norm,
    pub pairing: HeadPairing,
    /// [`Activation::Silu`] or [`Activation::Sigmoid`].
    pub activation: Activation,
}
