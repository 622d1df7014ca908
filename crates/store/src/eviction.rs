//! Which expert is in which slot, and which goes next: least frequently used, with aging.
//!
//! An expert has two counts, which age at different rates. The slow one knows what the
//! conversation favours; the fast one knows that the last token's experts are likely to return,
//! which is what matters in a cache of only a few tokens' worth.
//!
//! Until a loop's last round, the experts that the pass has picked in it go after all others. So one
//! that several rounds pick is read once, and it counts once.

use std::ops::Range;

use crate::ExpertId;
use crate::layout::Key;
use crate::order::Visit;

/// What a use adds to each count, and what is left of each after a token, out of 2¹⁶: half-lives
/// of 1 and 64 tokens. Chosen on traces of Granite and of the Qwen3.6 stand-in.
const USE: [u32; 2] = [12 << 20, 1 << 20];
const KEPT: [u64; 2] = [32_768, 64_830];

/// The slow count of an expert that every token picks is under 2²⁷.
const HEAT_SHIFT: u32 = 11;

/// Added to the rank of an expert that a later round of the pass is likely to pick again.
const AWAITED: u32 = 1 << 30;

fn aged([fast, slow]: [u32; 2]) -> [u32; 2] {
    [((u64::from(fast) * KEPT[0]) >> 16) as u32, ((u64::from(slow) * KEPT[1]) >> 16) as u32]
}

fn count_use([fast, slow]: &mut [u32; 2]) {
    (*fast, *slow) = (fast.saturating_add(USE[0]), slow.saturating_add(USE[1]));
}

/// Counts outlive eviction, so a returning expert keeps its rank.
pub(crate) struct Ranking {
    counts: Vec<[u32; 2]>,
    is_awaited: Vec<bool>,
    /// Whether any expert may be.
    has_awaited: bool,
    slot_of: Vec<Option<u32>>,
    key_in: Vec<Option<u32>>,
    /// For each slot, one more than its expert's counts; zero when empty.
    ranks: Vec<u32>,
    /// No slot before this one is empty.
    first_empty: usize,
}

impl Ranking {
    pub fn new(keys: usize, slots: usize) -> Self {
        let mut ranking = Self {
            counts: vec![[0; 2]; keys],
            is_awaited: vec![false; keys],
            has_awaited: false,
            slot_of: vec![None; keys],
            key_in: Vec::with_capacity(keys),
            ranks: Vec::with_capacity(keys),
            first_empty: 0,
        };
        ranking.resize(slots);
        ranking
    }

    pub fn slots(&self) -> usize {
        self.ranks.len()
    }

    pub fn resize(&mut self, slots: usize) {
        (slots..self.slots()).for_each(|slot| self.clear(slot));
        self.key_in.resize(slots, None);
        self.ranks.resize(slots, 0);
    }

    pub fn slot_of(&self, key: Key) -> Option<usize> {
        self.slot_of[key].map(|slot| slot as usize)
    }

    /// Counts a pass's picks in the layer that has these keys, as if its tokens had come one by
    /// one. So a long prompt leaves the experts of its end in the cache.
    pub fn record(
        &mut self,
        (layer, visit): (Range<Key>, Visit),
        picks: &[ExpertId],
        per_token: usize,
    ) {
        if visit.repeats {
            for key in picks.iter().map(|&expert| layer.start + usize::from(expert)) {
                if !std::mem::replace(&mut self.is_awaited[key], true) {
                    count_use(&mut self.counts[key]);
                }
            }
        } else {
            let counts = &mut self.counts[layer.clone()];
            for token in picks.chunks_exact(per_token) {
                counts.iter_mut().for_each(|counts| *counts = aged(*counts));
                token.iter().for_each(|&expert| count_use(&mut counts[usize::from(expert)]));
            }
        }
        self.await_picks(layer.clone(), visit, picks);
        self.rerank(layer);
    }

    fn await_picks(&mut self, layer: Range<Key>, visit: Visit, picks: &[ExpertId]) {
        if visit.returns {
            picks
                .iter()
                .for_each(|&expert| self.is_awaited[layer.start + usize::from(expert)] = true);
            self.has_awaited = true;
        } else if visit.repeats {
            self.is_awaited[layer].fill(false);
        } else if std::mem::take(&mut self.has_awaited) {
            // The loop is over, though its last round may have been dropped.
            self.is_awaited.fill(false);
            self.rerank(0..self.counts.len());
        }
    }

    /// The slot to fill next, among the `usable` ones: the lowest empty one, if there is one.
    pub fn victim(&self, usable: impl Fn(usize) -> bool) -> Option<usize> {
        let mut best = (u32::MAX, None);
        for (slot, &rank) in self.ranks.iter().enumerate() {
            if rank < best.0 && usable(slot) {
                if rank == 0 {
                    return Some(slot);
                }
                best = (rank, Some(slot));
            }
        }
        best.1
    }

    pub fn is_empty(&self, slot: usize) -> bool {
        self.key_in[slot].is_none()
    }

    pub fn empty_slots(&self) -> impl Iterator<Item = usize> {
        (self.first_empty..self.slots()).filter(|&slot| self.is_empty(slot))
    }

