//! The saved files that lie along one prompt. A file is named by the digest of all the tokens up to
//! its end, so conversations share the files of their common start, and nothing needs an index.

use std::ops::Range;

use blake3::{Hash, Hasher};

use super::record::{Kind, Label};
use crate::TokenId;
use crate::state::{PIECE_POSITIONS, pieces};

/// The digests of a prompt's prefixes, from short to long.
pub struct Digests<'a> {
    hasher: Hasher,
    tokens: &'a [TokenId],
    hashed: usize,
}

impl<'a> Digests<'a> {
    pub fn new(identity: &Hash, tokens: &'a [TokenId]) -> Self {
        Self { hasher: Hasher::new_keyed(identity.as_bytes()), tokens, hashed: 0 }
    }

    pub fn up_to(&mut self, end: usize) -> Hash {
        for token in &self.tokens[std::mem::replace(&mut self.hashed, end)..end] {
            self.hasher.update(&token.to_le_bytes());
        }
        self.hasher.finalize()
    }
}

/// Both lists are by ascending end.
#[derive(Default)]
pub struct Trail {
    pub pieces: Vec<Label>,
    pub snapshots: Vec<Label>,
    /// The paused chunk that goes furthest.
    pub chunk: Option<Label>,
}

impl Trail {
    pub fn new<'a>(labels: impl Iterator<Item = &'a Label>, mut digests: Digests) -> Self {
        let mut labels: Vec<_> =
            labels.filter(|label| label.positions.end <= digests.tokens.len()).collect();
        labels.retain(|label| {
            label.kind != Kind::KeyValues || label.positions.len() <= PIECE_POSITIONS
        });
        labels.sort_unstable_by_key(|label| label.positions.end);
        let along =
            labels.into_iter().filter(|label| digests.up_to(label.positions.end) == label.digest);
        let mut trail = Self::default();
        for label in along.cloned() {
            match label.kind {
                Kind::KeyValues => trail.pieces.push(label),
                Kind::Snapshot => trail.snapshots.push(label),
                Kind::Chunk => trail.chunk = Some(label),
            }
        }
        trail
    }

    /// The piece that goes furthest from `position`.
    pub fn piece_at(&self, position: usize) -> Option<&Label> {
        self.pieces.iter().rfind(|piece| piece.positions.contains(&position))
    }

    /// The pieces that carry keys and values on from `position`, as far as they go without a gap.
    pub fn chain(&self, position: usize) -> impl Iterator<Item = &Label> {
        std::iter::successors(self.piece_at(position), |piece| self.piece_at(piece.positions.end))
    }

    /// Where that chain ends.
    pub fn reach(&self, position: usize) -> usize {
        self.chain(position).last().map_or(position, |piece| piece.positions.end)
    }

    /// The latest snapshot at `position` or before.
    pub fn snapshot_by(&self, position: usize) -> Option<&Label> {
        self.snapshots.iter().rfind(|snapshot| snapshot.positions.end <= position)
    }

    /// The longest prefix, up to `most`, that can be restored where keys and values are `held`.
    pub fn resumable(&self, held: usize, most: usize, is_recurrent: bool) -> usize {
        let reach = self.reach(held).min(most);
        if is_recurrent {
            self.snapshot_by(reach).map_or(0, |snapshot| snapshot.positions.end)
        } else {
            reach
        }
    }

    /// The files that a checkpoint after all the tokens of `digests` needs besides these.
    pub fn lacking(&self, mut digests: Digests, owner: u64, anchor: usize) -> Vec<Label> {
        let end = digests.tokens.len();
        let mut label = |kind, positions: Range<usize>| Label {
            owner,
            kind,
            digest: digests.up_to(positions.end),
            positions,
        };
        let (mut lacking, mut held) = (Vec::new(), self.reach(0));
        // A gap, such as a damaged file leaves, is filled without writing what follows it again.
        while let Some(piece) = pieces(held..end, anchor).next() {
            held = self.reach(piece.end);
            lacking.push(label(Kind::KeyValues, piece));
        }
        let snapshot = label(Kind::Snapshot, 0..end);
        lacking.extend((!self.snapshots.contains(&snapshot)).then_some(snapshot));
        lacking
    }

    pub fn forget(&mut self, label: &Label) {
        self.pieces.retain(|other| other != label);
        self.snapshots.retain(|other| other != label);
    }
}
