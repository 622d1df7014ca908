//! A layer's picks, sorted by expert.

use std::ops::Range;

use spillway_store::ExpertId;

/// Each expert's places among the sorted picks. An expert's picks keep their order.
pub struct Grouping {
    ends: Vec<u32>,
}

impl Grouping {
    pub fn with_capacity(experts: usize) -> Self {
        Self { ends: Vec::with_capacity(experts) }
    }

    /// Tells `placed` the number of each pick, in turn, and its place.
    pub fn sort(
        &mut self,
        picks: &[ExpertId],
        experts: usize,
        mut placed: impl FnMut(usize, usize),
    ) {
        // `ends` holds the counts, then the starts, then the ends.
        self.ends.clear();
        self.ends.resize(experts, 0);
        picks.iter().for_each(|&expert| self.ends[usize::from(expert)] += 1);
        let mut start = 0;
        for end in &mut self.ends {
            start += std::mem::replace(end, start);
        }
        for (pick, &expert) in picks.iter().enumerate() {
            let next = &mut self.ends[usize::from(expert)];
            placed(pick, *next as usize);
            *next += 1;
        }
    }

    pub fn of(&self, expert: ExpertId) -> Range<usize> {
        let expert = usize::from(expert);
        let start = expert.checked_sub(1).map_or(0, |before| self.ends[before]);
        start as usize..self.ends[expert] as usize
    }
}
