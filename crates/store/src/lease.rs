//! The right to use one expert's slot.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{ExpertId, PARTS, Region, Result, SlotId, Slots};

/// A store's slots in host memory, and how many hold each. A slot is written only by the read that
/// found it free, and leased only after that read has ended.
pub(crate) struct Memory {
    pub region: Region,
    slots: Slots,
    holders: Box<[AtomicU32]>,
}

impl Memory {
    pub fn new(slots: Slots, count: usize) -> Result<Self> {
        let holders = (0..count).map(|_| AtomicU32::new(0)).collect();
        Ok(Self { region: Region::reserve(slots.bytes(count))?, slots, holders })
    }

    pub fn start(&self, slot: SlotId) -> *mut u8 {
        self.region.as_ptr().wrapping_add(self.slots.range(slot).start)
    }

    pub fn hold(&self, slot: SlotId) {
        self.holders[slot.0].fetch_add(1, Ordering::Relaxed);
    }

    pub fn release(&self, slot: SlotId) {
        self.holders[slot.0].fetch_sub(1, Ordering::Release);
    }

    pub fn is_free(&self, slot: SlotId) -> bool {
        self.holders[slot.0].load(Ordering::Acquire) == 0
    }
}

/// An expert whose whole read succeeded. Its slot cannot be evicted until the lease is dropped.
pub struct Lease {
    pub(crate) memory: Arc<Memory>,
    pub(crate) slot: SlotId,
    pub(crate) expert: ExpertId,
    pub(crate) offsets: [usize; PARTS],
    pub(crate) lengths: [usize; PARTS],
}

impl Lease {
    pub fn expert(&self) -> ExpertId {
        self.expert
    }

    pub fn slot(&self) -> SlotId {
        self.slot
    }

    /// Where each part starts in its slot. A part is aligned as in its file.
    pub fn offsets(&self) -> [usize; PARTS] {
        self.offsets
    }

    pub fn parts(&self) -> [&[u8]; PARTS] {
        let bytes = self.bytes();
        std::array::from_fn(|part| &bytes[self.offsets[part]..][..self.lengths[part]])
    }

    /// The slot, up to the end of the last part.
    pub fn bytes(&self) -> &[u8] {
        let ends = self.offsets.iter().zip(self.lengths).map(|(offset, bytes)| offset + bytes);
        let start = self.memory.start(self.slot);
        // SAFETY: the parts lie inside the slot, which the lease holds: no read writes to a held
        // slot, and the store does not release its memory.
        unsafe { std::slice::from_raw_parts(start, ends.fold(0, usize::max)) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.memory.release(self.slot);
    }
}
