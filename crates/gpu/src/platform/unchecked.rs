//! Vulkan pipelines that do not check their addresses.
//!
//! NVIDIA's driver compares every address with its buffer's size, whatever the device's features
//! say, and that takes a sixteenth of a decoded token's time. Only a pipeline can decline, and wgpu has no
//! way to say so. So wgpu gets a table of the device's functions in which one is ours.

use std::ffi::CStr;
use std::sync::{PoisonError, RwLock};

use ash::{ext, vk};
use wgpu::hal::vulkan as hal;

pub const EXTENSION: &CStr = ext::pipeline_robustness::NAME;
const REPLACED: &CStr = c"vkCreateComputePipelines";

/// The loader's own function, which serves every device.
static ORIGINAL: RwLock<Option<vk::PFN_vkCreateComputePipelines>> = RwLock::new(None);

/// # Safety
/// The device must be the instance's, and have been made with [`EXTENSION`] and its feature.
pub unsafe fn functions(instance: &hal::InstanceShared, device: vk::Device) -> ash::Device {
    let raw = instance.raw_instance();
    // SAFETY: the handles are valid, and each function has the type that its name says.
    unsafe {
        let original = instance.entry().get_instance_proc_addr(raw.handle(), REPLACED.as_ptr());
        *ORIGINAL.write().unwrap_or_else(PoisonError::into_inner) = std::mem::transmute::<
            vk::PFN_vkVoidFunction,
            Option<vk::PFN_vkCreateComputePipelines>,
        >(original);
        let find = |name: &CStr| match raw.get_device_proc_addr(device, name.as_ptr()) {
            _ if name == REPLACED => create as vk::PFN_vkCreateComputePipelines as *const _,
            function => function.map_or(std::ptr::null(), |function| function as *const _),
        };
        ash::Device::load_with(find, device)
    }
}

unsafe extern "system" fn create(
    device: vk::Device,
    cache: vk::PipelineCache,
    count: u32,
    infos: *const vk::ComputePipelineCreateInfo<'_>,
    allocator: *const vk::AllocationCallbacks<'_>,
    pipelines: *mut vk::Pipeline,
) -> vk::Result {
    let Some(original) = *ORIGINAL.read().unwrap_or_else(PoisonError::into_inner) else {
        return vk::Result::ERROR_INITIALIZATION_FAILED;
    };
    let mut unchecked = vk::PipelineRobustnessCreateInfoEXT::default()
        .storage_buffers(vk::PipelineRobustnessBufferBehaviorEXT::DISABLED);
    // SAFETY: the arguments are those of a valid call, and the longer chain outlives it.
    unsafe {
        let longer = (count == 1).then(|| (*infos).push_next(&mut unchecked));
        let infos = longer.as_ref().map_or(infos, |info| std::ptr::from_ref(info).cast());
        original(device, cache, count, infos, allocator, pipelines)
    }
}
