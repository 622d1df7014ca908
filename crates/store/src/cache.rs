//! Which expert is in which slot, and which goes next: least frequently used, with aging.

use crate::layout::Key;

/// Counts halve this often. Plain LFU clings to the start of a conversation.
const HALF_LIFE_TOKENS: usize = 32;

/// What one use adds to a count. Large, so that halving keeps a fraction.
const USE: u32 = 1 << 12;

/// One pool of slots for all layers. Counts outlive eviction, so a returning expert keeps its rank.
pub(crate) struct Cache {
    counts: Vec<u32>,
    slot_of: Vec<Option<u32>>,
    key_in: Vec<Option<u32>>,
    /// For each slot, its expert's count above the time of its last use; zero when empty.
    ranks: Vec<u64>,
    tokens: usize,
}

impl Cache {
    pub fn new(keys: usize, slots: usize) -> Self {
        let mut cache = Self {
            counts: vec![0; keys],
            slot_of: vec![None; keys],
            key_in: Vec::with_capacity(keys),
            ranks: Vec::with_capacity(keys),
            tokens: 0,
        };
        cache.resize(slots);
        cache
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

    /// Moves time on by the tokens of a pass.
    pub fn advance(&mut self, tokens: usize) {
        let halvings = (self.tokens + tokens) / HALF_LIFE_TOKENS - self.tokens / HALF_LIFE_TOKENS;
        self.tokens += tokens;
        if halvings == 0 {
            return;
        }
        let shift = halvings.min(31);
        self.counts.iter_mut().for_each(|count| *count >>= shift);
        for rank in &mut self.ranks {
            *rank = (*rank >> 32 >> shift) << 32 | *rank & u64::from(u32::MAX);
        }
    }

    /// Counts a use by the token `age` tokens before the pass's last, so that a long prompt leaves
    /// the experts of its end in the cache.
    pub fn credit(&mut self, key: Key, age: usize) {
        let worth = USE >> (age / HALF_LIFE_TOKENS).min(31);
        self.counts[key] = self.counts[key].saturating_add(worth);
        if let Some(slot) = self.slot_of(key) {
            self.ranks[slot] = self.rank(key);
        }
    }

    /// The slot to fill next, among the `usable` ones: the lowest empty one, if there is one.
    pub fn victim(&self, usable: impl Fn(usize) -> bool) -> Option<usize> {
        let mut best = (u64::MAX, None);
        for (slot, &rank) in self.ranks.iter().enumerate() {
            if rank < best.0 && usable(slot) {
                best = (rank, Some(slot));
            }
        }
        best.1
    }

    pub fn assign(&mut self, slot: usize, key: Key) {
        self.clear(slot);
        self.key_in[slot] = Some(key as u32);
        self.slot_of[key] = Some(slot as u32);
        self.ranks[slot] = self.rank(key);
    }

    pub fn clear(&mut self, slot: usize) {
        if let Some(key) = self.key_in[slot].take() {
            self.slot_of[key as usize] = None;
        }
        self.ranks[slot] = 0;
    }

    fn rank(&self, key: Key) -> u64 {
        u64::from(self.counts[key]) << 32 | u64::from((self.tokens as u32).max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn use_for(cache: &mut Cache, key: Key, tokens: usize) {
        for _ in 0..tokens {
            cache.advance(1);
            cache.credit(key, 0);
        }
    }

    #[test]
    fn the_least_used_expert_goes_first_until_its_rival_ages() {
        let mut cache = Cache::new(3, 2);
        cache.assign(0, 0);
        assert_eq!(cache.victim(|_| true), Some(1));
        cache.assign(1, 1);
        use_for(&mut cache, 0, 20);
        use_for(&mut cache, 1, 3);
        assert_eq!(cache.victim(|_| true), Some(1));
        assert_eq!(cache.victim(|slot| slot != 1), Some(0));
        use_for(&mut cache, 2, 4 * HALF_LIFE_TOKENS);
        use_for(&mut cache, 1, 2);
        assert_eq!(cache.victim(|_| true), Some(0));
    }

    #[test]
    fn the_end_of_a_prompt_counts_for_more_than_its_start() {
        let mut cache = Cache::new(2, 2);
        (0..2).for_each(|slot| cache.assign(slot, slot));
        cache.advance(1000);
        (900..1000).for_each(|age| cache.credit(1, age));
        cache.credit(0, 0);
        assert_eq!(cache.victim(|_| true), Some(1));
    }
}
