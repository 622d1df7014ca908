//! One layer's picks, from the request to the last lease.

use super::Store;
use crate::{ExpertId, Lease, Result};

/// With this many picks for each expert, a pass needs over nine tenths of them on the stand-in.
const PICKS_FOR_ALL: usize = 32;

impl Store {
    /// Starts a layer with no picks, abandoning what is left of the last.
    pub fn begin(&mut self, layer: usize) {
        self.heed_limit();
        self.abandon();
        self.layer = layer;
        self.wanted.fill(false);
    }

    /// [Begins](Self::begin) a layer, [records](crate::Index::record) its picks and asks for them.
    pub fn request(&mut self, layer: usize, picks: &[ExpertId], per_token: usize) {
        self.begin(layer);
        self.index.record(layer, picks, per_token);
        picks.iter().for_each(|&expert| self.wanted[usize::from(expert)] = true);
        // In the order of the file.
        for expert in 0..self.wanted.len() {
            if self.wanted[expert] {
                self.demand(expert as ExpertId);
            }
        }
        self.start_reads();
    }

    /// Adds experts that nobody picked to the current layer. They are leased like the others, but
    /// not recorded.
    pub fn request_also(&mut self, experts: impl IntoIterator<Item = ExpertId>) {
        for expert in experts {
            if !std::mem::replace(&mut self.wanted[usize::from(expert)], true) {
                self.demand(expert);
            }
        }
        self.start_reads();
    }

    /// Names experts that a layer may pick, likeliest first. They are read once every read that was
    /// asked for has started, and until the next layer begins. A prefetch never changes a result.
    pub fn prefetch(&mut self, layer: usize, experts: impl IntoIterator<Item = ExpertId>) {
        if self.remaining() == 0 {
            self.heed_limit();
        }
        for expert in experts {
            match self.index.slot_of(layer, expert) {
                Some(slot) => self.is_prefetched[slot.0] = true,
                None => self.prefetches.push_back((layer, expert)),
            }
        }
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

    /// Prefetches the first of `likely` that the cache lacks. One read is over before a token
    /// mixer is, so the layer's own do not wait for it. Two or more measured slower.
    pub fn prefetch_likeliest(&mut self, layer: usize, likely: &[ExpertId]) {
        let is_absent = |&expert| self.index.slot_of(layer, expert).is_none();
        if let Some(first) = likely.iter().position(is_absent) {
            self.prefetch(layer, likely[..=first].iter().copied());
        }
    }

    /// Notes the reads that have ended and starts more. Call it often while reads are queued.
    pub fn poll(&mut self) {
        if self.is_reading() {
            self.collect(false);
        }
        self.start_reads();
    }

    /// How many of the layer's experts have not been leased yet.
    pub fn remaining(&self) -> usize {
        self.unread.len()
            + self.awaited.len()
            + self.ready.len()
            + usize::from(self.error.is_some())
    }

    /// An expert that is ready as of the last [`Self::poll`]: hits first, then misses as they land.
    pub fn take(&mut self) -> Result<Option<Lease>> {
        if let Some(error) = self.error.take() {
            self.abandon();
            // The other reads may have met the same fault, and a retry must not inherit them.
            self.finish_reads();
            return Err(error);
        }
        let layout = self.index.layout();
        Ok(self.ready.pop_front().map(|(expert, slot)| {
            let key = layout.key(self.layer, expert);
            let (offsets, parts) = (layout.placement(key).offsets, layout.parts(key));
            let lengths = parts.map(|part| part.bytes);
            Lease { memory: self.memory.clone(), slot, expert, offsets, lengths }
        }))
    }

    /// The next expert, waiting for its read. `None` if none remains, or if none can be read until
    /// a lease is dropped; [`Self::remaining`] tells which.
    pub fn wait(&mut self) -> Result<Option<Lease>> {
        loop {
            self.start_reads();
            if let Some(lease) = self.take()? {
                return Ok(Some(lease));
            }
            if self.remaining() == 0 || !self.is_reading() {
                return Ok(None);
            }
            self.collect(true);
        }
    }

    fn demand(&mut self, expert: ExpertId) {
        let key = self.index.layout().key(self.layer, expert);
        match self.index.slot_of(self.layer, expert) {
            None => self.unread.push_back(expert),
            Some(_) if self.reader.in_flight().any(|other| other == key) => self.awaited.push(key),
            Some(slot) => {
                self.memory.hold(slot);
                self.ready.push_back((expert, slot));
            }
        }
    }

    /// Forgets the current layer and the prefetches. Reads that have started run on.
    pub(super) fn abandon(&mut self) {
        self.unread.clear();
        self.awaited.clear();
        self.ready.drain(..).for_each(|(_, slot)| self.memory.release(slot));
        self.prefetches.clear();
        self.is_prefetched.fill(false);
        self.error = None;
    }
}
