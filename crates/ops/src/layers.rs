//! The arguments of the token mixers.

use crate::{Rows, SequenceId, StateId, VectorId};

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

/// Causal grouped-query attention: norm and rotate the queries and keys, store the keys and values
/// as `f16`, then attend over the stored ones. `queries`, `keys` and `values` may be overwritten.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// `heads` heads a row. If `gated`, each head is followed by a gate of the same width, and
    /// the head's output is multiplied by the gate's sigmoid.
    pub queries: Rows,
    pub keys: Rows,
    pub values: Rows,
    /// For each token, the cosines of its `n` angles and then their sines.
    pub angles: Rows,
    /// A [`crate::State::KeyValues`]. Query head `h` reads its head `h / (heads / its heads)`.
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
}

impl DeltaHeads {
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

/// The gated delta rule, token by token. `mixed` may be overwritten.
///
/// ```text
/// q, k, v = silu(convolution(mixed))
/// q, k    = q / sqrt(Σq² + 1e-6) / sqrt(key_width),  k / sqrt(Σk² + 1e-6)
/// S       = S * exp(decay_rate * softplus(alpha + decay_bias))
/// S       = S + k ⊗ (v - Sᵀk) * sigmoid(beta)
/// out     = norm(Sᵀq) * silu(gate)
/// ```
#[derive(Clone, Copy, Debug)]
pub struct GatedDelta {
    /// [`DeltaHeads::channels`] floats a row.
    pub mixed: Rows,
    pub gate: Rows,
    /// One float for each value head, as are `beta`, `decay_rate` and `decay_bias`.
    pub alpha: Rows,
    pub beta: Rows,
    /// A [`crate::State::Delta`].
    pub state: StateId,
    pub sequence: SequenceId,
    /// The position of the first row. At zero the state starts from zeros.
    pub position: usize,
    /// `[channel][tap]`; the last tap weighs the current token.
    pub convolution: VectorId,
    pub decay_rate: VectorId,
    pub decay_bias: VectorId,
    /// Applied to each value head.
    pub norm: Norm,
    pub pairing: HeadPairing,
}