    pub fn assign(&mut self, slot: usize, key: Key) {
        let first_empty = self.first_empty;
        self.clear(slot);
        self.key_in[slot] = Some(key as u32);
        self.slot_of[key] = Some(slot as u32);
        self.ranks[slot] = self.rank(key);
        let next = (first_empty..self.slots()).find(|&slot| self.is_empty(slot));
        self.first_empty = next.unwrap_or(self.slots());
    }

    pub fn clear(&mut self, slot: usize) {
        if let Some(key) = self.key_in[slot].take() {
            self.slot_of[key as usize] = None;
        }
        self.ranks[slot] = 0;
        self.first_empty = self.first_empty.min(slot);
    }

    /// Every expert's slow count, in 16 bits.
    pub fn heat(&self) -> impl Iterator<Item = u16> {
        (0..self.counts.len()).map(|key| self.heat_of(key))
    }

    pub fn heat_of(&self, key: Key) -> u16 {
        (self.counts[key][1] >> HEAT_SHIFT).min(u16::MAX.into()) as u16
    }

    /// Takes up the counts of another conversation, beside half of the present ones.
    pub fn recall(&mut self, heat: impl Iterator<Item = u16>) {
        for (counts, heat) in self.counts.iter_mut().zip(heat) {
            *counts = [0, (counts[1] / 2).max(u32::from(heat) << HEAT_SHIFT)];
        }
        self.rerank(0..self.counts.len());
    }

    /// The experts that have no slot, although they rank among the best that would fit.
    pub fn missing_favourites(&self) -> Vec<Key> {
        let mut keys: Vec<_> = (0..self.counts.len()).filter(|&key| self.rank(key) > 1).collect();
        keys.sort_by_key(|&key| std::cmp::Reverse(self.rank(key)));
        keys.truncate(self.slots());
        keys.retain(|&key| self.slot_of[key].is_none());
        keys
    }

    fn rerank(&mut self, keys: Range<Key>) {
        for key in keys {
            if let Some(slot) = self.slot_of(key) {
                self.ranks[slot] = self.rank(key);
            }
        }
    }

    fn rank(&self, key: Key) -> u32 {
        let [fast, slow] = self.counts[key];
        1 + fast / 4 + slow / 4 + u32::from(self.is_awaited[key]) * AWAITED
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONCE: Visit = Visit { repeats: false, returns: false };

    /// The expert that goes first out of a cache of experts 0 and 1, after runs of uses.
    fn victim_after(runs: &[(ExpertId, usize)]) -> usize {
        let mut ranking = Ranking::new(3, 2);
        (0..2).for_each(|slot| ranking.assign(slot, slot));
        runs.iter()
            .for_each(|&(expert, tokens)| ranking.record((0..3, ONCE), &vec![expert; tokens], 1));
        ranking.victim(|_| true).unwrap()
    }

    #[test]
    fn the_last_tokens_expert_outranks_a_more_frequent_one_for_a_moment() {
        assert_eq!(victim_after(&[(0, 5), (2, 9), (1, 1)]), 0);
        assert_eq!(victim_after(&[(0, 5), (2, 9), (1, 1), (2, 5)]), 1);
    }

    #[test]
    fn an_old_favourite_ages_away() {
        assert_eq!(victim_after(&[(0, 100), (1, 3), (2, 9)]), 1);
        assert_eq!(victim_after(&[(0, 100), (2, 500), (1, 3), (2, 9)]), 0);
    }

    #[test]
    fn an_expert_counts_once_however_many_rounds_pick_it() {
        let mut ranking = Ranking::new(4, 2);
        for _ in 0..2 {
            let rounds = [(false, true, 1), (true, true, 2), (true, false, 2)];
            for (repeats, returns, other) in rounds {
                ranking.record((0..3, Visit { repeats, returns }), &[0, other], 2);
            }
            ranking.record((3..4, ONCE), &[0], 1);
        }
        assert!((0..3).all(|key| ranking.rank(key) == ranking.rank(3)));
    }

    #[test]
    fn recalled_heat_names_the_same_favourites() {
        let (mut first, mut second) = (Ranking::new(5, 2), Ranking::new(5, 2));
        first.record((0..5, ONCE), &[3, 3, 3, 1, 1, 4], 1);
        assert!(second.missing_favourites().is_empty());
        second.recall(first.heat());
        assert_eq!(second.missing_favourites(), [3, 1]);
        second.assign(0, 3);
        assert_eq!(second.missing_favourites(), [1]);
    }

    #[test]
    fn an_empty_slot_is_filled_first_and_an_unusable_one_never() {
        let mut ranking = Ranking::new(3, 3);
        ranking.assign(0, 0);
        assert_eq!(ranking.victim(|_| true), Some(1));
        assert_eq!(ranking.victim(|slot| slot == 0), Some(0));
        assert_eq!(ranking.victim(|_| false), None);
    }

    #[test]
    fn the_empty_slots_are_known_whatever_is_filled_cleared_or_cut() {
        let (mut ranking, mut random) = (Ranking::new(1000, 6), fastrand::Rng::with_seed(1));
        for key in 0..1000 {
            match random.u8(..8) {
                0 => ranking.resize(random.usize(1..9)),
                1 => ranking.clear(random.usize(..ranking.slots())),
                _ => ranking.assign(random.usize(..ranking.slots()), key),
            }
            let empty = (0..ranking.slots()).filter(|&slot| ranking.is_empty(slot));
            assert!(ranking.empty_slots().eq(empty));
        }
    }
}
