//! Metal, through wgpu-hal.

use std::ops::RangeInclusive;
use std::ptr::NonNull;
use std::sync::Arc;

use objc2_metal::{MTLDevice, MTLResourceOptions};
use wgpu::hal::api::Metal;
use wgpu::hal::{DeviceError, DynAdapter, DynOpenDevice, metal};

use crate::driver::{Buffer, Driver};

/// Imported memory starts and ends on multiples of this: a page of Apple Silicon.
pub const IMPORT_ALIGNMENT: usize = 16 << 10;

/// `features` must be among the adapter's.
pub fn open(
    adapter: &wgpu::Adapter,
    features: wgpu::Features,
    hints: &wgpu::MemoryHints,
) -> Result<DynOpenDevice, DeviceError> {
    // SAFETY: the adapter is not destroyed through this handle, and these are its own limits.
    unsafe {
        let raw = adapter.as_hal::<Metal>().ok_or(DeviceError::Unexpected)?;
        DynAdapter::open(&*raw, features, &adapter.limits(), hints)
    }
}

/// wgpu gives the same range for every GPU that a Mac has ever had.
pub fn subgroup_threads(adapter: &wgpu::Adapter) -> RangeInclusive<usize> {
    let info = adapter.get_info();
    if info.name.starts_with("Apple M") || info.name.starts_with("Apple A") {
        return 32..=32;
    }
    info.subgroup_min_size as usize..=info.subgroup_max_size as usize
}

fn device_of(driver: &Driver) -> Option<&metal::Device> {
    (*driver.device).as_any().downcast_ref()
}

/// Apple Silicon reads experts in place.
pub fn copy_queue(_: &Arc<Driver>) -> Option<Box<dyn super::CopyQueue>> {
    None
}

/// Metal has no dot product of bytes.
pub fn has_fast_byte_products(_: &wgpu::Adapter) -> Option<bool> {
    None
}

/// What this process may use of the card's memory.
pub fn card_bytes(driver: &Driver) -> Option<u64> {
    working_set_bytes(driver)
}

/// The most memory that the GPU should have in use. On Apple Silicon it is about two thirds of the
/// machine's, and command buffers fail beyond it.
pub fn working_set_bytes(driver: &Driver) -> Option<u64> {
    Some(device_of(driver)?.raw_device().recommendedMaxWorkingSetSize())
}

/// wgpu's own Metal buffers already have an allocation each.
pub fn allocate(_: &Arc<Driver>, _: usize) -> Option<Result<Buffer, String>> {
    None
}

/// A buffer over host memory.
///
/// # Safety
/// `start` and `bytes` are multiples of [`IMPORT_ALIGNMENT`], and the memory stays mapped until the
/// buffer is destroyed and the device is done with it.
pub unsafe fn import(driver: &Arc<Driver>, start: *mut u8, bytes: usize) -> Option<Buffer> {
    let (start, shared) = (NonNull::new(start.cast())?, MTLResourceOptions::StorageModeShared);
    // SAFETY: the range is whole pages that outlive the buffer, and with no deallocator Metal leaves
    // them to their owner. The buffer is this device's, and Metal buffers allow every usage.
    unsafe {
        let buffer = device_of(driver)?
            .raw_device()
            .newBufferWithBytesNoCopy_length_options_deallocator(start, bytes, shared, None)?;
        Some(Buffer::adopt(driver, Box::new(metal::Device::buffer_from_raw(buffer)), bytes))
    }
}
