//! One layer's picks on the host.

use std::ops::Range;

use spillway_ops::Grouping;
use spillway_store::ExpertId;

pub struct Picks {
    /// Each token's experts, in router order.
    pub experts: Vec<ExpertId>,
    /// The picks' numbers, sorted by expert, as of the last [`Self::sort`].
    pub order: Vec<u32>,
    grouping: Grouping,
}

impl Picks {
    pub const BYTES_PER_PICK: usize = size_of::<ExpertId>() + size_of::<u32>();

    pub fn with_capacity(picks: usize, layer_experts: usize) -> Self {
        let grouping = Grouping::with_capacity(layer_experts);
        Self { experts: Vec::with_capacity(picks), order: Vec::with_capacity(picks), grouping }
    }

    pub fn sort(&mut self, layer_experts: usize) {
        self.order.resize(self.experts.len(), 0);
        let placed = |pick, place: usize| self.order[place] = pick as u32;
        self.grouping.sort(&self.experts, layer_experts, placed);
    }

    /// Where an expert's picks are in the order.
    pub fn places(&self, expert: ExpertId) -> Range<usize> {
        self.grouping.of(expert)
    }

    pub fn has(&self, expert: ExpertId) -> bool {
        !self.places(expert).is_empty()
    }
}
