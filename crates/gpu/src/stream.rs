//! The ordered stream of dispatches and copies, and the fixed buffers that transfers go through.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use spillway_ops::Result;
use wgpu::wgc::command::CommandBuffer;
use wgpu::wgc::device::WaitIdleError;
use wgpu::wgt::PollType;
use wgpu::{BindGroup, Buffer, CommandEncoder, ComputePass, MapMode};

use crate::context::{ARGUMENT_BYTES, Context};
use crate::receipts::{RECEIPT_BYTES, Receipts};
use crate::shaders::Shader;
use crate::watcher::{Fate, Submission, Watcher};
use crate::work;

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

/// The commands of one command buffer.
#[expect(clippy::large_enum_variant, reason = "there is only one")]
enum Run {
    Kernels(ComputePass<'static>),
    Copies,
    /// Copies that the receipts follow to the host.
    Download,
}

/// Work that has been encoded, and waits for other work to go first.
#[derive(Default)]
pub struct Held {
    /// The command buffers and the work of each submission.
    submissions: Vec<(Vec<Arc<CommandBuffer>>, usize)>,
    receipts: Vec<usize>,
}

pub struct Stream {
    /// What every kernel binds first. Absent while nothing is reserved.
    pub common: Option<BindGroup>,
    run: Option<Run>,
    encoder: Option<CommandEncoder>,
    /// Encoders that have ended and are not submitted yet.
    encoded: Vec<Arc<CommandBuffer>>,
    /// While work is held: what would have been submitted, and the receipts from before.
    held: Option<Held>,
    /// Dispatches that are queued, and the number at which they are submitted.
    dispatches: usize,
    dispatch_limit: usize,
    /// The same for their work, with that of the copies.
    work: usize,
    work_limit: usize,
    in_flight: VecDeque<Serial>,
    last_serial: Serial,
    last_ended: Serial,
    /// The first is being filled.
    uploads: VecDeque<Chunk>,
    filled_bytes: usize,
    /// The receipts, and then the bytes that were asked for.
    downloads: Buffer,
    receipts: Receipts,
    watcher: Option<Watcher>,
    pub context: Context,
}

impl Stream {
    pub fn new(context: Context, work_limit: usize, watcher: Option<Watcher>) -> Result<Self> {
        let chunk =
            |_| Chunk { buffer: context.transfer_buffer(CHUNK_BYTES, true), busy_until: None };
        let uploads = (0..UPLOAD_CHUNKS).map(chunk).collect();
        let downloads = context.transfer_buffer(CHUNK_BYTES, false);
        context.fault.check()?;
        Ok(Self {
            common: None,
            run: None,
            encoder: None,
            encoded: Vec::new(),
            held: None,
            dispatches: 0,
            dispatch_limit: FIRST_DISPATCHES,
            work: 0,
            work_limit,
            in_flight: VecDeque::with_capacity(SUBMISSIONS_IN_FLIGHT + 1),
            last_serial: 0,
            last_ended: 0,
            uploads,
            filled_bytes: 0,
            downloads,
            receipts: Receipts::new(&context)?,
            watcher,
            context,
        })
    }

    pub fn check(&self) -> Result<()> {
        self.context.fault.check()
    }

    /// How many items of so much work each may share a dispatch: a multiple of `step`, and at least that.
    pub fn at_once(&self, item_work: usize, step: usize) -> usize {
        (self.work_limit / item_work.max(1) / step).max(1) * step
    }

    /// Queues a kernel. `bound` is the weights or the state that it works on.
    pub fn dispatch(
        &mut self,
        shader: Shader,
        bound: Option<&BindGroup>,
        arguments: &impl Pod,
        grid: [usize; 3],
        work: usize,
    ) {
        if self.check().is_err() || grid.contains(&0) {
            return;
        }
        self.add_work(work);
        if !matches!(self.run, Some(Run::Kernels(_))) {
            self.end_run();
            let mut pass = self.encoder().begin_compute_pass(&Default::default()).forget_lifetime();
            pass.set_bind_group(0, self.common.as_ref().expect("memory is reserved"), &[]);
            self.run = Some(Run::Kernels(pass));
        }
        let Some(Run::Kernels(pass)) = &mut self.run else { unreachable!("a pass was begun") };
        record(pass, self.context.pipeline(shader), bound, arguments, grid);
        self.dispatches += 1;
        if self.dispatches >= self.dispatch_limit {
            self.dispatch_limit = MOST_DISPATCHES.min(2 * self.dispatch_limit);
            self.submit();
        }
    }

