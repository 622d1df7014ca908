//! Memory on the card, and host memory that it can reach.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use cudarc::driver::sys;
use spillway_ops::Result;

use super::Card;

/// An address as the card sees it.
pub type Address = u64;

/// The unit in which a card's memory is mapped.
pub const PAGE_BYTES: usize = 2 << 20;

/// Addresses on the card, of which a prefix has memory. It grows and shrinks without moving.
/// Its owner waits for the card before it shrinks or goes.
pub struct Span {
    card: Arc<Card>,
    address: Address,
    grain_bytes: usize,
    most_grains: usize,
    grains: usize,
}

impl Span {
    /// Memory is taken and given back `grain_bytes` at a time, a multiple of [`PAGE_BYTES`].
    pub fn new(card: &Arc<Card>, most_bytes: usize, grain_bytes: usize) -> Result<Self> {
        let (mut address, most_grains) = (0, most_bytes.div_ceil(grain_bytes).max(1));
        let bytes = most_grains * grain_bytes;
        // SAFETY: it writes to a local.
        card.call(|| unsafe { sys::cuMemAddressReserve(&mut address, bytes, PAGE_BYTES, 0, 0) })?;
        Ok(Self { card: card.clone(), address, grain_bytes, most_grains, grains: 0 })
    }

    pub fn at(&self, offset: usize) -> Address {
        self.address + offset as u64
    }

    pub fn shrink(&mut self, bytes: usize) -> Result<()> {
        while self.grains > bytes.div_ceil(self.grain_bytes) {
            self.grains -= 1;
            let last = self.at(self.grains * self.grain_bytes);
            // SAFETY: that is one whole mapping of this span.
            self.card.call(|| unsafe { sys::cuMemUnmap(last, self.grain_bytes) })?;
        }
        Ok(())
    }

    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        assert!(bytes <= self.most_grains * self.grain_bytes, "a share exceeds its ceiling");
        let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        let location = sys::CUmemLocation { type_, id: self.card.device };
        // SAFETY: zeros are a valid value of every field.
        let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location;
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let (access, grain) = (sys::CUmemAccessDesc { location, flags }, self.grain_bytes);
        while self.grains * grain < bytes {
            let (card, next, mut memory) = (&self.card, self.at(self.grains * grain), 0);
            // SAFETY: `next` is reserved and unmapped. The mapping keeps the memory once its
            // handle is released.
            unsafe {
                card.call(|| sys::cuMemCreate(&mut memory, grain, &properties, 0))?;
                let mapped = card.call(|| sys::cuMemMap(next, grain, 0, memory, 0));
                sys::cuMemRelease(memory);
                mapped?;
                card.call(|| sys::cuMemSetAccess(next, grain, &access, 1))
                    .inspect_err(|_| _ = sys::cuMemUnmap(next, grain))?;
            }
            self.grains += 1;
        }
        Ok(())
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let bytes = self.most_grains * self.grain_bytes;
        // SAFETY: this is the whole reservation, with nothing mapped.
        let free =
            |span: &Self| span.card.call(|| unsafe { sys::cuMemAddressFree(span.address, bytes) });
        let _ = self.shrink(0).and_then(|()| free(self));
    }
}

/// Words of host memory that kernels read and write. Its owner waits for the card before it goes.
pub struct Pinned {
    card: Arc<Card>,
    host: *mut u32,
    address: Address,
    words: usize,
}

// SAFETY: it owns its memory as a `Box` does.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(card: &Arc<Card>, words: usize) -> Result<Self> {
        let (mut host, flags) = (null_mut(), sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: the results go to locals, and the zeros to the new memory.
        unsafe {
            card.call(|| sys::cuMemHostAlloc(&mut host, 4 * words.max(1), flags))?;
            let mut pinned = Self { card: card.clone(), host: host.cast(), address: 0, words };
            pinned.host.write_bytes(0, words);
            card.call(|| sys::cuMemHostGetDevicePointer_v2(&mut pinned.address, host, 0))?;
            Ok(pinned)
        }
    }

    pub fn at(&self, word: usize) -> Address {
        self.address + 4 * word as u64
    }

    /// For words that a kernel may be using at this moment.
    pub fn shared(&self) -> &[AtomicU32] {
        // SAFETY: the memory is ours, aligned and initialised, and atomics allow other writers.
        unsafe { std::slice::from_raw_parts(self.host.cast(), self.words) }
    }

    /// For memory that no kernel is writing.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the borrow keeps the rest of the host out.
        unsafe { std::slice::from_raw_parts_mut(self.host.cast(), 4 * self.words) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this is the allocation that `new` made.
        let _ = self.card.call(|| unsafe { sys::cuMemFreeHost(self.host.cast()) });
    }
}

/// Keeps somebody else's pages in place, so that the card copies from them by itself.
pub struct Pinning {
    card: Arc<Card>,
    start: usize,
}

impl Pinning {
    /// # Safety
    /// The pages must stay mapped until this is dropped.
    pub unsafe fn new(card: &Arc<Card>, start: *mut u8, bytes: usize) -> Result<Self> {
        // SAFETY: by the promise of the caller.
        card.call(|| unsafe { sys::cuMemHostRegister_v2(start.cast(), bytes, 0) })?;
        Ok(Self { card: card.clone(), start: start as usize })
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` registered.
        let _ = self.card.call(|| unsafe { sys::cuMemHostUnregister(self.start as *mut _) });
    }
}
