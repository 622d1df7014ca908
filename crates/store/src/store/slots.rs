//! How many slots there are, and which experts deserve them.
#![allow(unsafe_code)]

use super::{Landing, Store};
use crate::{ExpertId, SlotId};

impl Store {
    pub fn slots(&self) -> usize {
        self.cache.slots()
    }

    /// The start of the host memory that reads land in, for a device to import. Slot or staging
    /// buffer `n` is at `n * slot_bytes`. It is aligned, and mapped, to a whole
    /// [`crate::Region::GRAIN`].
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
        self.granted_slots = slots;
        self.set_slots(slots);
    }

    /// Has `limit` cut the slots, or give them back, at the start of each layer, so that a long
    /// pass need not end first. The back end must hold no lease then, and no table of the slots.
    pub fn limit_by(&mut self, limit: impl Fn() -> usize + Send + 'static) {
        self.limit = Some(Box::new(limit));
    }

    pub(super) fn heed_limit(&mut self) {
        let allowed = self.limit.as_ref().map(|limit| limit().min(self.granted_slots));
        if let Some(slots) = allowed.filter(|&slots| slots != self.slots()) {
            self.set_slots(slots);
        }
    }

    fn set_slots(&mut self, slots: usize) {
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
}
