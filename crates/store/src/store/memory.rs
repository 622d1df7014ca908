//! How many slots there are.
#![allow(unsafe_code)]

use super::Store;
use crate::{Result, SlotId};

impl Store {
    /// The start of the slots, for a device to import. It is aligned, and mapped, to a whole
    /// [`crate::Region::GRAIN`].
    pub fn memory(&self) -> *mut u8 {
        self.memory.region.as_ptr()
    }

    /// Sets the number of slots. Shrinking forgets the highest ones, which must not be leased, and
    /// returns their memory to the system.
    pub fn resize(&mut self, slots: usize) -> Result<()> {
        assert!(slots <= self.maximum_slots);
        self.granted_slots = slots.min(self.index.layout().experts());
        self.set_slots(self.granted_slots)
    }

    /// Has `limit` cut the slots, or give them back, at the start of each layer, so that a long
    /// pass need not end first. The back end must hold no lease then, and no table of the slots.
    pub fn limit_by(&mut self, limit: Box<dyn Fn() -> usize + Send>) {
        self.limit = Some(limit);
    }

    pub(super) fn heed_limit(&mut self) {
        let allowed = self.limit.as_ref().map(|limit| limit().min(self.granted_slots));
        if let Some(slots) = allowed.filter(|&slots| slots != self.index.capacity()) {
            // Slots that the system refuses are asked for again at the next layer.
            _ = self.set_slots(slots);
        }
    }

    fn set_slots(&mut self, slots: usize) -> Result<()> {
        if slots < self.index.capacity() {
            self.abandon();
            self.finish_reads();
            assert!((slots..self.index.capacity()).all(|slot| self.memory.is_free(SlotId(slot))));
        }
        // SAFETY: no read is in flight to the slots that go, and no lease is on them.
        unsafe { self.memory.region.resize_unchecked(self.index.slots().bytes(slots)) }?;
        self.index.resize(slots);
        self.committed_slots = self.committed_slots.min(slots);
        Ok(())
    }
}
