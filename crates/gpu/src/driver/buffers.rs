//! Buffers on the device, and those that the host writes or reads.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use spillway_ops::Result;
use wgpu::BufferUses as Uses;
use wgpu::hal::{self, DynBuffer, DynDevice};

use super::{Driver, Owned};

struct Allocation {
    raw: Owned<dyn DynBuffer>,
    bytes: usize,
    /// How the last command that was submitted uses it.
    last_use: AtomicU16,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.raw.driver.residency.remove(&*self.raw);
    }
}

/// Its memory is freed with the last copy of it.
#[derive(Clone)]
pub struct Buffer(Arc<Allocation>);

impl Buffer {
    /// What can be done with a buffer for kernels.
    const STORAGE: Uses = Uses::STORAGE_READ_ONLY
        .union(Uses::STORAGE_READ_WRITE)
        .union(Uses::COPY_SRC)
        .union(Uses::COPY_DST);

    /// One for kernels, from wgpu's allocator.
    pub fn new(driver: &Arc<Driver>, bytes: usize) -> Result<Self, hal::DeviceError> {
        Self::with_uses(driver, bytes, Self::STORAGE)
    }

    /// # Safety
    /// `raw` must be this device's, have so many bytes, and allow kernels and copies both ways.
    pub unsafe fn adopt(driver: &Arc<Driver>, raw: Box<dyn DynBuffer>, bytes: usize) -> Self {
        // SAFETY: by the promise of the caller.
        unsafe { driver.device.add_raw_buffer(&*raw) };
        Self::own(driver, raw, bytes)
    }

    fn with_uses(
        driver: &Arc<Driver>,
        bytes: usize,
        usage: Uses,
    ) -> Result<Self, hal::DeviceError> {
        let (size, memory_flags) = (bytes as u64, hal::MemoryFlags::PREFER_COHERENT);
        let wanted = hal::BufferDescriptor { label: None, size, usage, memory_flags };
        assert!(bytes > 0);
        // SAFETY: the size is not zero, and one that is too large is refused.
        let (raw, _) = unsafe { driver.device.create_buffer(&wanted) }?;
        Ok(Self::own(driver, raw, bytes))
    }

    fn own(driver: &Arc<Driver>, raw: Box<dyn DynBuffer>, bytes: usize) -> Self {
        driver.residency.add(&*raw);
        let raw = Owned::new(driver, raw, <dyn DynDevice>::destroy_buffer);
        Self(Arc::new(Allocation { raw, bytes, last_use: AtomicU16::new(0) }))
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    pub fn raw(&self) -> &dyn DynBuffer {
        &*self.0.raw
    }

    /// The barrier that its next use needs, if any. One that is `independent` of the last needs
    /// none for the same kind of use.
    pub(super) fn barrier(
        &self,
        to: Uses,
        independent: bool,
    ) -> Option<hal::BufferBarrier<'_, dyn DynBuffer>> {
        let from = Uses::from_bits_retain(self.0.last_use.swap(to.bits(), Relaxed));
        let usage = hal::StateTransition { from, to };
        (from != to || !(independent || Uses::INCLUSIVE.contains(to)))
            .then(|| hal::BufferBarrier { buffer: self.raw(), usage })
    }
}

/// A buffer that stays mapped.
pub struct Mapped {
    pub buffer: Buffer,
    start: NonNull<u8>,
    is_coherent: bool,
}

// SAFETY: the mapping belongs to the buffer, and not to a thread.
unsafe impl Send for Mapped {}

impl Mapped {
    /// One that copies and kernels read.
    pub fn for_writing(driver: &Arc<Driver>, bytes: usize) -> Result<Self> {
        Self::new(driver, bytes, Uses::MAP_WRITE | Uses::COPY_SRC | Uses::STORAGE_READ_ONLY)
    }

    pub fn for_reading(driver: &Arc<Driver>, bytes: usize) -> Result<Self> {
        Self::new(driver, bytes, Uses::MAP_READ | Uses::COPY_DST)
    }

    fn new(driver: &Arc<Driver>, bytes: usize, usage: Uses) -> Result<Self> {
        let buffer = driver.fault.note(Buffer::with_uses(driver, bytes, usage))?;
        // SAFETY: the buffer was made to be mapped, and this is all of it.
        let mapping = unsafe { driver.device.map_buffer(buffer.raw(), 0..bytes as u64) };
        let hal::BufferMapping { ptr: start, is_coherent } = driver.fault.note(mapping)?;
        Ok(Self { buffer, start, is_coherent })
    }

    /// # Safety
    /// No command that uses these bytes may be running.
    pub unsafe fn write(&mut self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.buffer.bytes());
        // SAFETY: the range is mapped, and by the caller's promise nothing else uses it.
        unsafe {
            self.start.add(offset).as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            if !self.is_coherent {
                self.device().flush_mapped_ranges(self.buffer.raw(), &[self.all()]);
            }
        }
    }

    /// # Safety
    /// No command that writes the buffer may run while the bytes are borrowed.
    pub unsafe fn read(&self) -> &[u8] {
        // SAFETY: all of it is mapped, and by the caller's promise nothing changes it.
        unsafe {
            if !self.is_coherent {
                self.device().invalidate_mapped_ranges(self.buffer.raw(), &[self.all()]);
            }
            std::slice::from_raw_parts(self.start.as_ptr(), self.buffer.bytes())
        }
    }

    fn all(&self) -> Range<u64> {
        0..self.buffer.bytes() as u64
    }

    fn device(&self) -> &dyn DynDevice {
        &*self.buffer.0.raw.driver.device
    }
}
