//! Each token's experts, and each expert's tokens.

use std::ops::Range;

use spillway_ops::Grouping;
use spillway_store::ExpertId;

/// The most experts that a token picks.
pub const MOST_PICKS: usize = 32;

/// Fills `picks` with the experts of the highest logits, in router order.
pub fn pick(logits: &[f32], picks: &mut [ExpertId]) {
    let mut best = [0.0; MOST_PICKS];
    let mut held = 0;
    for (expert, &logit) in logits.iter().enumerate() {
        let logit = if logit.is_nan() { f32::NEG_INFINITY } else { logit };
        if held == picks.len() && logit <= best[held - 1] {
            continue;
        }
        held = picks.len().min(held + 1);
        let mut rank = held - 1;
        while rank > 0 && logit > best[rank - 1] {
            (best[rank], picks[rank]) = (best[rank - 1], picks[rank - 1]);
            rank -= 1;
        }
        (best[rank], picks[rank]) = (logit, expert as ExpertId);
    }
}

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

    pub fn route(&mut self, logits: &[f32], experts: usize, per_token: usize, normalize: bool) {
        self.per_token = per_token;
        self.picks.resize(logits.len() / experts * per_token, 0);
        self.weights.clear();
        for (logits, picks) in
            logits.chunks_exact(experts).zip(self.picks.chunks_exact_mut(per_token))
        {
            pick(logits, picks);
            let top = logits[usize::from(picks[0])];
            let odds = |&logit: &f32| if logit.is_nan() { 0.0 } else { (logit - top).exp() };
            let picked = picks.iter().map(|&expert| odds(&logits[usize::from(expert)]));
            let total: f32 =
                if normalize { picked.clone().sum() } else { logits.iter().map(odds).sum() };
            self.weights.extend(picked.map(|odds| odds / total));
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
