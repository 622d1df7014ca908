//! Reserved address space that costs memory only where it has been written.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{Error, Result};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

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
        let refused = |cause: rustix::io::Errno| Error::Memory { bytes, cause: cause.into() };
        // SAFETY: the kernel picks the address, so no existing mapping is touched.
        let mapping = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), mapped_bytes(bytes), READ_WRITE, PRIVATE)
        }
        .map_err(refused)?;
        let mapping = NonNull::new(mapping.cast::<u8>()).expect("mmap does not return null");
        let region = Self { mapping, lead: mapping.align_offset(Self::GRAIN), bytes };
        region.prefer_huge_pages();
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
        let tail = self.as_ptr().wrapping_add(start).cast();
        // SAFETY: the range is whole pages of our own mapping, unused by the caller's promise.
        #[cfg(target_os = "linux")]
        let released = unsafe { mm::madvise(tail, bytes, mm::Advice::LinuxDontNeed) };
        // SAFETY: as above. Elsewhere the advice is only a hint, so fresh pages replace the old.
        #[cfg(not(target_os = "linux"))]
        let released =
            unsafe { mm::mmap_anonymous(tail, bytes, READ_WRITE, PRIVATE | MapFlags::FIXED) };
        debug_assert!(released.is_ok());
    }

    fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        {
            let bytes = self.bytes / Self::GRAIN * Self::GRAIN;
            // SAFETY: this advice changes no contents. A kernel without huge pages refuses it.
            let _ = unsafe { mm::madvise(self.as_ptr().cast(), bytes, mm::Advice::LinuxHugepage) };
        }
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
        let _ = unsafe { mm::munmap(self.mapping.as_ptr().cast(), mapped_bytes(self.bytes)) };
    }
}
