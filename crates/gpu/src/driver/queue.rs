//! Commands, and their submission.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use spillway_ops::Result;
use wgpu::BufferUses as Uses;
use wgpu::hal::{self, DynCommandEncoder, DynDevice};

use super::{ARGUMENT_BYTES, BindGroup, Buffer, Driver, Owned, Pipeline};
use crate::shaders::Binds;

/// Bounds the memory of recorded commands.
const SUBMISSIONS_IN_FLIGHT: Serial = 16;

/// A submission's number. Later ones are larger, and the first is above zero.
pub type Serial = u64;

#[derive(Clone)]
pub struct Dispatch {
    pub pipeline: Arc<Pipeline>,
    pub common: BindGroup,
    pub bound: Option<BindGroup>,
    pub arguments: [u32; ARGUMENT_BYTES / 4],
    pub grid: [u32; 3],
    /// Whether it may start before the dispatches since the last that may not have ended.
    pub is_beside: bool,
}

#[derive(Clone)]
pub enum Command {
    Dispatch(Dispatch),
    /// Between two buffers. Offsets and `bytes` are multiples of four.
    Copy {
        from: (Buffer, usize),
        to: (Buffer, usize),
        bytes: usize,
    },
    /// Lets the host read what the commands before it have copied there.
    Reveal(Buffer),
}

impl Command {
    pub fn is_dispatch(&self) -> bool {
        matches!(self, Self::Dispatch(_))
    }
}

/// A command buffer, and all that it uses.
pub struct Batch {
    recorded: Vec<Box<dyn hal::DynCommandBuffer>>,
    encoder: Box<dyn DynCommandEncoder>,
    commands: Vec<Command>,
}

pub struct Queue {
    in_flight: VecDeque<(Serial, Batch)>,
    spare: Vec<Batch>,
    fence: Owned<dyn hal::DynFence>,
    driver: Arc<Driver>,
    pub last_serial: Serial,
    last_ended: Serial,
}

impl Queue {
    pub fn new(driver: &Arc<Driver>) -> Result<Self> {
        // SAFETY: this has no precondition.
        let fence = driver.fault.note(unsafe { driver.device.create_fence() })?;
        Ok(Self {
            in_flight: VecDeque::new(),
            spare: Vec::new(),
            fence: Owned::new(driver, fence, <dyn DynDevice>::destroy_fence),
            driver: driver.clone(),
            last_serial: 0,
            last_ended: 0,
        })
    }

    /// Takes the commands out of the list, into one command buffer. `None` after a failure.
    ///
    /// Barriers are placed as if command buffers ran in the order in which they are recorded. One
    /// that goes ahead of another must leave the buffers that they share in the use that it found.
    pub fn record(&mut self, commands: &mut Vec<Command>) -> Option<Batch> {
        let Driver { device, queue, fault, .. } = &*self.driver;
        let wanted = hal::CommandEncoderDescriptor { label: None, queue: &**queue };
        // SAFETY: a spare encoder has been reset, and the batch keeps the commands.
        let mut record = || unsafe {
            let new = || {
                let encoder = device.create_command_encoder(&wanted)?;
                Ok::<_, hal::DeviceError>(Batch { recorded: vec![], encoder, commands: vec![] })
            };
            let mut batch = self.spare.pop().map_or_else(new, Ok)?;
            std::mem::swap(&mut batch.commands, commands);
            batch.encoder.begin_encoding(None)?;
            for run in batch.commands.chunk_by(|a, b| a.is_dispatch() == b.is_dispatch()) {
                encode(&mut *batch.encoder, run);
            }
            batch.recorded.push(batch.encoder.end_encoding()?);
            Ok::<_, hal::DeviceError>(batch)
        };
        let batch = fault.check().and_then(|()| fault.note(record()));
        commands.clear();
        batch.ok()
    }

    /// Starts the batches in their order. After a failure nothing is started.
    pub fn submit(&mut self, batches: [Option<Batch>; 2]) {
        let (Driver { queue, fault, residency, .. }, serial) =
            (&*self.driver, self.last_serial + 1);
        let recorded = Vec::from_iter(batches.iter().flatten().map(|batch| &*batch.recorded[0]));
        // SAFETY: the batches are kept until they have ended, and only this thread uses the queue.
        let submit =
            |()| fault.note(unsafe { queue.submit(&recorded, &[], (&*self.fence, serial)) });
        if fault.check().and_then(submit).is_ok() {
            self.in_flight.extend(batches.into_iter().flatten().map(|batch| (serial, batch)));
            self.last_serial = serial;
        }
        residency.note_use();
        self.ends_within(self.last_serial.saturating_sub(SUBMISSIONS_IN_FLIGHT), None);
        self.release();
    }

