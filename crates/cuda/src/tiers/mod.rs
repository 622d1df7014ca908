//! Where experts are: in the card's slots, in a cache in pinned host memory, or on the disk.
//!
//! Each cache is a store. The host's is asked only for what the card lacks, so an expert that stays
//! on the card ages out of it. Experts go up in waves, on a stream of their own: one wave is copied
//! while the one before it runs, so those two must not share a slot.
#![allow(unsafe_code)]

mod guesses;

use std::sync::Arc;

use spillway_ops::Result;
use spillway_store::{ExpertId, Files, Landing, Lease, PARTS, SlotId, Store};

use self::guesses::Guesses;
use crate::driver::{Address, Card, Event, Pinning, Span, Stream};
use crate::footprint::{Footprint, SLOT_GRAIN_BYTES};

/// Enough for a long chunk's wave to fill a large card, and few enough to start early.
const WAVE_EXPERTS: usize = 16;
/// Host memory is pinned as it comes into use, in pieces of about this size.
const PINNING_BYTES: usize = 64 << 20;

pub struct Tiers {
    // In this order: the copies end, and the pages are unpinned, before any memory goes.
    copies: Stream,
    /// Each piece of the host's slots, once pinning it has been tried.
    pinnings: Vec<Option<Option<Pinning>>>,
    /// Host slots that copies may be reading, and one whose expert has yet to find a slot on the card.
    held: Vec<Lease>,
    waiting: Option<Lease>,
    pub guesses: Guesses,
    pub host: Store,
    pub card: Store,
    slots: Span,
    slot_bytes: usize,
    copied: Event,
    computed: Event,
    /// The number of the present wave, and of the last one that used each slot.
    wave: u64,
    last_waves: Vec<u64>,
    /// The experts that have been copied so far, guesses included.
    pub copied_experts: u64,
}

impl Tiers {
    pub fn new(
        card: &Arc<Card>,
        footprint: &Footprint,
        files: Arc<Files>,
        card_slots: usize,
        host_slots: usize,
    ) -> Result<Self> {
        let (layout, host_slots) = (&footprint.layout, host_slots + footprint.staging_slots);
        let mut host = Store::new(files.clone(), layout.clone(), host_slots, Landing::InSlots)?;
        host.resize(host_slots);
        Ok(Self {
            copies: Stream::new(card)?,
            pinnings: (0..host_slots.div_ceil(pinning_slots(&host))).map(|_| None).collect(),
            held: Vec::with_capacity(layout.layer_experts()),
            waiting: None,
            guesses: Guesses::new(card)?,
            host,
            card: Store::new(files, layout.clone(), card_slots, Landing::Staged { buffers: 0 })?,
            slots: Span::new(card, card_slots * footprint.slot_bytes, SLOT_GRAIN_BYTES)?,
            slot_bytes: footprint.slot_bytes,
            copied: Event::new(card)?,
            computed: Event::new(card)?,
            wave: 0,
            last_waves: vec![0; card_slots],
            copied_experts: 0,
        })
    }

    /// Waits for the copies that no work waits for.
    pub fn settle(&mut self) -> Result<()> {
        self.copies.finish()?;
        self.release_host_slots();
        self.guesses.clear();
        Ok(())
    }

    /// The copies must have ended.
    fn release_host_slots(&mut self) {
        self.held.clear();
        self.guesses.held.clear();
    }

    /// The card must be idle.
    pub fn shrink(&mut self, slots: usize) -> Result<()> {
        self.card.resize(slots.min(self.card.slots()));
        self.slots.shrink(slots * self.slot_bytes)
    }

    pub fn grow(&mut self, slots: usize) -> Result<()> {
        self.slots.grow(slots * self.slot_bytes)?;
        self.card.resize(slots);
        Ok(())
    }

    /// Where an expert is on the card.
    pub fn address(&self, layer: usize, expert: ExpertId) -> Option<Address> {
        self.card.slot_of(layer, expert).map(|slot| self.slots.at(slot.0 * self.slot_bytes))
    }

    /// Starts on a layer's picks. Of the card's work, only that on `hits` may still be running.
    pub fn begin(&mut self, layer: usize, hits: &[ExpertId]) {
        self.held.clear();
        self.wave += 2;
        self.keep(layer, hits.iter().copied());
    }

    /// Counts those of `experts` that have a slot among the present wave's.
    pub fn keep(&mut self, layer: usize, experts: impl Iterator<Item = ExpertId>) {
        for slot in experts.filter_map(|expert| self.card.slot_of(layer, expert)) {
            self.last_waves[slot.0] = self.wave;
        }
    }

    /// Starts to fetch the layer's `missing` experts. `picked` is whether the host's cache should
    /// count this as a use.
    pub fn request(&mut self, layer: usize, missing: &[ExpertId], picked: bool) {
        if picked {
            self.host.request(layer, missing, missing.len());
        } else {
            self.host.begin(layer);
            self.host.request_also(missing.iter().copied());
        }
    }

