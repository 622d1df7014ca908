//! The ordered stream of dispatches and copies, and the fixed buffers that transfers go through.

use std::collections::VecDeque;
use std::time::Duration;

use bytemuck::Pod;
use spillway_ops::Result;
use wgpu::wgc::device::WaitIdleError;
use wgpu::wgt::PollType;
use wgpu::{BindGroup, Buffer, BufferUsages, MapMode};

use crate::context::{ARGUMENT_BYTES, Context};
use crate::shaders::Shader;

/// The size of each buffer that transfers go through.
pub const CHUNK_BYTES: usize = 2 << 20;
/// A submission uses up a chunk, so this many can upload before the host waits for the first.
pub const UPLOAD_CHUNKS: usize = 7;

/// After a wait the device is idle, so the first submission is short. Each is then twice the last,
/// which the device runs while the host records, up to about nine layers of decode.
const FIRST_DISPATCHES: usize = 12;
const MOST_DISPATCHES: usize = 96;
/// Bounds the memory of recorded commands.
const SUBMISSIONS_IN_FLIGHT: usize = 16;

/// A submission's number. Later ones are larger, and the first is above zero.
pub type Serial = u64;

struct Chunk {
    buffer: Buffer,
    /// The submission that must end before the buffer is mapped again.
    busy_until: Option<Serial>,
}

pub struct Stream {
    /// What every kernel binds first. Absent while nothing is reserved.
    pub common: Option<BindGroup>,
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    /// Those that are queued, and the number at which they are submitted.
    dispatches: usize,
    dispatch_limit: usize,
    in_flight: VecDeque<Serial>,
    last_serial: Serial,
    /// The first is being filled.
    uploads: VecDeque<Chunk>,
    filled_bytes: usize,
    downloads: Buffer,
    pub context: Context,
}

