//! Vulkan, through wgpu-hal.

use std::ops::RangeInclusive;
use std::sync::Arc;

use ash::{ext, khr, vk};
use wgpu::hal::api::Vulkan;
use wgpu::hal::{DeviceError, DynBuffer, DynOpenDevice, vulkan as hal};

use super::unchecked;
use crate::driver::{Buffer, Driver};

/// Imported memory starts and ends on multiples of this.
pub const IMPORT_ALIGNMENT: usize = 4096;

const HOST_MEMORY: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// Device memory stays where it is without being asked to.
pub struct Residency;

impl Residency {
    pub fn new(_: &DynOpenDevice) -> Self {
        Self
    }

    pub fn add(&self, _: &dyn DynBuffer) {}

    pub fn remove(&self, _: &dyn DynBuffer) {}

    pub fn note_use(&self) {}
}

/// Opens the device with the extension that imports host memory and its queue for transfers, if it
/// has that, and without a check of every address. `features` must be among the adapter's.
pub fn open(
    adapter: &wgpu::Adapter,
    features: wgpu::Features,
    hints: &wgpu::MemoryHints,
) -> Result<DynOpenDevice, DeviceError> {
    let limits = &adapter.limits();
    #[cfg(windows)]
    // SAFETY: the adapter is not destroyed through this handle, and these are its own limits.
    unsafe {
        if let Some(raw) = adapter.as_hal::<wgpu::hal::api::Dx12>() {
            return wgpu::hal::DynAdapter::open(&*raw, features, limits, hints);
        }
    }
    // SAFETY: the adapter is not destroyed through this handle.
    let raw = unsafe { adapter.as_hal::<Vulkan>() }.ok_or(DeviceError::Unexpected)?;
    let (instance, card) = (raw.shared_instance().raw_instance(), raw.raw_physical_device());
    let (mut extensions, mut families) = (raw.required_device_extensions(features), vec![0]);
    extensions.retain(|&extension| extension != ext::robustness2::NAME);
    if raw.physical_device_capabilities().supports_extension(ext::external_memory_host::NAME) {
        extensions.push(ext::external_memory_host::NAME);
        families.extend(transfer_family(instance, card));
    }
    let may_decline = raw.physical_device_capabilities().supports_extension(unchecked::EXTENSION);
    extensions.extend(may_decline.then_some(unchecked::EXTENSION));
    let queue = vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0]);
    let queues = Vec::from_iter(families.iter().map(|&family| queue.queue_family_index(family)));
    let names = Vec::from_iter(extensions.iter().map(|name| name.as_ptr()));
    let mut enabled = raw.physical_device_features(&extensions, features);
    let core = enabled.get_core().robust_buffer_access(false);
    let info =
        vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&names);
    let info = enabled.add_to_device_create(info).enabled_features(&core);
    let mut declines =
        vk::PhysicalDevicePipelineRobustnessFeaturesEXT::default().pipeline_robustness(true);
    let info = if may_decline { info.push_next(&mut declines) } else { info };
    // SAFETY: the extensions, features and queues are supported. wgpu is told the same, and owns the
    // device from here on. Its own shaders, which may rely on checked addresses, are never run.
    unsafe {
        let device = instance.create_device(card, &info, None).map_err(|cause| match cause {
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => DeviceError::OutOfMemory,
            _ => DeviceError::Unexpected,
        })?;
        let device = match may_decline {
            true => unchecked::functions(raw.shared_instance(), device.handle()),
            false => device,
        };
        Ok(raw.device_from_raw(device, None, &extensions, features, limits, hints, 0, 0)?.into())
    }
}

/// `None` for DirectX.
pub(super) fn device_of(driver: &Driver) -> Option<&hal::Device> {
    (*driver.device).as_any().downcast_ref()
}

/// DirectX's older compiler has no subgroups, and then wgpu does not offer them.
pub fn subgroup_threads(adapter: &wgpu::Adapter) -> RangeInclusive<usize> {
    let info = adapter.get_info();
    info.subgroup_min_size as usize..=info.subgroup_max_size as usize
}

