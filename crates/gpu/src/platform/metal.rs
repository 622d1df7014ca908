//! Metal, through wgpu-hal.

use std::ptr::NonNull;

use objc2_metal::{MTLDevice, MTLResourceOptions};
use wgpu::hal::api::Metal;

use super::storage;

/// Imported memory starts and ends on multiples of this: a page of Apple Silicon.
pub const IMPORT_ALIGNMENT: usize = 16 << 10;

/// Metal imports memory on the device that wgpu opens.
pub fn open(_: &wgpu::Adapter, _: &wgpu::DeviceDescriptor) -> Option<(wgpu::Device, wgpu::Queue)> {
    None
}

/// Apple Silicon reads experts in place.
pub fn copy_queue(_: &crate::context::Context) -> Option<Box<dyn super::CopyQueue>> {
    None
}

/// Metal has no dot product of bytes.
pub fn has_fast_byte_products(_: &wgpu::Adapter) -> Option<bool> {
    None
}

/// What this process may use of the card's memory.
pub fn card_bytes(device: &wgpu::Device) -> Option<u64> {
    working_set_bytes(device)
}

/// The most memory that the GPU should have in use. On Apple Silicon it is about two thirds of the
/// machine's, and command buffers fail beyond it.
pub fn working_set_bytes(device: &wgpu::Device) -> Option<u64> {
    // SAFETY: the device is not destroyed through this handle.
    let raw = unsafe { device.as_hal::<Metal>() }?;
    Some(raw.raw_device().recommendedMaxWorkingSetSize())
}

/// wgpu's own Metal buffers already have an allocation each.
pub fn allocate(_: &wgpu::Device, _: usize) -> Option<Result<wgpu::Buffer, String>> {
    None
}

/// A buffer over host memory.
///
/// # Safety
/// `start` and `bytes` are multiples of [`IMPORT_ALIGNMENT`], and the memory stays mapped until the
/// buffer is destroyed and the device is done with it.
pub unsafe fn import(device: &wgpu::Device, start: *mut u8, bytes: usize) -> Option<wgpu::Buffer> {
    let (start, shared) = (NonNull::new(start.cast())?, MTLResourceOptions::StorageModeShared);
    // SAFETY: the range is whole pages that outlive the buffer, and with no deallocator Metal leaves
    // them to their owner. The buffer is this device's, and Metal buffers allow every usage.
    unsafe {
        let buffer = device
            .as_hal::<Metal>()?
            .raw_device()
            .newBufferWithBytesNoCopy_length_options_deallocator(start, bytes, shared, None)?;
        let buffer = wgpu::hal::metal::Device::buffer_from_raw(buffer);
        Some(device.create_buffer_from_hal::<Metal>(buffer, &storage(bytes)))
    }
}
