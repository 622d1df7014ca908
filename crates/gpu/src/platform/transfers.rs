//! Vulkan's queue for transfers, which wgpu does not use. A card has an engine of its own for it,
//! so experts cross the bus while kernels run.

use std::sync::Arc;

use ash::prelude::VkResult;
use ash::{ext, vk};
use wgpu::hal::vulkan as hal;

use super::CopyQueue;
use super::vulkan::{device_of, transfer_family};
use crate::driver::{Buffer, Driver};

/// A wave, the one before it, and two batches of prefetches.
const BATCHES: u64 = 4;

struct Transfers {
    driver: Arc<Driver>,
    device: ash::Device,
    queue: vk::Queue,
    pool: vk::CommandPool,
    batches: Vec<vk::CommandBuffer>,
    /// Counts the batches that have ended.
    ended: vk::Semaphore,
    submitted: u64,
    is_recording: bool,
}

/// Where the device has no queue to spare, the copies take turns with the work in wgpu's.
pub fn copy_queue(driver: &Arc<Driver>) -> Option<Box<dyn CopyQueue>> {
    let raw = device_of(driver)?;
    let (instance, card) = (raw.shared_instance().raw_instance(), raw.raw_physical_device());
    // SAFETY: the physical device is this instance's.
    let version = unsafe { instance.get_physical_device_properties(card) }.api_version;
    let imports = raw.enabled_device_extensions().contains(&ext::external_memory_host::NAME);
    let own =
        (imports && version >= vk::API_VERSION_1_2).then(|| transfer_family(instance, card))?;
    let (device, family) = (raw.raw_device().clone(), own.unwrap_or(raw.queue_family_index()));
    let flags = vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER;
    let pool = vk::CommandPoolCreateInfo::default().queue_family_index(family).flags(flags);
    let mut kind =
        vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
    // SAFETY: with that extension, `open` made this queue, and from 1.2 on wgpu turns timeline
    // semaphores on. Handles that are still null may be destroyed.
    unsafe {
        let mut it = Box::new(Transfers {
            driver: driver.clone(),
            queue: device.get_device_queue(family, 0),
            pool: device.create_command_pool(&pool, None).ok()?,
            device,
            batches: Vec::new(),
            ended: vk::Semaphore::null(),
            submitted: 0,
            is_recording: false,
        });
        let semaphore = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        it.ended = it.device.create_semaphore(&semaphore, None).ok()?;
        let batches = vk::CommandBufferAllocateInfo::default().command_pool(it.pool);
        it.batches = it
            .device
            .allocate_command_buffers(&batches.command_buffer_count(BATCHES as u32))
            .ok()?;
        Some(it)
    }
}

impl Transfers {
    fn batch(&self) -> vk::CommandBuffer {
        self.batches[(self.submitted % BATCHES) as usize]
    }

    fn work(&self) -> Option<&hal::Queue> {
        (*self.driver.queue).as_any().downcast_ref()
    }

    fn note(&self, outcome: VkResult<()>) -> bool {
        outcome.inspect_err(|cause| self.driver.fault.set(cause)).is_ok()
    }
}

impl CopyQueue for Transfers {
    unsafe fn copy(&mut self, from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize) {
        let region = vk::BufferCopy {
            src_offset: from.1 as u64,
            dst_offset: to.1 as u64,
            size: bytes as u64,
        };
        let (stage, write) = (vk::PipelineStageFlags::TRANSFER, vk::AccessFlags::TRANSFER_WRITE);
        let barrier = vk::MemoryBarrier::default().src_access_mask(write).dst_access_mask(write);
        // SAFETY: a batch is recorded again only after it has ended. The caller vouches for the buffers.
        unsafe {
            if !self.is_recording {
                self.has_passed((self.submitted + 1).saturating_sub(BATCHES), true);
                self.is_recording = self.driver.fault.check().is_ok()
                    && self
                        .note(self.device.begin_command_buffer(self.batch(), &Default::default()));
                if !self.is_recording {
                    return;
                }
                // An earlier batch may have the same slot.
                let flags = vk::DependencyFlags::empty();
                self.device.cmd_pipeline_barrier(
                    self.batch(),
                    stage,
                    stage,
                    flags,
                    &[barrier],
                    &[],
                    &[],
                );
            }
            let [from, to] = [from.0, to.0].map(|it| {
                it.raw().as_any().downcast_ref::<hal::Buffer>().expect("Vulkan's").raw_handle()
            });
            self.device.cmd_copy_buffer(self.batch(), from, to, &[region]);
        }
    }

    fn submit(&mut self) -> u64 {
        if std::mem::take(&mut self.is_recording) {
            let (batch, ended, value) = ([self.batch()], [self.ended], [self.submitted + 1]);
            let mut values =
                vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&value);
            let info = vk::SubmitInfo::default().command_buffers(&batch).signal_semaphores(&ended);
            // SAFETY: the batch is being recorded. If wgpu has the same queue, this thread drives that too.
            let outcome = unsafe {
                self.device.end_command_buffer(batch[0]).and_then(|()| {
                    self.device.queue_submit(
                        self.queue,
                        &[info.push_next(&mut values)],
                        vk::Fence::null(),
                    )
                })
            };
            self.submitted += u64::from(self.note(outcome));
        }
        self.submitted
    }

    fn hold_work(&self, batch: u64) {
        if let Some(work) = self.work().filter(|_| batch > 0) {
            work.remove_wait_semaphore(self.ended);
            work.add_wait_semaphore(self.ended, Some(batch), vk::PipelineStageFlags::ALL_COMMANDS);
        }
    }

    fn has_passed(&self, batch: u64, wait: bool) -> bool {
        let (ended, value) = ([self.ended], [batch]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&ended).values(&value);
        // SAFETY: the semaphore is alive, and the batch has been submitted.
        match unsafe { self.device.wait_semaphores(&info, if wait { u64::MAX } else { 0 }) } {
            Err(vk::Result::TIMEOUT) => false,
            outcome => self.note(outcome),
        }
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        // SAFETY: after the wait nothing uses these handles, and no later submission names them.
        unsafe {
            _ = self.device.device_wait_idle();
            self.work().map(|work| work.remove_wait_semaphore(self.ended));
            self.device.destroy_command_pool(self.pool, None);
            self.device.destroy_semaphore(self.ended, None);
        }
    }
}
