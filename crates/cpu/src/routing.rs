//! Each token's experts, and each expert's tokens.

use std::ops::Range;

use spillway_ops::{Grouping, Router};
use spillway_store::ExpertId;

use crate::router::pick;
use crate::weights::Dense;

/// The routing of one layer. An assignment is one pick of one token; they are sorted by expert.
pub struct Routing {
    pub per_token: usize,
    /// `[token][rank]`: the expert, its weight, and the number of the assignment.
    pub picks: Vec<ExpertId>,
    pub weights: Vec<f32>,
    pub assignments: Vec<u32>,
    /// The token of each assignment.
    pub tokens: Vec<u32>,
    grouping: Grouping,
}

impl Routing {
    pub const BYTES_PER_PICK: usize = 14;

    pub fn with_capacity(picks: usize, experts: usize) -> Self {
        Self {
            per_token: 0,
            picks: Vec::with_capacity(picks),
            weights: Vec::with_capacity(picks),
            assignments: Vec::with_capacity(picks),
            tokens: Vec::with_capacity(picks),
            grouping: Grouping::with_capacity(experts),
        }
    }

    pub fn route(
        &mut self,
        router: &Router,
        dense: &Dense,
        logits: &[f32],
        experts: usize,
        per_token: usize,
    ) {
        self.per_token = per_token;
        self.picks.resize(logits.len() / experts * per_token, 0);
        self.weights.resize(self.picks.len(), 0.0);
        let outputs = self.picks.chunks_mut(per_token).zip(self.weights.chunks_mut(per_token));
        for (logits, (picks, weights)) in logits.chunks_exact(experts).zip(outputs) {
            pick(router, dense, logits, picks, weights);
        }
        self.assignments.clear();
        self.tokens.resize(self.picks.len(), 0);
        self.grouping.sort(&self.picks, experts, |pick, assignment| {
            self.assignments.push(assignment as u32);
            self.tokens[assignment] = (pick / per_token) as u32;
        });
    }

    pub fn assignments_of(&self, expert: ExpertId) -> Range<usize> {
        self.grouping.of(expert)
    }
}