/// A family of queues that do nothing but transfers. wgpu's is the first, which does everything.
pub(super) fn transfer_family(instance: &ash::Instance, device: vk::PhysicalDevice) -> Option<u32> {
    use vk::QueueFlags as Can;
    // SAFETY: the physical device is this instance's.
    let families = unsafe { instance.get_physical_device_queue_family_properties(device) };
    let only_copies = |can| can & !(Can::SPARSE_BINDING | Can::PROTECTED) == Can::TRANSFER;
    families.iter().position(|family| only_copies(family.queue_flags)).map(|family| family as u32)
}

/// Whether the hardware has an instruction for the dot product of four signed bytes.
pub fn has_fast_byte_products(adapter: &wgpu::Adapter) -> Option<bool> {
    // SAFETY: the adapter is not destroyed through this handle.
    let raw = unsafe { adapter.as_hal::<Vulkan>() }?;
    let capabilities = raw.physical_device_capabilities();
    if !capabilities.supports_extension(khr::shader_integer_dot_product::NAME) {
        return None;
    }
    let mut products = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut products);
    let instance = raw.shared_instance().raw_instance();
    // SAFETY: the extension is supported, and it requires this query.
    unsafe { instance.get_physical_device_properties2(raw.raw_physical_device(), &mut properties) };
    Some(products.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE)
}

/// What this process may use of the card's memory, counting what it uses already.
pub fn card_bytes(driver: &Driver) -> Option<u64> {
    let device = device_of(driver)?;
    let memory = memory_properties(device);
    let heap = memory.memory_types[local_type(&memory, u32::MAX)? as usize].heap_index as usize;
    if !device.enabled_device_extensions().contains(&ext::memory_budget::NAME) {
        return Some(memory.memory_heaps[heap].size);
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    let instance = device.shared_instance().raw_instance();
    // SAFETY: the extension is enabled, and it requires this query.
    unsafe {
        instance
            .get_physical_device_memory_properties2(device.raw_physical_device(), &mut properties)
    };
    Some(budget.heap_budget[heap])
}

/// Vulkan has a budget for each heap, and none for all that an integrated GPU may use.
pub fn working_set_bytes(_: &Driver) -> Option<u64> {
    None
}

/// A buffer with device memory of its own, which goes back to the driver with the buffer. wgpu
/// would place a small one in a larger block that outlives it.
pub fn allocate(driver: &Arc<Driver>, bytes: usize) -> Option<Result<Buffer, String>> {
    let raw = device_of(driver)?;
    let instance = raw.shared_instance().raw_instance();
    let families = transfer_family(instance, raw.raw_physical_device())
        .filter(|_| raw.enabled_device_extensions().contains(&ext::external_memory_host::NAME))
        .map(|transfers| [raw.queue_family_index(), transfers]);
    let info = families.as_ref().map_or(buffer_info(bytes), |both| {
        buffer_info(bytes).sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(both)
    });
    let buffer = create(driver, raw, info, |needs| {
        let kind = local_type(&memory_properties(raw), needs.memory_type_bits)
            .ok_or(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)?;
        let info =
            vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(kind);
        // SAFETY: the size and the type are ones that the device asked for.
        unsafe { raw.raw_device().allocate_memory(&info, None) }
    });
    Some(buffer.map_err(|cause| cause.to_string()))
}

/// A buffer over host memory.
///
/// # Safety
/// `start` and `bytes` are multiples of [`IMPORT_ALIGNMENT`], and the memory stays mapped until the
/// buffer is destroyed and the device is done with it.
pub unsafe fn import(driver: &Arc<Driver>, start: *mut u8, bytes: usize) -> Option<Buffer> {
    let raw = device_of(driver)?;
    if !raw.enabled_device_extensions().contains(&ext::external_memory_host::NAME) {
        return None;
    }
    let instance = raw.shared_instance().raw_instance();
    let mut limits = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut limits);
    // SAFETY: the extension is enabled, and it requires this query.
    unsafe { instance.get_physical_device_properties2(raw.raw_physical_device(), &mut properties) };
    if limits.min_imported_host_pointer_alignment > IMPORT_ALIGNMENT as u64 {
        return None;
    }

    let extension = ext::external_memory_host::Device::new(instance, raw.raw_device());
    let query = extension.fp().get_memory_host_pointer_properties_ext;
    let mut accepted = vk::MemoryHostPointerPropertiesEXT::default();
    // SAFETY: `start` is aligned and mapped.
    unsafe { query(extension.device(), HOST_MEMORY, start.cast(), &mut accepted) }.result().ok()?;

    let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_MEMORY);
    let buffer = create(driver, raw, buffer_info(bytes).push_next(&mut external), |needs| {
        // Coherent, so that a submission sees what the disk wrote before it.
        let types = needs.memory_type_bits & accepted.memory_type_bits;
        let coherent = vk::MemoryPropertyFlags::HOST_COHERENT;
        let kind = find_type(&memory_properties(raw), types, coherent)
            .filter(|_| needs.size <= bytes as u64)
            .ok_or(vk::Result::ERROR_INVALID_EXTERNAL_HANDLE)?;
        let mut pointer = vk::ImportMemoryHostPointerInfoEXT::default()
            .handle_type(HOST_MEMORY)
            .host_pointer(start.cast());
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(bytes as u64)
            .memory_type_index(kind)
            .push_next(&mut pointer);
        // SAFETY: the range is aligned, and outlives the allocation by the caller's promise.
        unsafe { raw.raw_device().allocate_memory(&info, None) }
    });
    buffer.ok()
}