    /// Waits for a submission. One that the device cannot be asked about counts as ended.
    pub fn ends_within(&mut self, serial: Serial, time: Option<Duration>) -> bool {
        let (serial, device) = (serial.min(self.last_serial), &self.driver.device);
        if serial > self.last_ended {
            // SAFETY: the fence is this device's, and that value has been submitted.
            let reached = unsafe {
                match time {
                    Some(Duration::ZERO) => device.get_fence_value(&*self.fence),
                    _ => (device.wait(&*self.fence, serial, time))
                        .map(|has_ended| if has_ended { serial } else { 0 }),
                }
            };
            // DirectX reports the highest value of all from a device that it has lost.
            let reached = self.driver.fault.note(reached).unwrap_or(serial).min(self.last_serial);
            self.last_ended = self.last_ended.max(reached);
        }
        serial <= self.last_ended
    }

    /// Waits for everything, and lets go of what it used.
    pub fn finish(&mut self) {
        self.ends_within(self.last_serial, None);
        self.release();
    }

    fn release(&mut self) {
        self.ends_within(self.last_serial, Some(Duration::ZERO));
        while let Some((_, mut batch)) = self.in_flight.pop_front_if(|it| it.0 <= self.last_ended) {
            // SAFETY: these are the encoder's only command buffers, and they have ended.
            unsafe { batch.encoder.reset_all(std::mem::take(&mut batch.recorded)) };
            batch.commands.clear();
            self.spare.push(batch);
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Records a run of dispatches, or of the other commands.
///
/// # Safety
/// The encoder must be recording.
unsafe fn encode(encoder: &mut dyn DynCommandEncoder, run: &[Command]) {
    let (mut barriers, mut last) = (Vec::new(), None::<&Dispatch>);
    // SAFETY: every use of a buffer follows its barrier, copies are outside a pass and within their
    // buffers, and a pipeline gets the groups of its layout.
    unsafe {
        if run[0].is_dispatch() {
            let pass = hal::ComputePassDescriptor { label: None, timestamp_writes: None };
            encoder.begin_compute_pass(&pass);
        }
        for command in run {
            barriers.clear();
            match command {
                Command::Dispatch(dispatch @ Dispatch { pipeline, common, bound, .. }) => {
                    let kinds = (common.kind, bound.as_ref().map_or(Binds::Nothing, |it| it.kind));
                    assert_eq!(kinds, (Binds::Nothing, pipeline.binds));
                    let is_beside = dispatch.is_beside && last.is_some();
                    let used = bound.iter().chain([common]).flat_map(|group| &group.buffers);
                    barriers.extend(used.filter_map(|(it, usage)| it.barrier(*usage, is_beside)));
                    encoder.transition_buffers(&barriers);
                    encoder.set_compute_pipeline(&*pipeline.raw);
                    // Every layout starts with the same group, so that one stays bound.
                    let (layout, last) = (pipeline.layout(), last.replace(dispatch));
                    let before = [last.map(|it| &it.common), last.and_then(|it| it.bound.as_ref())];
                    for (index, group) in [common].into_iter().chain(bound).enumerate() {
                        if before[index].is_none_or(|before| !Arc::ptr_eq(before, group)) {
                            encoder.set_bind_group(layout, index as u32, &*group.raw, &[]);
                        }
                    }
                    encoder.set_immediates(layout, 0, &dispatch.arguments);
                    encoder.dispatch_workgroups(dispatch.grid);
                }
                Command::Copy { from, to, bytes } => {
                    assert!(from.1 + bytes <= from.0.bytes() && to.1 + bytes <= to.0.bytes());
                    let Some(size) = wgpu::BufferSize::new(*bytes as u64) else { continue };
                    barriers.extend(from.0.barrier(Uses::COPY_SRC, false));
                    barriers.extend(to.0.barrier(Uses::COPY_DST, false));
                    encoder.transition_buffers(&barriers);
                    let (src_offset, dst_offset) = (from.1 as u64, to.1 as u64);
                    let region = hal::BufferCopy { src_offset, dst_offset, size };
                    encoder.copy_buffer_to_buffer(from.0.raw(), to.0.raw(), &[region]);
                }
                Command::Reveal(buffer) => {
                    barriers.extend(buffer.barrier(Uses::MAP_READ, false));
                    encoder.transition_buffers(&barriers);
                }
            }
        }
        if run[0].is_dispatch() {
            encoder.end_compute_pass();
        }
    }
}
