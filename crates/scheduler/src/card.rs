//! A card's slots, and the copies into them.
//!
//! Experts go up in waves. One wave is copied while the one before it runs, so those two must not
//! share a slot, and its copies wait for the work of all earlier ones.
#![allow(unsafe_code)]

use spillway_ops::Result;
use spillway_store::{Index, Lease, SlotId, Store};

use crate::{Caches, ExpertDevice, Fence, Queue};

/// Host memory is pinned as it comes into use, in pieces of about this size.
const PINNING_BYTES: usize = 64 << 20;

pub struct Card {
    pub index: Index,
    caches: Caches,
    /// The number of the present wave, and of the last one that used each slot.
    wave: u64,
    last_waves: Vec<u64>,
    /// After the work of every wave but the last.
    earlier_work: Fence,
    /// For each piece of the host's slots.
    is_pinned: Vec<bool>,
    piece_slots: usize,
    /// The experts that have been copied so far, prefetches included.
    pub copies: u64,
}

impl Card {
    pub fn new(caches: &Caches, host: &Index) -> Self {
        let piece_slots = PINNING_BYTES.div_ceil(host.slots().mean_bytes().max(1));
        Self {
            index: Index::new(caches.layout.clone(), caches.slots.clone()),
            caches: caches.clone(),
            wave: 0,
            last_waves: vec![0; caches.layout.experts()],
            earlier_work: Fence::default(),
            is_pinned: vec![false; host.capacity().div_ceil(piece_slots)],
            piece_slots,
            copies: 0,
        }
    }

    /// Says that all waves so far have ended, and begins one that copies nothing.
    pub fn restart(&mut self) {
        self.wave += 2;
    }

    pub fn begin_wave(&mut self, device: &mut impl ExpertDevice) -> Result<()> {
        self.wave += 1;
        device.hold_copies(self.earlier_work)
    }

    /// Comes between a wave's copies and its work. Gives the place after the copies.
    pub fn end_copies(&mut self, device: &mut impl ExpertDevice) -> Result<Fence> {
        self.earlier_work = device.fence(Queue::Work)?;
        device.fence(Queue::Copies)
    }

    /// Counts a slot among the present wave's.
    pub fn keep(&mut self, slot: SlotId) {
        self.last_waves[slot.0] = self.wave;
    }

    pub fn keep_layer(&mut self, layer: usize) {
        self.index.slots_of(layer).flatten().for_each(|slot| self.last_waves[slot.0] = self.wave);
    }

    /// Pins the piece of the host's memory that a slot lies in, once.
    ///
    /// # Safety
    /// `host` must keep its size, and outlive the device.
    pub unsafe fn pin(&mut self, device: &mut impl ExpertDevice, host: &Store, slot: SlotId) {
        let piece = slot.0 / self.piece_slots;
        if !std::mem::replace(&mut self.is_pinned[piece], true) {
            let (slots, capacity) = (host.index().slots(), host.index().capacity());
            let [start, end] =
                [piece, piece + 1].map(|piece| slots.bytes(capacity.min(piece * self.piece_slots)));
            // SAFETY: these are slots of the host's store, which are whole pages.
            unsafe { device.pin(host.memory().add(start), end - start) };
        }
    }

    /// Queues an expert's copy, unless the present wave and the last have every slot that it fits.
    ///
    /// # Safety
    /// `lease` must be one of `host`'s, and be held until the device has passed the copy, even if
    /// this fails. `host` must keep its size, and outlive the device.
    pub unsafe fn upload(
        &mut self,
        device: &mut impl ExpertDevice,
        host: &Store,
        layer: usize,
        lease: &Lease,
    ) -> Result<Option<SlotId>> {
        let usable = |slot: SlotId| self.last_waves[slot.0] + 2 <= self.wave;
        let Some(slot) = self.index.claim(layer, lease.expert(), usable) else { return Ok(None) };
        self.keep(slot);
        self.copies += 1;

        // SAFETY: the caller promises the same.
        unsafe { self.pin(device, host, lease.slot()) };

        // SAFETY: the bytes are the lease's.
        let mut copy = |(offset, bytes)| unsafe { device.upload(slot, offset, bytes) };
        let offsets = self.caches.offsets(layer, lease.expert());
        // Each copy costs the bus a few microseconds more than its bytes do.
        let queued = if lease.offsets() == offsets {
            copy((0, lease.bytes()))
        } else {
            let mut parts = offsets.into_iter().zip(lease.parts()).filter(|it| !it.1.is_empty());
            parts.try_for_each(copy)
        };
        queued.map(|()| Some(slot)).inspect_err(|_| self.index.clear(slot))
    }
}
