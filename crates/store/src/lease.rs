//! The right to use one expert's slot.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{ExpertId, PARTS, Region};

/// A slot of the expert cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotId(pub usize);

/// How many holders each of some resources has.
pub(crate) struct Pins(Box<[AtomicU32]>);

impl Pins {
    pub fn new(count: usize) -> Self {
        Self((0..count).map(|_| AtomicU32::new(0)).collect())
    }

    pub fn pin(&self, index: usize) {
        self.0[index].fetch_add(1, Ordering::Relaxed);
    }

    pub fn unpin(&self, index: usize) {
        self.0[index].fetch_sub(1, Ordering::Release);
    }

    pub fn is_free(&self, index: usize) -> bool {
        self.0[index].load(Ordering::Acquire) == 0
    }
}

/// The host memory that reads land in, and who is using it. A buffer is written only by the read
/// that found it free, and leased only after that read has ended.
pub(crate) struct Buffers {
    pub region: Region,
    pub buffer_bytes: usize,
    pub buffer_pins: Pins,
    pub slot_pins: Pins,
}

impl Buffers {
    pub fn start(&self, buffer: usize) -> *mut u8 {
        self.region.as_ptr().wrapping_add(buffer * self.buffer_bytes)
    }

    pub fn pin(&self, place: Place) {
        self.slot_pins.pin(place.slot);
        place.buffer.inspect(|&buffer| self.buffer_pins.pin(buffer));
    }

    pub fn unpin(&self, place: Place) {
        self.slot_pins.unpin(place.slot);
        place.buffer.inspect(|&buffer| self.buffer_pins.unpin(buffer));
    }
}

/// An expert's slot, and the host buffer that holds its bytes, if one does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub slot: usize,
    pub buffer: Option<usize>,
}

/// An expert whose whole read succeeded. Its slot cannot be evicted until the lease is dropped.
pub struct Lease {
    pub(crate) buffers: Arc<Buffers>,
    pub(crate) place: Place,
    pub(crate) expert: ExpertId,
    pub(crate) offsets: [usize; PARTS],
    pub(crate) lengths: [usize; PARTS],
}

impl Lease {
    pub fn expert(&self) -> ExpertId {
        self.expert
    }

    pub fn slot(&self) -> SlotId {
        SlotId(self.place.slot)
    }

    /// Where each part starts in its slot or staging buffer. A part is aligned as in its file.
    pub fn offsets(&self) -> [usize; PARTS] {
        self.offsets
    }

    /// The expert's parts in host memory. With [`crate::Landing::Staged`] only a miss has them,
    /// and the holder must copy them to the slot; otherwise every lease has them.
    pub fn parts(&self) -> Option<[&[u8]; PARTS]> {
        let start = self.buffers.start(self.place.buffer?);
        // SAFETY: the parts lie inside the buffer, which the lease pins: no read writes to a
        // pinned buffer, and the store does not release its memory.
        Some(std::array::from_fn(|part| unsafe {
            std::slice::from_raw_parts(start.add(self.offsets[part]), self.lengths[part])
        }))
    }

    /// The buffer that [`Self::parts`] lie in, up to the end of the last.
    pub fn buffer(&self) -> Option<&[u8]> {
        let ends = self.offsets.iter().zip(self.lengths).map(|(offset, bytes)| offset + bytes);
        let start = self.buffers.start(self.place.buffer?);
        // SAFETY: as for the parts; the bytes between them are in the same initialised buffer.
        Some(unsafe { std::slice::from_raw_parts(start, ends.fold(0, usize::max)) })
    }

    /// Frees the staging buffer for the next read, and keeps the slot.
    pub fn release_parts(&mut self) {
        self.place.buffer.take().inspect(|&buffer| self.buffers.buffer_pins.unpin(buffer));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.buffers.unpin(self.place);
    }
}