    /// Offsets and `bytes` are multiples of four.
    pub fn copy(&mut self, from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize) {
        self.add_work(work::BYTE * bytes);
        self.record_copy(from, to, bytes);
    }

    /// Queues a write at a multiple of four bytes. It may overwrite up to the next such multiple.
    pub fn upload(&mut self, to: &Buffer, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.filled_bytes == CHUNK_BYTES {
                self.submit();
            }
            self.add_work(work::BYTE * bytes.len().min(CHUNK_BYTES));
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
            self.record_copy((&chunk, start), (to, offset), piece.len().next_multiple_of(4));
            (offset, bytes) = (offset + piece.len(), rest);
        }
    }

    /// Runs everything that is queued, and reads a whole number of words. This is the only way by
    /// which logits and state reach the host.
    pub fn download(&mut self, from: &Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        const PIECE_BYTES: usize = CHUNK_BYTES - RECEIPT_BYTES;
        let downloads = self.downloads.clone();
        for (index, out) in out.chunks_mut(PIECE_BYTES).enumerate() {
            self.check()?;
            let from = (from, offset + index * PIECE_BYTES);
            self.record_copy(from, (&downloads, RECEIPT_BYTES), out.len());
            self.receive(out);
        }
        self.check()
    }

    /// Runs everything that is queued. If the receipts prove that, it reads what follows them.
    fn receive(&mut self, out: &mut [u8]) {
        self.begin_copies();
        (self.run, self.dispatch_limit) = (Some(Run::Download), FIRST_DISPATCHES);
        let (serial, range) = (self.send(), 0..(RECEIPT_BYTES + out.len()) as u64);
        if self.check().is_err() {
            return;
        }
        // A failure to map shows when the range is asked for.
        self.downloads.map_async(MapMode::Read, range.clone(), |_| ());
        self.wait(serial);
        match self.downloads.get_mapped_range(range) {
            Ok(view) if self.receipts.check(&view) => out.copy_from_slice(&view[RECEIPT_BYTES..]),
            Ok(_) => self.context.fault.set("its driver abandoned some of the work"),
            Err(cause) => self.context.fault.set(cause),
        }
        self.downloads.unmap();
    }

    /// Starts what is queued. Gives the submission after which all work so far is done.
    pub fn submit(&mut self) -> Serial {
        if self.receipts.are_running_out() && self.held.is_none() {
            self.receive(&mut []);
        }
        self.send()
    }

    /// Starts what is queued, and holds the dispatches that follow. Nothing else may be queued then.
    pub fn hold(&mut self) {
        self.submit();
        self.held =
            Some(Held { receipts: std::mem::take(&mut self.receipts.due), ..Held::default() });
    }

    /// Encodes what is held, and takes it out of the stream. No check expects its receipts meanwhile.
    pub fn take_held(&mut self) -> Option<Held> {
        self.send();
        let mut held = self.held.take()?;
        std::mem::swap(&mut held.receipts, &mut self.receipts.due);
        Some(held)
    }

    /// Queues it again.
    pub fn resume(&mut self, held: Held) {
        for (encoded, work) in held.submissions {
            self.add_work(work);
            self.end_encoder();
            self.encoded.extend(encoded);
        }
        self.receipts.due.extend(held.receipts);
    }

    /// The same submission, or a number just below it, without starting anything.
    pub fn place(&self) -> Serial {
        self.last_serial + Serial::from(self.encoder.is_some() || !self.encoded.is_empty())
    }

    fn send(&mut self) -> Serial {
        self.end_encoder();
        let work = std::mem::take(&mut self.work);
        self.dispatches = 0;
        if let Some(held) = &mut self.held {
            held.submissions.push((std::mem::take(&mut self.encoded), work));
        }
        if self.encoded.is_empty() {
            return self.last_serial;
        }
        let uploading = std::mem::take(&mut self.filled_bytes) > 0;
        if uploading {
            self.uploads[0].buffer.unmap();
        }
        if self.check().is_ok() {
            let submission = Submission { work, command_buffers: self.encoded.len() };
            match self.watcher.as_ref().map_or(Fate::Run, |watcher| watcher(submission)) {
                Fate::Run => {}
                Fate::Abandon(some) => drop(self.encoded.drain(some)),
                Fate::LoseDevice => self.context.device.destroy(),
            }
            let queue = self.context.queue.as_core().expect("a native device");
            self.last_serial = queue.submit(&self.encoded).unwrap_or(self.last_serial);
        }
        self.encoded.clear();
        if uploading {
            self.uploads[0].buffer.map_async(MapMode::Write, .., |_| ());
            self.uploads[0].busy_until = Some(self.last_serial);
            self.uploads.rotate_left(1);
        }
        if self.last_serial > self.last_ended {
            self.in_flight.push_back(self.last_serial);
        }
        if self.in_flight.len() > SUBMISSIONS_IN_FLIGHT {
            self.wait(self.in_flight[0]);
        }
        self.last_serial
    }

