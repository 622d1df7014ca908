//! Reads of experts that a layer is only expected to pick. No prefetch changes a result.

use super::Store;
use crate::ExpertId;

/// With this many picks for each expert, a pass needs over nine tenths of them on the stand-in.
const PICKS_FOR_ALL: usize = 32;

/// About so many tokens go through a layer in the time of one, which is bound by memory.
const TOKENS_AS_ONE: usize = 6;

/// What one layer adds to the depth or takes from it, so that it settles within a token. Most
/// prefetches are right, so one too many costs less than one too few.
const STEP_UP: f32 = 0.2;
const STEP_DOWN: f32 = 0.1;

/// How many experts of a prediction are read at once: as many as the disk finishes before the picks
/// come. Any more would hold up the layer's own reads, and some of them are wrong. So the rest start
/// one at a time, and only on an idle disk.
pub(super) struct Depth {
    experts: f32,
    waiting: Option<Waiting>,
}

/// A prediction whose picks have not come.
struct Waiting {
    /// Its absent experts, those of them that may start at once, and those that have started.
    named: usize,
    at_once: usize,
    started: usize,
}

impl Depth {
    pub fn new() -> Self {
        Self { experts: 1.0, waiting: None }
    }

    fn expect(&mut self, named: usize, tokens: usize) {
        let at_once = self.experts.round() as usize * tokens.div_ceil(TOKENS_AS_ONE);
        self.waiting = Some(Waiting { named, at_once, started: 0 });
    }

    /// Whether the next prefetch waits until nothing is being read.
    pub fn is_reached(&self) -> bool {
        self.waiting.as_ref().is_some_and(|waiting| waiting.started >= waiting.at_once)
    }

    pub fn count_start(&mut self) {
        self.waiting.iter_mut().for_each(|waiting| waiting.started += 1);
    }

    fn adapt(&mut self, is_idle: bool) {
        let Some(Waiting { named, at_once, started }) = self.waiting.take() else { return };
        let have_landed = started > at_once || (is_idle && started >= at_once.min(named));
        if !have_landed {
            self.experts = (self.experts - STEP_DOWN).max(1.0);
        } else if named > at_once {
            self.experts += STEP_UP;
        }
    }
}

impl Store {
    /// Names experts that a layer may pick, likeliest first. They are read once every read that was
    /// asked for has ended, and until the next layer begins.
    pub fn prefetch(&mut self, layer: usize, experts: impl IntoIterator<Item = ExpertId>) {
        self.queue_prefetches(layer, experts);
        self.start_reads();
    }

    /// Prefetches a whole layer if so many `picks` will need nearly all of it, and says so.
    pub fn prefetch_all_for(&mut self, layer: usize, picks: usize) -> bool {
        let experts = self.index.layout().experts_in(layer);
        let needs_all = picks >= PICKS_FOR_ALL * experts;
        if needs_all {
            self.prefetch(layer, 0..experts as ExpertId);
        }
        needs_all
    }

    /// Prefetches a prediction for so many tokens, as far as the disk has the time.
    /// The reads start at a later [`Self::poll`].
    pub fn prefetch_likeliest(&mut self, layer: usize, likely: &[ExpertId], tokens: usize) {
        self.queue_prefetches(layer, likely.iter().copied());
        self.depth.expect(self.prefetches.len(), tokens);
    }

    /// Before a pass, names all the experts that a layer will pick. The first layer's are read at
    /// once, and any other's when the reads of the layer before it have ended.
    pub fn foresee(&mut self, layer: usize, experts: impl IntoIterator<Item = ExpertId>) {
        self.forget_foreseen(layer);
        for expert in experts {
            self.foreseen[self.index.layout().key(layer, expert)] = true;
        }
        if layer == 0 {
            self.clear_prefetches();
            self.queue_foreseen(0);
            self.start_reads();
        }
    }

    pub(super) fn forget_foreseen(&mut self, layer: usize) {
        self.index.layout().keys(layer).for_each(|key| self.foreseen[key] = false);
    }

    pub(super) fn queue_foreseen(&mut self, layer: usize) {
        if layer < self.index.layout().layers() {
            for (expert, key) in (0..).zip(self.index.layout().keys(layer)) {
                if self.foreseen[key] {
                    self.queue_prefetch(layer, expert);
                }
            }
        }
    }

    /// Comes when a layer's picks do.
    pub(super) fn judge_prefetches(&mut self) {
        self.collect_landed();
        self.depth.adapt(!self.is_reading());
    }

    pub(super) fn clear_prefetches(&mut self) {
        self.prefetches.clear();
        self.depth.waiting = None;
    }

    fn queue_prefetches(&mut self, layer: usize, experts: impl IntoIterator<Item = ExpertId>) {
        if self.remaining() == 0 {
            self.heed_limit();
        }
        self.clear_prefetches();
        experts.into_iter().for_each(|expert| self.queue_prefetch(layer, expert));
    }

    fn queue_prefetch(&mut self, layer: usize, expert: ExpertId) {
        match self.index.slot_of(layer, expert) {
            Some(slot) => self.is_prefetched[slot.0] = true,
            None => self.prefetches.push_back((layer, expert)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_depth_follows_the_disk_up_and_down_and_never_passes_the_predictions() {
        let mut depth = Depth::new();
        for (room, named, expected) in [(5, 8, 5.0), (0, 8, 1.0), (9, 3, 3.0)] {
            for _ in 0..60 {
                depth.expect(named, 1);
                let mut started = 0;
                while started < named && (!depth.is_reached() || started <= room) {
                    depth.count_start();
                    started += 1;
                }
                depth.adapt(started <= room);
            }
            assert!((depth.experts - expected).abs() < 0.75, "{} for {room}", depth.experts);
        }
    }
}
