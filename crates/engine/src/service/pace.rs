//! How long a served prompt's chunks are. A long one reads the experts less often. A short one
//! loses less when it is cancelled, and keeps other answers waiting less.

use std::time::Duration;

use crate::arena::Arena;

/// Until a speed has been measured.
const FIRST_TOKENS: usize = 1024;

/// A shorter chunk says little about the speed, and is never asked for.
const FEWEST_TOKENS: usize = 256;

/// An ordinary SSD, for guessing what a chunk's reads cost.
const DISK_BYTES_PER_SECOND: f64 = 1.5e9;

/// A chunk lasts so many times its reads, between so many seconds: alone, and beside others.
const ALONE: (f64, f64, f64) = (10.0, 5.0, 120.0);
const IN_COMPANY: (f64, f64, f64) = (2.0, 1.0, 30.0);

pub struct Pace {
    read_seconds: f64,
    tokens_per_second: Option<f64>,
}

impl Pace {
    pub fn new(arena: &Arena) -> Self {
        let streamed_bytes =
            arena.experts.saturating_sub(arena.ceiling().slots) as u64 * arena.costs.slot_bytes;
        Self {
            read_seconds: streamed_bytes as f64 / DISK_BYTES_PER_SECOND,
            tokens_per_second: None,
        }
    }

    pub fn most_tokens(&self, is_alone: bool) -> usize {
        let (factor, shortest, longest) = if is_alone { ALONE } else { IN_COMPANY };
        let seconds = (factor * self.read_seconds).clamp(shortest, longest);
        self.tokens_per_second
            .map_or(FIRST_TOKENS, |speed| (speed * seconds) as usize)
            .max(FEWEST_TOKENS)
    }

    pub fn record(&mut self, tokens: usize, time: Duration) {
        if tokens >= FEWEST_TOKENS / 2 {
            self.tokens_per_second = Some(tokens as f64 / time.as_secs_f64().max(1e-6));
        }
    }
}
