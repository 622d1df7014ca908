//! One layer's picks, from the request to the last lease.

use super::Store;
use crate::{ExpertId, Lease, Result};

impl Store {
    /// Starts a layer with no picks, abandoning what is left of the last.
    pub fn begin(&mut self, layer: usize) {
        self.heed_limit();
        self.abandon();
        self.layer = layer;
        self.wanted.fill(false);
        self.forget_foreseen(layer);
        self.queue_foreseen(layer + 1);
    }

    /// [Begins](Self::begin) a layer, [records](crate::Index::record) its picks and asks for them.
    pub fn request(&mut self, layer: usize, picks: &[ExpertId], per_token: usize) {
        self.queue_request(layer, picks, per_token);
        self.start_reads();
    }

    /// The same, but the reads start at the next [`Self::poll`]. Starting them takes the system tens
    /// of microseconds each, which a caller can spend while its other threads compute.
    pub fn queue_request(&mut self, layer: usize, picks: &[ExpertId], per_token: usize) {
        self.judge_prefetches();
        self.begin(layer);
        self.index.record(layer, picks, per_token);
        picks.iter().for_each(|&expert| self.wanted[usize::from(expert)] = true);
        // In the order of the file.
        for expert in 0..self.wanted.len() {
            if self.wanted[expert] {
                self.demand(expert as ExpertId);
            }
        }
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

    /// Notes the reads that have ended and starts more. Call it often while reads are queued.
    pub fn poll(&mut self) {
        self.collect_landed();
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
    /// a lease is dropped; [`Self::remaining`] tells which. It starts reads only if no expert is ready.
    pub fn wait(&mut self) -> Result<Option<Lease>> {
        self.collect_landed();
        loop {
            if self.ready.is_empty() {
                self.start_reads();
            }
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
        self.clear_prefetches();
        self.is_prefetched.fill(false);
        self.error = None;
    }
}
