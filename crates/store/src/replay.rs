//! How many reads a trace would cost under other cache sizes and policies.

use std::collections::BTreeSet;

use crate::Trace;
use crate::eviction::Ranking;
use crate::layout::Key;
use crate::order::Order;

/// A rule for which expert to evict. None evicts an expert that the current layer needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// The engine's own.
    AgingLfu,
    Lru,
    /// The one whose next use is farthest away, which only a replay can know.
    Optimal,
}

impl Trace {
    /// Misses a token, starting from an empty cache of `slots`, or of one layer's picks if more.
    pub fn misses_per_token(&self, policy: Policy, slots: usize) -> f64 {
        let slots = slots.clamp(self.experts_per_token, self.keys());
        let misses = match policy {
            Policy::AgingLfu => self.aging_lfu_misses(slots),
            Policy::Lru => self.ranked_misses(slots, |index| index),
            Policy::Optimal => {
                let next_uses = self.next_uses();
                self.ranked_misses(slots, |index| usize::MAX - next_uses[index])
            }
        };
        misses as f64 / self.tokens() as f64
    }

    fn keys(&self) -> usize {
        self.layers * self.layer_experts
    }

    fn key(&self, index: usize) -> Key {
        let layer = self.order[index / self.experts_per_token % self.order.len()];
        layer * self.layer_experts + usize::from(self.picks[index])
    }

    /// The indices of each layer's picks, token by token.
    fn steps(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        let width = self.experts_per_token;
        (0..self.picks.len()).step_by(width).map(move |start| start..start + width)
    }

    fn next_uses(&self) -> Vec<usize> {
        let mut upcoming = vec![usize::MAX; self.keys()];
        let mut next_uses = vec![0; self.picks.len()];
        for index in (0..self.picks.len()).rev() {
            next_uses[index] = std::mem::replace(&mut upcoming[self.key(index)], index);
        }
        next_uses
    }

    fn aging_lfu_misses(&self, slots: usize) -> usize {
        let mut ranking = Ranking::new(self.keys(), slots);
        let (mut order, mut misses) = (Order::new(self.order.iter().copied()), 0);
        for (&layer, step) in self.order.iter().cycle().zip(self.steps()) {
            let keys = layer * self.layer_experts..(layer + 1) * self.layer_experts;
            ranking.record((keys, order.visit(layer)), &self.picks[step.clone()], step.len());
            let keys = step.map(|index| self.key(index));
            for key in keys.clone() {
                if ranking.slot_of(key).is_none() {
                    let spare = |slot| keys.clone().all(|key| ranking.slot_of(key) != Some(slot));
                    let slot = ranking.victim(spare).expect("the cache holds one layer's picks");
                    ranking.assign(slot, key);
                    misses += 1;
                }
            }
        }
        misses
    }

    /// Evicts the expert whose last use was given the lowest `rank`.
    fn ranked_misses(&self, slots: usize, rank: impl Fn(usize) -> usize) -> usize {
        let mut held = BTreeSet::new();
        let mut ranks = vec![0; self.keys()];
        let mut misses = 0;
        for step in self.steps() {
            let keys = step.clone().map(|index| self.key(index));
            misses += keys.filter(|&key| !held.remove(&(ranks[key], key))).count();
            while held.len() + step.len() > slots {
                held.pop_first();
            }
            for index in step {
                let key = self.key(index);
                ranks[key] = rank(index);
                held.insert((ranks[key], key));
            }
        }
        misses
    }
}
