//! One layer's picks on the host, grouped by expert.

use std::ops::Range;

use spillway_store::ExpertId;

use crate::kernels::experts::Job;
use crate::kernels::product::TILE;

#[derive(Default)]
pub struct Picks {
    /// Each pick's expert.
    pub experts: Vec<ExpertId>,
    /// The picks in the order of their experts, as of the last [`Self::sort`].
    pub sorted: Vec<u32>,
    /// Where each expert starts in `sorted`.
    starts: Vec<u32>,
}

impl Picks {
    /// A counting sort.
    pub fn sort(&mut self, experts: usize) {
        self.starts.clear();
        self.starts.resize(experts + 1, 0);
        self.experts.iter().for_each(|&expert| self.starts[usize::from(expert)] += 1);
        (0..experts).for_each(|expert| self.starts[expert + 1] += self.starts[expert]);
        self.sorted.resize(self.experts.len(), 0);
        for (pick, &expert) in self.experts.iter().enumerate().rev() {
            let start = &mut self.starts[usize::from(expert)];
            *start -= 1;
            self.sorted[*start as usize] = pick as u32;
        }
    }

    /// Where an expert's picks are among the sorted ones.
    pub fn of(&self, expert: ExpertId) -> Range<u32> {
        self.starts[usize::from(expert)]..self.starts[usize::from(expert) + 1]
    }

    /// Adds the jobs of the expert at `place`: one for each tile, or one for each pick.
    pub fn push_jobs(&self, jobs: &mut Vec<Job>, expert: ExpertId, place: Job, tiled: bool) {
        let Range { start, end } = self.of(expert);
        if tiled {
            for first in (start..end).step_by(TILE) {
                jobs.push(Job { first, count: (end - first).min(TILE as u32), ..place });
            }
        } else {
            for &first in &self.sorted[start as usize..end as usize] {
                jobs.push(Job { first, count: 1, ..place });
            }
        }
    }
}
