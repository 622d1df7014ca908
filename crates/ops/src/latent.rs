//! The arguments of attention in which all heads share one stored row a position: the latent.

use std::ops::Range;

use crate::{Norm, Picked, Rows, SequenceId, StateId, VectorId};

/// The most heads, the widest row, and the widest value. Both widths are multiples of 16.
pub const MOST_LATENT_HEADS: usize = 128;
pub const MOST_LATENT_WIDTH: usize = 640;
pub const MOST_LATENT_VALUES: usize = 512;

/// Rows that are normed, rotated and kept as `f16`. They are not overwritten.
///
/// A state with one row for each group of positions keeps the row of a group's last token. The
/// other tokens' rows may then hold anything.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latents {
    pub rows: Rows,
    /// Applied to as many of a row's first floats as it has weights.
    pub norm: Option<Norm>,
    /// For each token, the cosines of its `n` angles and then their sines, or [`Rows::NONE`]. They
    /// turn the last `2n` floats of its row, in adjacent pairs.
    pub angles: Rows,
    /// A [`crate::State::Latents`]. In attention, a [`crate::State::LatentWindow`] will do too.
    pub state: StateId,
    pub sequence: SequenceId,
    /// The position of the first row. Whatever was stored from there on is forgotten.
    pub position: usize,
}

impl Latents {
    /// The same for some of the tokens.
    pub fn slice(&self, tokens: Range<usize>) -> Self {
        let [rows, angles] = [self.rows, self.angles].map(|all| slice(all, &tokens));
        Self { rows, angles, position: self.position + tokens.start, ..*self }
    }
}

/// Causal attention to latents. A stored row is every head's key, and its first floats are every
/// head's value: as many as a head of the result has. No input is overwritten.
///
/// The angles of `latents` turn each query as they turn a row. If the value is the whole row, they
/// also turn each head of the result back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentAttention {
    /// The tokens' own rows, which are stored first. Their state has a row for every position.
    pub latents: Latents,
    /// `heads` heads a row, each as wide as a value.
    pub queries: Rows,
    /// `heads` parts a row. Each ends with the floats of that head's query that lie beyond a value's
    /// width, and only those may turn. [`Rows::NONE`] if the value is the whole row.
    pub query_tails: Rows,
    pub heads: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// For each head, one more score in the softmax, whose value is zero. It is not scaled.
    pub sinks: Option<VectorId>,
    /// Only with a window: a [`crate::State::Latents`] of the same width, which any layer may have written.
    /// A token also sees its rows for the groups that end at or before the token.
    pub compressed: Option<StateId>,
    /// Limits the rows of `compressed` to those of the picked groups, or without a window, the
    /// token's own state to the picked positions. A token has as many picks as it has complete
    /// groups, up to the width of the rows. `group_positions` is a power of two.
    pub picked: Option<Picked>,
}

impl LatentAttention {
    /// The same for some of the tokens.
    pub fn slice(&self, tokens: Range<usize>) -> Self {
        let [queries, query_tails] = [self.queries, self.query_tails].map(|it| slice(it, &tokens));
        let picked = self.picked.map(|all| Picked { groups: slice(all.groups, &tokens), ..all });
        Self { latents: self.latents.slice(tokens), queries, query_tails, picked, ..*self }
    }

    /// How many rows one of the tokens sees: of its `own` state, and of the `compressed` one.
    pub fn seen(
        &self,
        token: usize,
        own: LatentRows,
        compressed: Option<LatentRows>,
    ) -> [usize; 2] {
        let position = self.latents.position + token;
        match (self.picked, compressed) {
            (Some(Picked { groups, group_positions: size }), None) => {
                [((position + 1) / size).min(groups.width) * size + (position + 1) % size, 0]
            }
            _ => self.most_seen(position, own, compressed),
        }
    }

    /// The most that any token up to `position` sees.
    pub fn most_seen(
        &self,
        position: usize,
        own: LatentRows,
        compressed: Option<LatentRows>,
    ) -> [usize; 2] {
        let (end, picks) = (position + 1, self.picked.map_or(usize::MAX, |it| it.groups.width));
        match (self.picked, compressed) {
            (_, Some(rows)) => [end.min(own.window), picks.min(end / rows.group_positions)],
            (Some(picked), None) => [end.min((picks + 1) * picked.group_positions - 1), 0],
            (None, None) => [end.min(own.window), 0],
        }
    }
}

fn slice(rows: Rows, tokens: &Range<usize>) -> Rows {
    if rows == Rows::NONE { rows } else { rows.slice(tokens.clone()) }
}

/// How a state of latents holds its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LatentRows {
    pub width: usize,
    pub group_positions: usize,
    /// Row `r` lies at `r % ring_rows`, which is a multiple of 128. No context fills it unless
    /// the state is a window.
    pub ring_rows: usize,
    /// The positions that a token sees, its own included.
    pub window: usize,
}

impl LatentRows {
    /// The window of a state that keeps every row.
    pub(crate) const ENDLESS: usize = 1 << 29;

    pub fn is_window(&self) -> bool {
        self.window < Self::ENDLESS
    }

    /// Each position's share of the room of a row. It is whole loads of eight bytes, for a back end
    /// that spreads a row over its group's positions.
    pub fn position_halves(&self) -> usize {
        self.width.div_ceil(self.group_positions).next_multiple_of(4)
    }

    /// From one row to the next, where they lie together or are saved. The padding may be anything.
    pub fn row_halves(&self) -> usize {
        self.group_positions * self.position_halves()
    }

    /// The groups that end at or before `position`.
    pub fn visible(&self, position: usize) -> usize {
        (position + 1) / self.group_positions
    }

    /// How many rows can be stored before the first of them has attended.
    pub fn rows_at_once(&self) -> usize {
        self.ring_rows - self.window
    }
}
