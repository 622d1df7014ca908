//! Turns a layer's picks into leases, reading what the cache lacks.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cache::Cache;
use crate::lanes::LANES;
use crate::layout::Key;
use crate::lease::{Buffers, Pins, Place};
use crate::reader::{Completion, Reader, Request, reader};
use crate::trace::Recorder;
use crate::{Error, ExpertId, Files, Layout, Lease, PARTS, Region, Result, SlotId};

/// Experts being read at once: a decoded token's whole layer, and enough to keep a disk busy
/// between two polls in prefill.
const FLIGHTS: usize = 32;

/// Where reads land.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// The slots are the store's own host memory.
    InSlots,
    /// The slots are on a device. Reads land in this many host buffers, to be copied from there.
    Staged { buffers: usize },
}

/// Experts asked for so far. One that several tokens of a pass picked counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub hits: u64,
    pub misses: u64,
}

/// An expert on its way in.
struct Flight {
    key: Key,
    place: Place,
    open_reads: usize,
    error: Option<Error>,
    /// Whether the current layer waits for it, as opposed to a guess.
    demanded: bool,
}

/// The expert cache and its reads. One thread drives it: [`Store::request`] a layer's experts,
/// then [`Store::take`] or [`Store::wait`] for each.
pub struct Store {
    // Before `buffers`, so that reads in flight end before their memory goes.
    reader: Box<dyn Reader>,
    buffers: Arc<Buffers>,
    layout: Layout,
    landing: Landing,
    maximum_slots: usize,
    /// No read has gone to a slot from the first number on, and no write from the second.
    used_slots: usize,
    committed_slots: usize,
    cache: Cache,
    /// The key of the current layer's first expert.
    first_key: Key,
    wanted: Vec<bool>,
    /// The current layer's experts that have no slot yet, and those that can be leased.
    unread: VecDeque<Key>,
    ready: VecDeque<(Key, Place)>,
    flights: [Option<Flight>; FLIGHTS],
    /// Guesses that have not been started, and the slots that hold or await guesses.
    guesses: VecDeque<Key>,
    guessed: Vec<bool>,
    error: Option<Error>,
    requests: Vec<Request>,
    completions: Vec<Completion>,
    counters: Counters,
    reads: u64,
    waited: Duration,
    recorder: Option<Recorder>,
}

impl Store {
    /// An upper bound on the host memory of a store and its files, besides slots and staging.
    pub fn overhead_bytes(layout: &Layout) -> u64 {
        const TABLE_BYTES_PER_EXPERT: usize = 320;
        let tables = layout.experts() * TABLE_BYTES_PER_EXPERT;
        (tables + Files::overhead_bytes(LANES) + Region::GRAIN) as u64
    }

