//! Groups of positions that are kept as one row each: how a row is made, and how some are picked.
//!
//! Group `g` is the `group_positions` positions from `g * group_positions` on. Until it is
//! [stored](crate::Latents), every token has a row, which counts only if the token ends a group.

use std::ops::Range;

use crate::{MOST_TENTATIVE_CALL, Rows, SequenceId, State, StateId, VectorId};

/// Gives a token that ends a group this row, column by column, and any other token zeros:
///
/// ```text
/// Σ softmax(gates[t] + bias[t % group_positions]) * values[t] over the group's tokens t
/// ```
///
/// If `values` is twice as wide as the result, groups overlap: one softmax takes the first halves of
/// the rows of the group before, if there is one, and the second halves of this group's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pooling {
    /// The result is a multiple of 16 wide.
    pub values: Rows,
    /// As wide as `values`, as is each of the bias's rows.
    pub gates: Rows,
    pub bias: Option<VectorId>,
    pub group_positions: usize,
    /// One from [`Self::ring`].
    pub state: StateId,
    pub sequence: SequenceId,
    /// The position of the first row. It may lie up to [`MOST_TENTATIVE_CALL`] before the end of the
    /// last call, so tentative tokens need no care.
    pub position: usize,
}

impl Pooling {
    /// The state for inputs of `width`, of which a result takes so many positions. Position `p` has
    /// its values and then its gates in row `p % rows`.
    pub fn ring(width: usize, pooled_positions: usize) -> State {
        State::History { rows: pooled_positions + MOST_TENTATIVE_CALL, width: 2 * width }
    }

    /// The same for some of the tokens.
    pub fn slice(&self, tokens: Range<usize>) -> Self {
        let [values, gates] = [self.values, self.gates].map(|all| all.slice(tokens.clone()));
        Self { values, gates, position: self.position + tokens.start, ..*self }
    }
}

/// Picks among the stored rows of the groups that end at or before each token:
///
/// ```text
/// score[g] = Σ weights[head] * max(0, queries[head] · row[g]) over the heads
/// ```
///
/// Those with the highest scores are picked, as many as the result is wide, and the earlier wins a
/// tie. The token's row gets their numbers as floats, in ascending order. If there are too few, the
/// rest of it is -1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Picking {
    /// Some heads, each as wide as a stored row.
    pub queries: Rows,
    /// One float for each head, of either sign.
    pub weights: Rows,
    pub blocks: Blocks,
    /// A [`State::Latents`], which is only read.
    pub state: StateId,
    pub sequence: SequenceId,
    /// The position of the first row.
    pub position: usize,
}

impl Picking {
    pub const MOST_HEADS: usize = 64;
    pub const MOST_WIDTH: usize = 128;
    pub const MOST_PICKS: usize = 2048;
}

/// A first, coarse choice among runs of so many `groups`, which narrows later ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blocks {
    None,
    /// Blocks are picked in place of groups. Each has the highest of its groups' scores, and the
    /// newest, which may be incomplete, is always picked.
    Pick {
        groups: usize,
    },
    /// Only groups in the blocks that [`Self::Pick`] has `picked` for the same tokens count.
    Within {
        groups: usize,
        picked: Rows,
    },
}

impl Blocks {
    /// How many things a token that sees so many groups chooses among.
    pub fn candidates(self, visible: usize) -> usize {
        match self {
            Self::None => visible,
            Self::Pick { groups } => visible.div_ceil(groups),
            Self::Within { groups, picked } => {
                visible - visible.div_ceil(groups).saturating_sub(picked.width) * groups
            }
        }
    }

    /// The groups that make one candidate, and those of a block that was picked before.
    pub fn sizes(self) -> [usize; 2] {
        match self {
            Self::None => [1, 1],
            Self::Pick { groups } => [groups, 1],
            Self::Within { groups, .. } => [1, groups],
        }
    }

    /// The rows that it reads, or [`Rows::NONE`].
    pub fn picked(self) -> Rows {
        if let Self::Within { picked, .. } = self { picked } else { Rows::NONE }
    }

    /// The same for some of the tokens.
    pub fn slice(self, tokens: Range<usize>) -> Self {
        let Self::Within { groups, picked } = self else { return self };
        Self::Within { groups, picked: picked.slice(tokens) }
    }
}
