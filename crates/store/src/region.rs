//! Reserved address space that costs memory only where it has been written.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Result, platform};

/// Zeroed bytes, aligned to [`Region::GRAIN`]. A region whose first `n` bytes have been used holds
/// at most `n` bytes of memory, rounded up to the grain.
pub struct Region {
    mapping: NonNull<u8>,
    /// From the start of the mapping to the first aligned byte.
    lead: usize,
    ceiling_bytes: usize,
    /// The bytes that may be used.
    bytes: AtomicUsize,
}

// SAFETY: a region owns its mapping as a `Box<[u8]>` owns its allocation.
unsafe impl Send for Region {}
// SAFETY: as above; writing through a shared reference takes `unsafe` of the caller.
unsafe impl Sync for Region {}

impl Region {
    /// A huge page. They make direct reads cheaper to pin, and spare the kernels TLB misses.
    pub const GRAIN: usize = 2 << 20;

    pub fn new(bytes: usize) -> Result<Self> {
        let mut region = Self::reserve(bytes)?;
        region.resize(bytes).map(|()| region)
    }

    /// A region of no bytes, that can be [resized](Self::resize) up to `ceiling_bytes` in place.
    pub fn reserve(ceiling_bytes: usize) -> Result<Self> {
        let mapping = platform::map(mapped_bytes(ceiling_bytes))
            .map_err(|cause| Error::Memory { bytes: ceiling_bytes, cause })?;
        let mapping = NonNull::new(mapping).expect("a mapping is not at null");
        let lead = mapping.align_offset(Self::GRAIN);
        let region = Self { mapping, lead, ceiling_bytes, bytes: AtomicUsize::new(0) };
        let whole_bytes = ceiling_bytes / Self::GRAIN * Self::GRAIN;
        // SAFETY: the range is whole pages of the new mapping.
        unsafe { platform::prefer_huge_pages(region.as_ptr(), whole_bytes) };
        Ok(region)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr().wrapping_add(self.lead)
    }

    /// Shrinking gives the memory back to the system, and its contents are lost. Growing fails only
    /// on Windows, when its memory and its page file are promised to others.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        // SAFETY: `&mut self` rules out any other use of the bytes.
        unsafe { self.resize_unchecked(bytes) }
    }

    /// # Safety
    /// Nothing may be using what comes after `bytes`, or resizing the region.
    pub(crate) unsafe fn resize_unchecked(&self, bytes: usize) -> Result<()> {
        assert!(bytes <= self.ceiling_bytes);
        let [old, new] = [self.len(), bytes].map(|bytes| bytes.next_multiple_of(Self::GRAIN));
        let start = self.as_ptr().wrapping_add(old.min(new));
        if new > old {
            // SAFETY: the range is whole pages of our own mapping.
            unsafe { platform::commit(start, new - old) }
                .map_err(|cause| Error::Memory { bytes: new - old, cause })?;
        }
        self.bytes.store(bytes, Ordering::Relaxed);
        if new < old {
            // SAFETY: the same, and they are unused by the caller's promise.
            let released = unsafe { platform::release(start, old - new) };
            debug_assert!(released.is_ok());
        }
        Ok(())
    }
}

fn mapped_bytes(bytes: usize) -> usize {
    (bytes.div_ceil(Region::GRAIN) + 1).saturating_mul(Region::GRAIN)
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping covers `bytes` initialised bytes from the aligned start.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.bytes.load(Ordering::Relaxed)) }
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the borrow exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), *self.bytes.get_mut()) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `reserve` made, and no borrow of it outlives `self`.
        unsafe { platform::unmap(self.mapping.as_ptr(), mapped_bytes(self.ceiling_bytes)) };
    }
}
