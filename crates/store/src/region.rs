//! Reserved address space that costs memory only where it has been written.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use crate::{Error, Result, platform};

/// Zeroed bytes, aligned to [`Region::GRAIN`]. A region whose first `n` bytes have been used holds
/// at most `n` bytes of memory, rounded up to the grain.
pub struct Region {
    mapping: NonNull<u8>,
    /// From the start of the mapping to the first aligned byte.
    lead: usize,
    bytes: usize,
}

// SAFETY: a region owns its mapping as a `Box<[u8]>` owns its allocation.
unsafe impl Send for Region {}
// SAFETY: as above; writing through a shared reference takes `unsafe` of the caller.
unsafe impl Sync for Region {}

impl Region {
    /// A huge page. They make direct reads cheaper to pin, and spare the kernels TLB misses.
    pub const GRAIN: usize = 2 << 20;

    pub fn new(bytes: usize) -> Result<Self> {
        let mapping =
            platform::map(mapped_bytes(bytes)).map_err(|cause| Error::Memory { bytes, cause })?;
        let mapping = NonNull::new(mapping).expect("a mapping is not at null");
        let region = Self { mapping, lead: mapping.align_offset(Self::GRAIN), bytes };
        // SAFETY: the range is whole pages of the new mapping.
        unsafe { platform::prefer_huge_pages(region.as_ptr(), bytes / Self::GRAIN * Self::GRAIN) };
        Ok(region)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr().wrapping_add(self.lead)
    }

    /// Gives the memory after the first `kept_bytes` back to the system. Its contents are lost.
    pub fn release_after(&mut self, kept_bytes: usize) {
        // SAFETY: `&mut self` rules out any other use of the bytes.
        unsafe { self.release_after_unchecked(kept_bytes) }
    }

    /// # Safety
    /// Nothing may be using the bytes after `kept_bytes`.
    pub(crate) unsafe fn release_after_unchecked(&self, kept_bytes: usize) {
        let start = kept_bytes.next_multiple_of(Self::GRAIN);
        let bytes = self.bytes.next_multiple_of(Self::GRAIN).saturating_sub(start);
        if bytes == 0 {
            return;
        }
        // SAFETY: the range is whole pages of our own mapping, unused by the caller's promise.
        let released = unsafe { platform::release(self.as_ptr().wrapping_add(start), bytes) };
        debug_assert!(released.is_ok());
    }
}

fn mapped_bytes(bytes: usize) -> usize {
    (bytes.div_ceil(Region::GRAIN) + 1).saturating_mul(Region::GRAIN)
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping covers `bytes` initialised bytes from the aligned start.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.bytes) }
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the borrow exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.bytes) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no borrow of it outlives `self`.
        unsafe { platform::unmap(self.mapping.as_ptr(), mapped_bytes(self.bytes)) };
    }
}