    pub fn wait(&mut self, serial: Serial) {
        self.ends_within(serial, None);
    }

    /// Runs everything that is queued, and checks that it ran. Buffers that are dropped after this
    /// are freed at once.
    pub fn finish(&mut self) -> Result<()> {
        if self.place() > self.last_serial || !self.receipts.due.is_empty() {
            self.receive(&mut []);
        }
        self.poll(None, None);
        self.in_flight.clear();
        self.check()
    }

    /// Waits for the first submission from `serial` on, and starts it if need be.
    pub fn ends_within(&mut self, serial: Serial, time: Option<Duration>) -> bool {
        if serial > self.last_serial {
            self.submit();
        }
        let is_first = |&&other: &&Serial| other >= serial && serial > self.last_ended;
        let Some(&first) = self.in_flight.iter().find(is_first) else { return true };
        let has_ended = self.poll(Some(first), time);
        if has_ended {
            self.in_flight.retain(|&other| other > first);
            self.last_ended = first;
        }
        has_ended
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

    /// Submits what is queued first, if the two together would be too much.
    fn add_work(&mut self, work: usize) {
        if self.work + work > self.work_limit {
            self.submit();
        }
        self.work += work;
    }

    fn record_copy(&mut self, from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize) {
        self.begin_copies();
        let (from_offset, to_offset) = (from.1 as u64, to.1 as u64);
        self.encoder().copy_buffer_to_buffer(from.0, from_offset, to.0, to_offset, bytes as u64);
    }

    fn begin_copies(&mut self) {
        assert!(self.held.is_none(), "a transfer while work is held");
        if !matches!(self.run, Some(Run::Copies)) {
            self.end_run();
            self.encoder();
            self.run = Some(Run::Copies);
        }
    }

    /// Ends a command buffer with its receipt.
    fn end_run(&mut self) {
        let Some((run, encoder)) = self.run.take().zip(self.encoder.as_mut()) else { return };
        match run {
            Run::Kernels(mut pass) => {
                let arguments = self.receipts.issue_for_kernels();
                let pipeline = self.context.pipeline(Shader::Receipt);
                record(&mut pass, pipeline, Some(&self.receipts.group), &arguments, [1; 3]);
            }
            Run::Copies => self.receipts.issue_for_copies(encoder),
            Run::Download => {
                self.receipts.issue_for_copies(encoder);
                self.receipts.collect(encoder, &self.downloads);
            }
        }
        // A watcher can take only whole encoders away.
        if self.watcher.is_some() {
            self.end_encoder();
        }
    }

    fn encoder(&mut self) -> &mut CommandEncoder {
        let device = &self.context.device;
        self.encoder.get_or_insert_with(|| device.create_command_encoder(&Default::default()))
    }

    fn end_encoder(&mut self) {
        self.end_run();
        let finish = |encoder: CommandEncoder| encoder.finish().as_core().expect("a native device");
        self.encoded.extend(self.encoder.take().map(finish));
    }
}

fn record(
    pass: &mut ComputePass,
    pipeline: &wgpu::ComputePipeline,
    bound: Option<&BindGroup>,
    arguments: &impl Pod,
    grid: [usize; 3],
) {
    pass.set_pipeline(pipeline);
    if let Some(bound) = bound {
        pass.set_bind_group(1, bound, &[]);
    }
    let mut bytes = [0; ARGUMENT_BYTES];
    bytes[..size_of_val(arguments)].copy_from_slice(bytemuck::bytes_of(arguments));
    pass.set_immediates(0, &bytes);
    pass.dispatch_workgroups(grid[0] as u32, grid[1] as u32, grid[2] as u32);
}
