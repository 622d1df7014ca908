//! Finding slots for reads, and landing them.
#![allow(unsafe_code)]

use super::Store;
use crate::{ExpertId, SlotId};

impl Store {
    /// Whether any slot is still being filled.
    pub fn is_reading(&self) -> bool {
        self.reader.in_flight().next().is_some()
    }

    pub(super) fn start_reads(&mut self) {
        while let Some(&expert) = self.unread.front()
            && self.start(self.layer, expert, false)
        {
            self.unread.pop_front();
            self.awaited.push(self.index.layout().key(self.layer, expert));
        }
        // Reads share a disk's speed, and some disks report them only in batches.
        while let Some(&(layer, expert)) = self.prefetches.front()
            && self.unread.is_empty()
            && self.awaited.is_empty()
            && !(self.depth.is_reached() && self.is_reading())
            && (self.index.slot_of(layer, expert).is_some() || self.start(layer, expert, true))
        {
            self.prefetches.pop_front();
            self.depth.count_start();
        }
        self.reader.submit();
    }

    /// Queues an expert's reads, unless it has to wait for a slot or for the reader. A prefetch
    /// never displaces another.
    fn start(&mut self, layer: usize, expert: ExpertId, is_prefetch: bool) -> bool {
        if !self.reader.has_room() {
            return false;
        }
        let open_slots = self.open_slots();
        let is_free = |slot: SlotId| slot.0 < open_slots && self.memory.is_free(slot);
        let is_spare = |slot: SlotId| !self.is_prefetched[slot.0] && is_free(slot);
        let slot = match self.index.claim(layer, expert, is_spare) {
            None if !is_prefetch => self.index.claim(layer, expert, is_free),
            spare => spare,
        };
        let Some(slot) = slot else { return false };
        self.memory.hold(slot);
        self.committed_slots = self.committed_slots.max(slot.0 + 1);
        self.is_prefetched[slot.0] = is_prefetch;
        let key = self.index.layout().key(layer, expert);
        // SAFETY: the slot is aligned, and of the expert's class or a larger one. It was free, and
        // is now held until the reader reports the expert.
        unsafe { self.reader.start(key, self.memory.start(slot)) };
        true
    }

    pub(super) fn finish_reads(&mut self) {
        while self.is_reading() {
            self.collect(true);
        }
    }

    pub(super) fn collect_landed(&mut self) {
        if self.is_reading() {
            self.collect(false);
        }
    }

    pub(super) fn collect(&mut self, wait: bool) {
        self.reader.collect(wait, |key, outcome| {
            let (layer, expert) = self.index.layout().expert(key);
            let slot = self.index.slot_of(layer, expert).expect("its read holds the slot");
            let place = self.awaited.iter().position(|&other| other == key);
            let is_awaited = place.map(|place| self.awaited.swap_remove(place)).is_some();
            match outcome {
                Ok(()) if is_awaited => return self.ready.push_back((expert, slot)),
                Ok(()) => {}
                Err(error) => {
                    self.index.clear(slot);
                    if is_awaited {
                        self.error = Some(error);
                    }
                }
            }
            self.memory.release(slot);
        });
    }
}
