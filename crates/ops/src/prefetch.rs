//! Whether it pays to fetch a decoded token's likely experts before they are picked.
//!
//! That depends on the disk or the bus: one that idles gains, and one that is held to so many bytes
//! a second loses by every wrong prediction. So both ways are timed, and the faster is kept.

use std::time::{Duration, Instant};

/// Under this many misses a layer, running the router twice costs more than prefetches can save.
const WORTHWHILE_MISSES: f64 = 0.2;

/// Each way runs for so many tokens in a row, so that a rationed disk charges the right one.
const ROUND_TOKENS: u32 = 4;

/// The slower way is tried once in so many rounds, and more seldom while prefetching wins clearly.
const ROUNDS_FOR_A_TRIAL: u32 = 8;
const ROUNDS_WHILE_CLEAR: u32 = 32;
const CLEAR_ADVANTAGE: f64 = 0.07;

/// A pass of up to so many rows, for drafts or a batch, misses about as often as decoding does.
const FEW_TOKENS: usize = 8;

/// The weight of the latest trial in the verdict. A token's time varies by a fifth with its misses.
const TRIAL_WEIGHT: f64 = 0.25;

/// Which of two ways is faster, from rounds that follow each other.
#[derive(Default)]
struct Trial {
    /// The logarithm of how many times faster prefetching is.
    advantage: f64,
    /// Since the round before the last trial began.
    tokens: u32,
    /// The time of this round so far, and the last round's way and time.
    spent: Duration,
    last: Option<(bool, Duration)>,
    is_losing: bool,
}

impl Trial {
    fn prefetches(&self) -> bool {
        let is_trial = self.tokens / ROUND_TOKENS == 1;
        self.is_losing == is_trial
    }

    fn add_token(&mut self, time: Duration) {
        let prefetched = self.prefetches();
        self.spent += time;
        self.tokens += 1;
        if !self.tokens.is_multiple_of(ROUND_TOKENS) {
            return;
        }
        let spent = std::mem::take(&mut self.spent).max(Duration::from_nanos(1));
        if let Some((_, other)) =
            self.last.replace((prefetched, spent)).filter(|last| last.0 != prefetched)
        {
            // A stall of the whole machine is no evidence.
            let faster = other.div_duration_f64(spent).ln().clamp(-0.5, 0.5);
            let advantage = if prefetched { faster } else { -faster };
            self.advantage += TRIAL_WEIGHT * (advantage - self.advantage);
        }
        // The rounds before and after a trial both count, so a steady drift cancels.
        if self.tokens / ROUND_TOKENS == 3 {
            self.is_losing = self.advantage < 0.0;
        }
        let is_clear = self.advantage > CLEAR_ADVANTAGE;
        self.tokens %=
            ROUND_TOKENS * if is_clear { ROUNDS_WHILE_CLEAR } else { ROUNDS_FOR_A_TRIAL };
    }
}

#[derive(Default)]
pub struct PrefetchTrial {
    trial: Trial,
    /// The tokens of the present pass, and when it began.
    pass: Option<(usize, Instant)>,
    /// The count of reads then, the layers that could prefetch since, and the average for a layer.
    reads_before: u64,
    layers: u32,
    reads_per_layer: f64,
}

impl PrefetchTrial {
    /// `reads` is the count of experts fetched so far.
    pub fn begin_pass(&mut self, reads: u64, tokens: usize) {
        self.pass = Some((tokens, Instant::now()));
        (self.reads_before, self.layers) = (reads, 0);
    }

    /// Counts a layer that could prefetch. A pass without one, like a draft's, is not timed.
    pub fn add_layer(&mut self) {
        self.layers += 1;
    }

    pub fn end_pass(&mut self, reads: u64) {
        let is_decoding = |&(tokens, _): &(usize, _)| tokens <= FEW_TOKENS && self.layers > 0;
        let Some((tokens, start)) = self.pass.take().filter(is_decoding) else { return };
        if tokens == 1 && self.reads_per_layer >= WORTHWHILE_MISSES {
            self.trial.add_token(start.elapsed());
        }
        let reads = (reads - self.reads_before) as f64 / f64::from(self.layers);
        self.reads_per_layer += (reads - self.reads_per_layer) / f64::from(ROUND_TOKENS);
    }

    /// For a back end that predicts only single tokens.
    pub fn is_on(&self) -> bool {
        matches!(self.pass, Some((1, _))) && self.pays()
    }

    /// Whether the present pass should prefetch. Few tokens follow the verdict on single ones, and
    /// a chunk's predictions are hardly ever wrong.
    pub fn pays(&self) -> bool {
        let misses = self.reads_per_layer >= WORTHWHILE_MISSES;
        self.pass.is_some_and(|(tokens, _)| match tokens {
            1 => misses && self.trial.prefetches(),
            2..=FEW_TOKENS => misses && !self.trial.is_losing,
            _ => true,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 2,000 tokens that prefetch, if prefetching takes so many times as long.
    fn share_prefetched(trial: &mut Trial, cost: f64) -> f64 {
        let prefetched = (0..2000_u32).filter(|token| {
            let (prefetches, noise) = (trial.prefetches(), f64::from(token * 7919 % 23) / 50.0);
            trial.add_token(Duration::from_secs_f64(
                (1.0 + noise) * if prefetches { cost } else { 1.0 },
            ));
            prefetches
        });
        prefetched.count() as f64 / 2000.0
    }

    #[test]
    fn prefetching_stops_where_it_loses_and_returns_where_it_wins() {
        let mut trial = Trial::default();
        assert!(share_prefetched(&mut trial, 1.15) < 0.25);
        assert!(share_prefetched(&mut trial, 0.85) > 0.85);
        assert!(share_prefetched(&mut trial, 0.75) > 0.95);
        assert!(share_prefetched(&mut trial, 1.15) < 0.25);
    }
}