impl Stream {
    pub fn new(context: Context) -> Result<Self> {
        let buffer = |usage: BufferUsages| {
            context.device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: CHUNK_BYTES as u64,
                usage,
                mapped_at_creation: usage.contains(BufferUsages::MAP_WRITE),
            })
        };
        let upload = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let uploads = (0..UPLOAD_CHUNKS)
            .map(|_| Chunk { buffer: buffer(upload), busy_until: None })
            .collect();
        let downloads = buffer(BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        context.fault.check()?;
        Ok(Self {
            common: None,
            pass: None,
            encoder: None,
            dispatches: 0,
            dispatch_limit: FIRST_DISPATCHES,
            in_flight: VecDeque::with_capacity(SUBMISSIONS_IN_FLIGHT + 1),
            last_serial: 0,
            uploads,
            filled_bytes: 0,
            downloads,
            context,
        })
    }

    pub fn check(&self) -> Result<()> {
        self.context.fault.check()
    }

    /// Queues a kernel. `bound` is the weights or the state that it works on.
    pub fn dispatch(
        &mut self,
        shader: Shader,
        bound: Option<&BindGroup>,
        arguments: &impl Pod,
        grid: [usize; 3],
    ) {
        if self.check().is_err() || grid.contains(&0) {
            return;
        }
        if self.pass.is_none() {
            let mut pass = self.encoder().begin_compute_pass(&Default::default()).forget_lifetime();
            pass.set_bind_group(0, self.common.as_ref().expect("memory is reserved"), &[]);
            self.pass = Some(pass);
        }
        let pass = self.pass.as_mut().expect("a pass was just begun");
        pass.set_pipeline(self.context.pipeline(shader));
        if let Some(bound) = bound {
            pass.set_bind_group(1, bound, &[]);
        }
        let mut bytes = [0; ARGUMENT_BYTES];
        bytes[..size_of_val(arguments)].copy_from_slice(bytemuck::bytes_of(arguments));
        pass.set_immediates(0, &bytes);
        pass.dispatch_workgroups(grid[0] as u32, grid[1] as u32, grid[2] as u32);
        self.dispatches += 1;
        if self.dispatches >= self.dispatch_limit {
            self.dispatch_limit = MOST_DISPATCHES.min(2 * self.dispatch_limit);
            self.submit();
        }
    }

    /// Offsets and `bytes` are multiples of four.
    pub fn copy(&mut self, from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize) {
        let (from_offset, to_offset) = (from.1 as u64, to.1 as u64);
        self.encoder().copy_buffer_to_buffer(from.0, from_offset, to.0, to_offset, bytes as u64);
    }

    /// Queues a write at a multiple of four bytes. It may overwrite up to the next such multiple.
    pub fn upload(&mut self, to: &Buffer, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.filled_bytes == CHUNK_BYTES {
                self.submit();
            }
            if let Some(serial) = self.uploads[0].busy_until.take() {
                self.wait(serial);
            }
            if self.check().is_err() {
                return;
            }
            let (start, chunk) = (self.filled_bytes, self.uploads[0].buffer.clone());
            let (piece, rest) = bytes.split_at(bytes.len().min(CHUNK_BYTES - start));
            self.filled_bytes += piece.len().next_multiple_of(wgpu::MAP_ALIGNMENT as usize);
            match chunk.get_mapped_range_mut(start as u64..self.filled_bytes as u64) {
                Ok(mut view) => view.slice(..piece.len()).copy_from_slice(piece),
                Err(cause) => return self.context.fault.set(cause),
            }
            self.copy((&chunk, start), (to, offset), piece.len().next_multiple_of(4));
            (offset, bytes) = (offset + piece.len(), rest);
        }
    }

    /// Runs everything that is queued, and reads a whole number of words.
    pub fn download(&mut self, from: &Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        let downloads = self.downloads.clone();
        self.dispatch_limit = FIRST_DISPATCHES;
        for (index, out) in out.chunks_mut(CHUNK_BYTES).enumerate() {
            self.check()?;
            self.copy((from, offset + index * CHUNK_BYTES), (&downloads, 0), out.len());
            let (serial, range) = (self.submit(), 0..out.len() as u64);
            // A failure to map shows when the range is asked for.
            downloads.map_async(MapMode::Read, range.clone(), |_| ());
            self.wait(serial);
            self.check()?;
            match downloads.get_mapped_range(range) {
                Ok(view) => out.copy_from_slice(&view),
                Err(cause) => self.context.fault.set(cause),
            }
            downloads.unmap();
        }
        self.check()
    }

    /// Starts what is queued. Gives the submission after which all work so far is done.
    pub fn submit(&mut self) -> Serial {
        (self.pass, self.dispatches) = (None, 0);
        let Some(encoder) = self.encoder.take() else { return self.last_serial };
        let uploading = std::mem::take(&mut self.filled_bytes) > 0;
        if uploading {
            self.uploads[0].buffer.unmap();
        }
        let commands = encoder.finish().as_core().expect("a native device");
        if self.check().is_ok() {
            let queue = self.context.queue.as_core().expect("a native device");
            self.last_serial = queue.submit(&[commands]).unwrap_or(self.last_serial);
        }
        if uploading {
            self.uploads[0].buffer.map_async(MapMode::Write, .., |_| ());
            self.uploads[0].busy_until = Some(self.last_serial);
            self.uploads.rotate_left(1);
        }
        self.in_flight.push_back(self.last_serial);
        if self.in_flight.len() > SUBMISSIONS_IN_FLIGHT {
            self.wait(self.in_flight[0]);
        }
        self.last_serial
    }

    pub fn wait(&mut self, serial: Serial) {
        self.poll(Some(serial), None);
        self.in_flight.retain(|&other| other > serial);
    }

    /// Runs everything that is queued. Buffers that are dropped after this are freed at once.
    pub fn finish(&mut self) -> Result<()> {
        self.submit();
        self.poll(None, None);
        self.in_flight.clear();
        self.check()
    }

    pub fn ends_within(&self, serial: Serial, time: Duration) -> bool {
        self.poll(Some(serial), Some(time))
    }

    /// Says whether the wait ended in time. It goes to wgpu-core, because wgpu's own `poll` panics
    /// when the device is lost.
    fn poll(&self, submission_index: Option<Serial>, timeout: Option<Duration>) -> bool {
        let device = self.context.device.as_core().expect("a native device");
        match device.poll(PollType::Wait { submission_index, timeout }) {
            Err(WaitIdleError::Timeout) => return false,
            Err(cause) => self.context.fault.set(cause),
            Ok(_) => {}
        }
        true
    }

    fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.pass = None;
        let device = &self.context.device;
        self.encoder.get_or_insert_with(|| device.create_command_encoder(&Default::default()))
    }
}
