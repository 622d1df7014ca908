//! The two parts of a conversation's state, and their sizes.

use std::ops::Range;

use spillway_ops::{State, StateId};
use spillway_store::Region;

use crate::Model;

/// Keys and values are copied and saved in pieces of at most so many positions.
pub const PIECE_POSITIONS: usize = 256;

/// Some of a sequence's state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    KeyValues(Range<usize>),
    /// The state that cannot be rewound.
    Recurrent,
}

impl Part {
    /// The layers that have this part.
    pub fn layers<'a>(&self, model: &'a Model) -> impl Iterator<Item = (StateId, State)> + use<'a> {
        let recurrent = *self == Self::Recurrent;
        let states = model.network().manifest().states.iter().enumerate();
        states
            .filter(move |(_, state)| state.is_recurrent() == recurrent)
            .map(|(id, state)| (StateId(id), *state))
    }

    pub fn positions(&self) -> Range<usize> {
        match self {
            Self::KeyValues(positions) => positions.clone(),
            Self::Recurrent => 0..0,
        }
    }

    pub fn bytes(&self, model: &Model) -> usize {
        self.layers(model).map(|(_, state)| state.bytes_in(self.positions())).sum()
    }
}

/// `positions` in pieces, which end at multiples of their longest length and at `mark`.
pub fn pieces(mut positions: Range<usize>, mark: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = positions.start;
        let end = (start + 1).next_multiple_of(PIECE_POSITIONS).min(positions.end);
        positions.start = if mark > start { end.min(mark) } else { end };
        (start < end).then_some(start..positions.start)
    })
}

/// The memory of a copy of the recurrent state. It is zero if going back needs no checkpoint.
pub fn checkpoint_bytes(model: &Model) -> u64 {
    Part::Recurrent.bytes(model).next_multiple_of(Region::GRAIN) as u64
}

/// The activations that a chunk of so many tokens keeps while it is paused.
pub fn paused_floats(model: &Model, tokens: usize) -> usize {
    model.network().frame(tokens).carried().map(|rows| rows.floats().len()).sum()
}

/// Room for any one layer's share of a part.
pub fn layer_bytes(model: &Model) -> usize {
    let states = &model.network().manifest().states;
    states.iter().map(|state| state.bytes(PIECE_POSITIONS)).fold(0, usize::max)
}

/// Of checkpoints at ascending `positions`, the one that is missed least: that which leaves the
/// smallest gap for its distance from the end. It is never the last, nor the one at `anchor`.
pub fn thinnest(positions: &[usize], anchor: usize) -> Option<usize> {
    let end = *positions.last()?;
    let gap = |index: usize| {
        let before = index.checked_sub(1).map_or(0, |before| positions[before]);
        (positions[index + 1] - before) as f64 / (end - before) as f64
    };
    let candidates = (0..positions.len() - 1).filter(|&index| positions[index] != anchor);
    candidates.min_by(|&a, &b| gap(a).total_cmp(&gap(b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_end_at_multiples_and_at_the_mark() {
        assert_eq!(Vec::from_iter(pieces(200..600, 300)), [200..256, 256..300, 300..512, 512..600]);
        assert_eq!(pieces(7..7, 0).count(), 0);
    }

    #[test]
    fn thinning_keeps_the_anchor_and_leaves_gaps_that_grow_with_their_age() {
        let mut kept = Vec::new();
        for turn in 10..400 {
            kept.push(turn * 100);
            if kept.len() > 16 {
                kept.remove(thinnest(&kept, 1000).unwrap());
            }
        }
        assert!(kept[0] == 1000 && kept.ends_with(&[39_800, 39_900]), "{kept:?}");
        // Going back by any distance re-reads at most a few times that distance.
        assert!(
            kept.windows(2).all(|pair| pair[1] - pair[0] <= 3 * (40_000 - pair[1])),
            "{kept:?}"
        );
    }
}
