//! The time between requests. The caches are filled once, and then follow the governor.

use std::time::{Duration, Instant};

use crate::filling::Filling;
use crate::governor::PERIOD;
use crate::runner::Memory;

/// Filling goes in steps of this length, so that a caller can show how far it has got.
const STEP: Duration = Duration::from_secs(1);

/// Any of this may fail without harm, and a request that meets the same fault will report it.
pub struct Rest {
    start: Instant,
    /// It is not taken up again after the governor has asked for memory, or the two could take
    /// turns for ever.
    filling: Option<Filling>,
    /// What the caches were last made to do without.
    withheld_bytes: u64,
}

impl Rest {
    pub fn begin(memory: &mut Memory) -> Self {
        let withheld_bytes = memory.arena().ration.withheld_bytes();
        Self { start: Instant::now(), filling: memory.begin_filling().ok(), withheld_bytes }
    }

    pub fn is_filling(&self) -> bool {
        self.filling.is_some()
    }

    /// Does a step's work, or less once `is_wanted` holds. Says whether that changed the caches.
    pub fn step(&mut self, memory: &mut Memory, is_wanted: &dyn Fn() -> bool) -> bool {
        let (ration, start, applied_bytes) =
            (memory.arena().ration.clone(), self.start, self.withheld_bytes);
        let withheld_bytes = || {
            ration.set_idle(Some(start.elapsed()));
            ration.withheld_bytes()
        };
        let bytes = withheld_bytes();
        if bytes != applied_bytes {
            self.withheld_bytes = bytes;
            self.filling.take_if(|_| bytes > applied_bytes);
            let _ = memory.reserve(memory.demand(1), 1);
            return true;
        }
        let Some(filling) = &mut self.filling else { return false };
        let deadline = Instant::now() + STEP;
        let go_on =
            || !is_wanted() && withheld_bytes() == applied_bytes && Instant::now() < deadline;
        if memory.fill(filling, &go_on).unwrap_or(true) {
            self.filling = None;
        }
        true
    }

    /// How long the caller may sleep before the next step.
    pub fn pause(&self, memory: &Memory) -> Duration {
        match self.filling {
            Some(_) => Duration::ZERO,
            None if memory.arena().ration.is_governed() => PERIOD,
            None => Duration::MAX,
        }
    }

    pub fn end(self, memory: &Memory) {
        memory.arena().ration.set_idle(None);
    }
}
