//! One layer's picks, from the request to the last lease.

use super::{Landing, Store};
use crate::layout::Key;
use crate::lease::Place;
use crate::{ExpertId, Lease, Result};

impl Store {
    /// Starts a layer with no picks, abandoning what is left of the last.
    pub fn begin(&mut self, layer: usize) {
        self.heed_limit();
        self.abandon();
        self.first_key = self.layout.key(layer, 0);
        self.wanted.fill(false);
    }

    /// [Begins](Self::begin) a layer and asks for its experts. `picks` holds `per_token` experts for
    /// each token of the pass, in router order.
    pub fn request(&mut self, layer: usize, picks: &[ExpertId], per_token: usize) {
        self.record(layer, picks, per_token);
        for expert in 0..self.wanted.len() {
            if self.wanted[expert] {
                self.demand(self.first_key + expert);
            }
        }
        self.start_reads();
    }

    /// Counts and traces a layer's picks as [`Self::request`] does, but reads nothing. It is for a
    /// tier that is filled from another, through [`Self::claim`].
    pub fn note(&mut self, layer: usize, picks: &[ExpertId], per_token: usize) {
        self.record(layer, picks, per_token);
        for expert in (0..self.wanted.len()).filter(|&expert| self.wanted[expert]) {
            match self.cache.slot_of(self.first_key + expert) {
                Some(_) => self.counters.hits += 1,
                None => self.counters.misses += 1,
            }
        }
    }

    /// Adds experts that nobody picked to the current layer. They are leased like the others, but
    /// not counted or traced.
    pub fn request_also(&mut self, experts: impl IntoIterator<Item = ExpertId>) {
        let counters = self.counters;
        for expert in experts.into_iter().map(usize::from) {
            if !std::mem::replace(&mut self.wanted[expert], true) {
                self.demand(self.first_key + expert);
            }
        }
        self.counters = counters;
        self.start_reads();
    }

    /// Guesses the next layer's experts, likeliest first. They are read once every demanded read
    /// has been started. A guess never changes a result. Staged stores ignore guesses.
    pub fn anticipate(&mut self, layer: usize, experts: impl IntoIterator<Item = ExpertId>) {
        if self.landing != Landing::InSlots {
            return;
        }
        if self.remaining() == 0 {
            self.heed_limit();
        }
        for expert in experts {
            let key = self.layout.key(layer, expert);
            match self.cache.slot_of(key) {
                Some(slot) => self.guessed[slot] = true,
                None => self.guesses.push_back(key),
            }
        }
        self.start_reads();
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
        self.unread.len() + self.ready.len() + self.in_flight(|flight| flight.demanded)
    }

    /// An expert that is ready as of the last [`Self::poll`]: hits first, then misses as they land.
    pub fn take(&mut self) -> Result<Option<Lease>> {
        if let Some(error) = self.error.take() {
            self.abandon();
            // The other reads may have met the same fault, and a retry must not inherit them.
            self.settle();
            return Err(error);
        }
        Ok(self.ready.pop_front().map(|(key, place)| Lease {
            buffers: self.buffers.clone(),
            place,
            expert: (key - self.first_key) as ExpertId,
            offsets: self.layout.placement(key).offsets,
            lengths: self.layout.parts(key).map(|part| part.bytes),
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

    fn record(&mut self, layer: usize, picks: &[ExpertId], per_token: usize) {
        self.begin(layer);
        self.cache.record(self.layout.keys(layer), picks, per_token);
        if let Some(recorder) = &mut self.recorder {
            recorder.record(layer, picks, per_token);
        }
        picks.iter().for_each(|&expert| self.wanted[usize::from(expert)] = true);
    }

    fn demand(&mut self, key: Key) {
        let Some(slot) = self.cache.slot_of(key) else {
            self.counters.misses += 1;
            return self.unread.push_back(key);
        };
        self.counters.hits += 1;
        if let Some(flight) = self.flights.iter_mut().flatten().find(|flight| flight.key == key) {
            flight.demanded = true;
        } else {
            let place = Place { slot, buffer: (self.landing == Landing::InSlots).then_some(slot) };
            self.buffers.pin(place);
            self.ready.push_back((key, place));
        }
    }

    /// Forgets the current layer and the guesses. Reads that have started run on.
    pub(super) fn abandon(&mut self) {
        self.unread.clear();
        self.guesses.clear();
        self.guessed.fill(false);
        self.flights.iter_mut().flatten().for_each(|flight| flight.demanded = false);
        // A staged expert that nobody takes never reaches its slot.
        if self.landing != Landing::InSlots {
            self.settle();
        }
        while let Some((_, place)) = self.ready.pop_front() {
            self.discard(place);
        }
        self.error = None;
    }
}
