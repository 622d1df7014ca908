//! When the slots get their pages.
//!
//! The system clears a page at its first use, which a caller with several threads can bring forward
//! by writing to it. That is called committing a slot here. It is usually several times as fast as a
//! disk. But a virtual machine that hands free pages back to its host can take ten times as long as
//! the read that the slot would save, so passes ration it.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use super::Store;
use crate::SlotId;

/// Writes to every page of some memory.
pub type Touch<'a> = &'a mut dyn FnMut(&mut [u8]);

/// Eight huge pages, for as many threads. At the slowest rate that was measured they take 50 ms.
const STEP_BYTES: usize = 16 << 20;

/// So many layers' experts get slots at any price: one layer is read while another runs.
const UNRATIONED_LAYERS: usize = 2;

/// The shares of all time, and of the waits for the disk, that slow commits may take.
const TIME_SHARE: f64 = 1.0 / 64.0;
const WAIT_SHARE: f64 = 0.25;

/// A pause saves up no more than this, in seconds.
const MOST_CREDIT: f64 = 0.02;

/// A third of the experts is about where reads hide behind arithmetic. On a disk of 5 GB/s, those
/// slots save an answer of 500 tokens more time than this.
const START_TIME_FOR_A_THIRD: Duration = Duration::from_secs(5);

/// The time that passes may still spend on commits.
pub(super) struct Allowance {
    /// In seconds.
    credit: f64,
    /// The time, and the total wait for the disk, that it counts up to.
    counted: (Instant, Duration),
}

impl Allowance {
    pub fn new() -> Self {
        Self { credit: 0.0, counted: (Instant::now(), Duration::ZERO) }
    }

    fn is_left(&mut self, now: Instant, waited: Duration) -> bool {
        let (then, waited_then) = std::mem::replace(&mut self.counted, (now, waited));
        let earned = (now - then).mul_f64(TIME_SHARE) + (waited - waited_then).mul_f64(WAIT_SHARE);
        self.credit = MOST_CREDIT.min(self.credit + earned.as_secs_f64());
        self.credit >= 0.0
    }

    fn spend(&mut self, bytes: usize, time: Duration) {
        self.credit += bytes as f64 / Store::CHEAP_BYTES_PER_SECOND - time.as_secs_f64();
    }
}

impl Store {
    /// Memory that is committed this fast is never rationed: it costs about as much as one read.
    pub const CHEAP_BYTES_PER_SECOND: f64 = 2e9;

    /// What [`Self::commit_at_start`] spends on slots beyond those for a third of the experts.
    pub const START_TIME: Duration = Duration::from_secs(1);

    /// Commits the slots that a few seconds allow, so that the first pass need not.
    pub fn commit_at_start(&mut self, touch: Touch) {
        let (start, third) = (Instant::now(), self.index.layout().experts() / 3);
        let time = |slots| if slots < third { START_TIME_FOR_A_THIRD } else { Self::START_TIME };
        while self.committed_slots < self.index.capacity()
            && start.elapsed() < time(self.committed_slots)
        {
            self.commit_step(touch);
            self.heed_limit();
        }
    }

    /// Commits the empty slots that a layer's next `experts` would fill.
    pub fn commit(&mut self, layer: usize, experts: usize, touch: Touch) {
        let end = self.end_of_room(layer, experts);
        while self.committed_slots < end {
            self.commit_step(touch);
        }
    }

    /// The same within a pass, as far as the allowance goes. Where that ends, reads evict from the
    /// committed slots and leave the others empty.
    pub fn commit_rationed(&mut self, layer: usize, experts: usize, touch: Touch) {
        let end = self.end_of_room(layer, experts);
        let unrationed = UNRATIONED_LAYERS * self.wanted.len();
        while self.committed_slots < end.min(unrationed) {
            self.commit_step(touch);
        }
        while self.allowance.is_left(Instant::now(), self.reader.waited)
            && self.committed_slots < end
        {
            let start = Instant::now();
            let bytes = self.commit_step(touch);
            self.allowance.spend(bytes, start.elapsed());
        }
        self.is_rationed = self.allowance.credit < 0.0;
    }

    /// The slots that reads may go to.
    pub(super) fn open_slots(&self) -> usize {
        let unrationed = UNRATIONED_LAYERS * self.wanted.len();
        if self.is_rationed { self.committed_slots.max(unrationed) } else { usize::MAX }
    }

    /// The end of the empty slots that a layer's next `experts` would fill, or zero if all have pages.
    fn end_of_room(&self, layer: usize, experts: usize) -> usize {
        if self.committed_slots == self.index.capacity() {
            return 0;
        }
        self.index.empty_slots(layer).take(experts).last().map_or(0, |slot| slot.0 + 1)
    }

    /// Commits the next few slots, and gives their bytes.
    fn commit_step(&mut self, touch: Touch) -> usize {
        let (first, slots) = (self.committed_slots, self.index.slots());
        let end = self.index.capacity().min(first + STEP_BYTES.div_ceil(slots.largest_bytes()));
        let bytes = slots.bytes(end) - slots.bytes(first);
        self.committed_slots = end;
        // SAFETY: the slots are in the region, no read or lease has had them since they were last
        // released, and the borrow of `self` keeps it so.
        touch(unsafe { std::slice::from_raw_parts_mut(self.memory.start(SlotId(first)), bytes) });
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of ten seconds of work that goes to commits, if they are always wanted.
    fn share_committing(bytes_per_second: f64, waiting_share: f64) -> f64 {
        let (mut allowance, work) = (Allowance::new(), Duration::from_millis(10));
        let step = Duration::from_secs_f64(STEP_BYTES as f64 / bytes_per_second);
        let (mut now, mut waited, mut spent) = (allowance.counted.0, Duration::ZERO, 0.0);
        for _ in 0..1000 {
            (now, waited) = (now + work, waited + work.mul_f64(waiting_share));
            if allowance.is_left(now, waited) {
                allowance.spend(STEP_BYTES, step);
                (now, spent) = (now + step, spent + step.as_secs_f64());
            }
        }
        spent / 10.0
    }

    #[test]
    fn slow_memory_takes_a_small_share_of_the_time_and_more_while_the_disk_is_waited_for() {
        assert!((0.01..0.03).contains(&share_committing(0.5e9, 0.0)));
        assert!((0.15..0.25).contains(&share_committing(0.5e9, 0.5)));
    }

    #[test]
    fn fast_memory_is_never_refused() {
        let wanted = STEP_BYTES as f64 / 3e9 / 0.01;
        assert!((share_committing(3e9, 0.0) - wanted).abs() < 1e-4);
    }
}
