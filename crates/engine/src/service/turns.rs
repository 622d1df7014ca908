//! How a long prompt shares the engine. It is read in turns, which end between two layers, and
//! after each it rests for as long while others have work. Alone it is never held up.

use std::time::{Duration, Instant};

/// A prompt with more than so many tokens left to read is long.
const LONG_TOKENS: usize = 512;

/// A request goes ahead of a long prompt that has so many times as much left to read.
const OVERTAKING_RATIO: usize = 4;

/// A turn takes the expert cache's memory for its scratch, so much shorter ones would only churn.
const TURN: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(20);

pub fn is_long(unread_tokens: usize) -> bool {
    unread_tokens > LONG_TOKENS
}

/// Whether a prompt with `short` tokens left to read goes ahead of one with `long`.
pub fn overtakes(short: usize, long: usize) -> bool {
    is_long(long) && OVERTAKING_RATIO * short <= long
}

#[derive(Clone, Copy, Default)]
pub struct Turn {
    began_at: Option<Instant>,
    rests_until: Option<Instant>,
}

impl Turn {
    /// Begins a turn, unless one is under way.
    pub fn take(&mut self) {
        self.began_at.get_or_insert_with(Instant::now);
    }

    pub fn is_up(&self) -> bool {
        self.began_at.is_some_and(|time| time.elapsed() >= TURN)
    }

    pub fn end(&mut self) {
        let length = self.began_at.take().map_or(TURN, |time| time.elapsed());
        self.rests_until = Some(Instant::now() + length.clamp(TURN, LONGEST_REST));
    }

    pub fn is_resting(&self) -> bool {
        self.rests_until.is_some_and(|time| Instant::now() < time)
    }
}