    /// Adds the rest of a layer of `experts` to a request for so many `missing` ones, if that
    /// is at most a quarter of it and evicts nothing. A whole layer decodes without the host.
    pub fn complete(&mut self, layer: usize, experts: usize, missing: usize) {
        if self.card.slots() < self.card.layout().experts() {
            return;
        }
        let absent =
            (0..experts as ExpertId).filter(|&expert| self.card.slot_of(layer, expert).is_none());
        if 4 * (absent.clone().count() - missing) <= experts {
            self.host.request_also(absent);
        }
    }

    /// Lets a host with room for every expert read the rest of a layer, after those that are missed.
    pub fn complete_host(&mut self, layer: usize, experts: usize) {
        if self.host.slots() >= self.host.layout().experts() {
            self.host.anticipate(layer, 0..experts as ExpertId);
        }
    }

    /// Copies some of the missing experts to the card; false if none was left. The work of the last
    /// wave must have been submitted, and that of this one must follow [`Self::await_wave`].
    pub fn next_wave(
        &mut self,
        compute: &Stream,
        layer: usize,
        offsets: &[usize; PARTS],
        experts: &mut Vec<ExpertId>,
    ) -> Result<bool> {
        experts.clear();
        if self.host.remaining() == 0 && self.waiting.is_none() {
            return Ok(false);
        }
        self.wave += 1;
        self.copies.follow(&self.computed)?;
        let started = self.start_copies(layer, offsets, experts);
        compute.mark(&self.computed)?;
        self.copies.mark(&self.copied)?;
        // Even after a failed read, the slots that were claimed must not be used before they are full.
        started.map(|()| true).or_else(|error| self.await_wave(compute).and(Err(error)))
    }

    /// Holds what `compute` is given next back until every copy up to the last wave's has ended.
    pub fn await_wave(&self, compute: &Stream) -> Result<()> {
        compute.follow(&self.copied)
    }

    fn start_copies(
        &mut self,
        layer: usize,
        offsets: &[usize; PARTS],
        experts: &mut Vec<ExpertId>,
    ) -> Result<()> {
        while experts.len() < WAVE_EXPERTS.min(self.card.slots().div_ceil(2))
            && let Some(lease) = self.next_lease(experts.is_empty())?
        {
            let Some(slot) = self.claim(layer, &lease) else {
                self.waiting = Some(lease);
                break;
            };
            experts.push(lease.expert());
            let started = self.start_copy(&lease, slot, offsets);
            self.held.push(lease);
            started?;
        }
        Ok(())
    }

    /// A slot for the present wave, which neither it nor the last one has used.
    fn claim(&mut self, layer: usize, lease: &Lease) -> Option<SlotId> {
        let usable = |slot: SlotId| self.last_waves[slot.0] + 2 <= self.wave;
        self.card
            .claim(layer, lease.expert(), usable)
            .inspect(|slot| self.last_waves[slot.0] = self.wave)
    }

    /// The caller holds `lease` until the copy is known to have ended.
    fn start_copy(&mut self, lease: &Lease, slot: SlotId, offsets: &[usize; PARTS]) -> Result<()> {
        self.pin(lease.slot());
        self.copied_experts += 1;
        let copy = |offset: usize, bytes: &[u8]| {
            let to = self.slots.at(slot.0 * self.slot_bytes + offset);
            // SAFETY: the bytes are a lease's, which is held until the copies are known to have ended.
            unsafe { self.copies.start_copy(to, bytes) }
        };
        let (buffer, parts) =
            lease.buffer().zip(lease.parts()).expect("the host has its own slots");
        // Each copy costs the bus a few microseconds more than its bytes do.
        if lease.offsets() == *offsets {
            return copy(0, buffer);
        }
        let mut parts = offsets.iter().zip(parts).filter(|part| !part.1.is_empty());
        parts.try_for_each(|(&offset, bytes)| copy(offset, bytes))
    }

    /// An expert that is in the host's memory, or with `wait` the next to arrive there.
    fn next_lease(&mut self, wait: bool) -> Result<Option<Lease>> {
        if let Some(lease) = self.waiting.take() {
            return Ok(Some(lease));
        }
        self.host.poll();
        let ready = self.host.take()?;
        if ready.is_some() || !wait {
            return Ok(ready);
        }
        // The disk is slower than the copies, and its next reads need the room.
        self.copies.finish()?;
        self.release_host_slots();
        Ok(self.host.wait()?)
    }

    /// Where the system refuses to pin memory, copies from it still work, at a lower speed.
    fn pin(&mut self, slot: SlotId) {
        let (piece_slots, slot_bytes) =
            (pinning_slots(&self.host), self.host.layout().slot_bytes());
        let first = slot.0 / piece_slots * piece_slots;
        self.pinnings[slot.0 / piece_slots].get_or_insert_with(|| {
            let bytes = piece_slots.min(self.host.slots() - first) * slot_bytes;
            // SAFETY: these are slots of the host's store, which never shrinks and is dropped later.
            unsafe {
                Pinning::new(&self.copies.card, self.host.memory().add(first * slot_bytes), bytes)
            }
            .ok()
        });
    }
}

fn pinning_slots(host: &Store) -> usize {
    PINNING_BYTES.div_ceil(host.layout().slot_bytes().max(1))
}