    /// A store with no slots yet, that can be [resized](Self::resize) up to `maximum_slots`.
    pub fn new(
        files: Arc<Files>,
        layout: Layout,
        maximum_slots: usize,
        landing: Landing,
    ) -> Result<Self> {
        let buffer_count = match landing {
            Landing::InSlots => maximum_slots,
            Landing::Staged { buffers } => buffers,
        };
        let buffers = Buffers {
            region: Region::new(buffer_count * layout.slot_bytes())?,
            buffer_bytes: layout.slot_bytes(),
            buffer_pins: Pins::new(buffer_count),
            slot_pins: Pins::new(maximum_slots),
        };
        let layer_experts = layout.layer_experts();
        Ok(Self {
            reader: reader(&files, FLIGHTS * PARTS)?,
            buffers: Arc::new(buffers),
            landing,
            maximum_slots,
            used_slots: 0,
            committed_slots: 0,
            cache: Cache::new(layout.experts(), 0),
            first_key: 0,
            wanted: vec![false; layer_experts],
            unread: VecDeque::with_capacity(layer_experts),
            ready: VecDeque::with_capacity(layer_experts),
            flights: [const { None }; FLIGHTS],
            guesses: VecDeque::with_capacity(layer_experts),
            guessed: vec![false; maximum_slots],
            error: None,
            requests: Vec::with_capacity(FLIGHTS * PARTS),
            completions: Vec::with_capacity(FLIGHTS * PARTS),
            counters: Counters::default(),
            reads: 0,
            waited: Duration::ZERO,
            recorder: None,
            layout,
        })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// The experts whose reads have started so far, guesses included.
    pub fn reads(&self) -> u64 {
        self.reads
    }

    /// The time spent waiting for reads so far.
    pub fn waited(&self) -> Duration {
        self.waited
    }

    pub fn slots(&self) -> usize {
        self.cache.slots()
    }

    /// The start of the host memory that reads land in, for a device to import. Slot or staging
    /// buffer `n` is at `n * slot_bytes`. It is aligned, and mapped, to a whole [`Region::GRAIN`].
    pub fn memory(&self) -> *mut u8 {
        self.buffers.region.as_ptr()
    }

    /// The slot that holds an expert, or that it is being read into.
    pub fn slot_of(&self, layer: usize, expert: ExpertId) -> Option<SlotId> {
        self.cache.slot_of(self.layout.key(layer, expert)).map(SlotId)
    }

    /// Sets the number of slots. Shrinking forgets the highest ones, which must not be leased, and
    /// returns their memory to the system.
    pub fn resize(&mut self, slots: usize) {
        assert!(slots <= self.maximum_slots);
        if slots < self.slots() {
            self.abandon();
            self.settle();
            assert!((slots..self.slots()).all(|slot| self.buffers.slot_pins.is_free(slot)));
            if self.landing == Landing::InSlots {
                let kept_bytes = slots * self.layout.slot_bytes();
                // SAFETY: no read is in flight, and no lease is on the slots that go.
                unsafe { self.buffers.region.release_after_unchecked(kept_bytes) };
            }
        }
        self.cache.resize(slots);
        self.used_slots = self.used_slots.min(slots);
        self.committed_slots = self.committed_slots.min(slots);
    }

    /// The untouched memory of the next `slots` slots that will be filled. A read into it would
    /// first wait while the system clears its pages; a caller with several threads can write to
    /// each page sooner.
    pub fn fresh_memory(&mut self, slots: usize) -> &mut [u8] {
        let start = self.committed_slots.max(self.used_slots);
        let end = (self.used_slots + slots).min(self.slots());
        if self.landing != Landing::InSlots || end <= start {
            return &mut [];
        }
        self.committed_slots = end;
        let bytes = (end - start) * self.layout.slot_bytes();
        // SAFETY: the slots are in the region, no read or lease has had them since they were last
        // released, and the borrow of `self` keeps it so.
        unsafe { std::slice::from_raw_parts_mut(self.buffers.start(start), bytes) }
    }

    /// How much each expert has been used of late, layer after layer, and whether it has a slot.
    pub fn heat(&self) -> impl Iterator<Item = (u16, bool)> {
        self.cache.heat().enumerate().map(|(key, heat)| (heat, self.cache.slot_of(key).is_some()))
    }

    /// Favours the experts that were hot in an earlier [`Self::heat`].
    pub fn recall(&mut self, heat: impl Iterator<Item = u16>) {
        self.cache.recall(heat);
    }

    /// The layer and number of each expert that is hot enough for a slot and has none, hottest first.
    pub fn missing_favourites(&self) -> Vec<(usize, ExpertId)> {
        self.cache.missing_favourites().into_iter().map(|key| self.layout.expert(key)).collect()
    }

    /// Starts a layer with no picks, abandoning what is left of the last.
    pub fn begin(&mut self, layer: usize) {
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

    /// Gives an expert that has no slot the coldest `usable` one, which the caller must fill.
    pub fn claim(
        &mut self,
        layer: usize,
        expert: ExpertId,
        usable: impl Fn(SlotId) -> bool,
    ) -> Option<SlotId> {
        let slot = self.cache.victim(|slot| usable(SlotId(slot)))?;
        self.cache.assign(slot, self.layout.key(layer, expert));
        Some(SlotId(slot))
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

    /// Writes the picks from now on to a new file.
    pub fn start_trace(&mut self, path: &Path) -> Result<()> {
        self.recorder = Some(Recorder::create(path, &self.layout)?);
        Ok(())
    }

    /// Closes the trace, and reports any write that failed.
    pub fn finish_trace(&mut self) -> Result<()> {
        self.recorder.take().map_or(Ok(()), Recorder::finish)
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
    fn abandon(&mut self) {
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

    /// Waits for every read in flight.
    fn settle(&mut self) {
        while self.is_reading() {
            self.collect(true);
        }
    }

    fn discard(&mut self, place: Place) {
        if self.landing != Landing::InSlots && place.buffer.is_some() {
            self.cache.clear(place.slot);
        }
        self.buffers.unpin(place);
    }

    fn is_reading(&self) -> bool {
        self.in_flight(|_| true) > 0
    }

    fn in_flight(&self, counts: impl Fn(&Flight) -> bool) -> usize {
        self.flights.iter().flatten().filter(|flight| counts(flight)).count()
    }

    fn start_reads(&mut self) {
        while let Some(&key) = self.unread.front()
            && self.start(key, true)
        {
            self.unread.pop_front();
        }
        while let Some(&key) = self.guesses.front()
            && self.unread.is_empty()
            && (self.cache.slot_of(key).is_some() || self.start(key, false))
        {
            self.guesses.pop_front();
        }
        if !self.requests.is_empty() {
            // SAFETY: each destination lies in a buffer that was free and that its flight now
            // pins, at an aligned offset; the flight ends only when its reads have completed.
            unsafe { self.reader.submit(&self.requests) };
            self.requests.clear();
        }
    }

    /// Queues an expert's reads, unless it has to wait for a slot, a buffer or a flight.
    fn start(&mut self, key: Key, demanded: bool) -> bool {
        let Some(ticket) = self.flights.iter().position(Option::is_none) else { return false };
        let Some((slot, buffer)) = self.vacancy(demanded) else { return false };
        let place = Place { slot, buffer: Some(buffer) };
        self.buffers.pin(place);
        self.cache.assign(slot, key);
        self.used_slots = self.used_slots.max(slot + 1);
        self.guessed[slot] = !demanded;
        self.reads += 1;
        let placement = self.layout.placement(key);
        let start = self.buffers.start(buffer);
        self.requests.extend(placement.reads().iter().map(|&read| Request {
            read,
            destination: start.wrapping_add(read.at),
            ticket,
        }));
        let open_reads = placement.reads().len();
        self.flights[ticket] = Some(Flight { key, place, open_reads, error: None, demanded });
        true
    }

    /// A slot to evict, and a buffer to read into. Only a demand may displace a guess.
    fn vacancy(&self, demanded: bool) -> Option<(usize, usize)> {
        let free = |slot| self.buffers.slot_pins.is_free(slot);
        let spare = self.cache.victim(|slot| !self.guessed[slot] && free(slot));
        let slot = spare.or_else(|| demanded.then(|| self.cache.victim(free))?)?;
        let buffer = match self.landing {
            Landing::InSlots => slot,
            Landing::Staged { buffers } => {
                (0..buffers).find(|&buffer| self.buffers.buffer_pins.is_free(buffer))?
            }
        };
        Some((slot, buffer))
    }

    fn collect(&mut self, wait: bool) {
        let start = wait.then(Instant::now);
        self.reader.collect(wait, &mut self.completions);
        self.waited += start.map_or(Duration::ZERO, |start| start.elapsed());
        let mut completions = std::mem::take(&mut self.completions);
        for (ticket, result) in completions.drain(..) {
            let flight = self.flights[ticket].as_mut().expect("a read belongs to a flight");
            flight.open_reads -= 1;
            flight.error = flight.error.take().or(result.err());
            if let Some(flight) = self.flights[ticket].take_if(|flight| flight.open_reads == 0) {
                self.land(flight);
            }
        }
        self.completions = completions;
    }

    fn land(&mut self, flight: Flight) {
        match flight.error {
            None if flight.demanded => self.ready.push_back((flight.key, flight.place)),
            None => self.discard(flight.place),
            Some(error) => {
                self.cache.clear(flight.place.slot);
                self.buffers.unpin(flight.place);
                if flight.demanded {
                    self.error = Some(error);
                }
            }
        }
    }
}