/// Makes a buffer over the memory that `allocate` gives, and hands both to wgpu.
fn create(
    driver: &Arc<Driver>,
    raw: &hal::Device,
    info: vk::BufferCreateInfo,
    allocate: impl FnOnce(vk::MemoryRequirements) -> Result<vk::DeviceMemory, vk::Result>,
) -> Result<Buffer, vk::Result> {
    let raw = raw.raw_device();
    // SAFETY: every handle is made here from this device, and is either destroyed here or owned by
    // wgpu from then on. The usages are those of a buffer for kernels. The contents are unspecified bits, which
    // kernels may read but which never become an address.
    unsafe {
        let buffer = raw.create_buffer(&info, None)?;
        let memory = allocate(raw.get_buffer_memory_requirements(buffer))
            .and_then(|memory| {
                let bound = raw.bind_buffer_memory(buffer, memory, 0);
                bound.map(|()| memory).inspect_err(|_| raw.free_memory(memory, None))
            })
            .inspect_err(|_| raw.destroy_buffer(buffer, None))?;
        let buffer = hal::Buffer::from_raw_managed(buffer, memory, 0, info.size);
        Ok(Buffer::adopt(driver, Box::new(buffer), info.size as usize))
    }
}

fn buffer_info<'a>(bytes: usize) -> vk::BufferCreateInfo<'a> {
    use vk::BufferUsageFlags as Usage;
    let usage = Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
    vk::BufferCreateInfo::default().size(bytes as u64).usage(usage)
}

fn memory_properties(device: &hal::Device) -> vk::PhysicalDeviceMemoryProperties {
    let instance = device.shared_instance().raw_instance();
    // SAFETY: the physical device is this instance's.
    unsafe { instance.get_physical_device_memory_properties(device.raw_physical_device()) }
}

fn local_type(memory: &vk::PhysicalDeviceMemoryProperties, allowed: u32) -> Option<u32> {
    find_type(memory, allowed, vk::MemoryPropertyFlags::DEVICE_LOCAL)
}

/// Drivers list the types best first.
fn find_type(
    memory: &vk::PhysicalDeviceMemoryProperties,
    allowed: u32,
    flags: vk::MemoryPropertyFlags,
) -> Option<u32> {
    (0..memory.memory_type_count).find(|&kind| {
        allowed >> kind & 1 == 1
            && memory.memory_types[kind as usize].property_flags.contains(flags)
    })
}
