//! The ordered stream of dispatches and copies, and the fixed buffers that transfers go through.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use spillway_ops::Result;

use crate::context::Context;
use crate::driver::{
    ARGUMENT_BYTES, Batch, BindGroup, Buffer, Command, Dispatch, Mapped, Queue, Serial,
};
use crate::footprint::Hardware;
use crate::kernels::THREADS;
use crate::kernels::bindings::deliver;
use crate::receipts::{Due, MOST_RUNS, RECEIPT_BYTES, Receipts};
use crate::shaders::Shader;
use crate::watcher::{Fate, Submission, Watcher};
use crate::work;

/// The size of each buffer that transfers go through.
pub const CHUNK_BYTES: usize = 2 << 20;
/// So many can be on their way before the host waits for the first.
pub const UPLOAD_CHUNKS: usize = 7;
/// Up to this size a kernel takes an upload to its place, which does not end a run of dispatches.
const DELIVERED_BYTES: usize = 128 << 10;

/// Held work and a download may each add a run to them.
const MOST_COMMANDS: usize = MOST_RUNS - 2;
/// Fewer held dispatches are not worth a command buffer.
const FEWEST_RECORDED_EARLY: usize = 4;
/// A card's wait is short in decode, and waking from a sleep would add a fiftieth to a token.
const CARD_SPIN: Duration = Duration::from_millis(10);

/// A buffer that every kernel binds, and that the host writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Common {
    Arena,
    Control,
}

struct Chunk {
    memory: Mapped,
    group: BindGroup,
    /// The submission that must end before the buffer is filled again.
    busy_until: Serial,
}

/// A command, with its work.
type Queued = (Command, usize);

/// Commands that wait for others to go first.
pub enum Held {
    Commands(Vec<Queued>),
    Recorded(Recorded),
}

/// A run of dispatches in a command buffer of its own, with its receipt.
pub struct Recorded {
    batch: Option<Batch>,
    work: usize,
    receipt: Option<Due>,
}

pub struct Stream {
    // First, so that the device is done before anything goes.
    queue: Queue,
    /// What every kernel binds first, and the buffers of [`Common`]. Absent while nothing is reserved.
    pub common: Option<(BindGroup, [Buffer; 2])>,
    queued: Vec<Command>,
    /// The same with their receipts, on their way to the queue.
    sealed: Vec<Command>,
    held: Option<Vec<Queued>>,
    /// What follows the queued commands in their submission, and ends it.
    last_run: Option<Recorded>,
    records_early: bool,
    is_beside: bool,
    /// The work of the queued commands, and the most that they may have.
    work: usize,
    work_limit: usize,
    spin: Duration,
    /// The first is being filled.
    uploads: VecDeque<Chunk>,
    filled_bytes: usize,
    has_uploads: bool,
    /// The receipts, and then the bytes that were asked for.
    downloads: Mapped,
    receipts: Receipts,
    watcher: Option<Watcher>,
    pub context: Context,
}

impl Stream {
    pub fn new(mut context: Context, hardware: Hardware, watcher: Option<Watcher>) -> Result<Self> {
        context.abilities = hardware.abilities;
        let chunk = |_| {
            let memory = Mapped::for_writing(&context.driver, CHUNK_BYTES)?;
            Ok(Chunk { group: context.bind_weights(&memory.buffer)?, memory, busy_until: 0 })
        };
        Ok(Self {
            queue: Queue::new(&context.driver)?,
            common: None,
            queued: Vec::new(),
            sealed: Vec::new(),
            held: None,
            last_run: None,
            // Metal takes longer over a second command buffer than over recording a layer. Without
            // pinned memory, transfers of the buffers that held work uses would go ahead of it.
            records_early: hardware.pins && !hardware.imports,
            is_beside: false,
            work: 0,
            work_limit: hardware.work_limit,
            // An integrated GPU shares its power with the processor.
            spin: hardware.card_bytes.map_or(Duration::ZERO, |_| CARD_SPIN),
            uploads: (0..UPLOAD_CHUNKS).map(chunk).collect::<Result<_>>()?,
            filled_bytes: 0,
            has_uploads: false,
            downloads: Mapped::for_reading(&context.driver, CHUNK_BYTES)?,
            receipts: Receipts::new(&mut context)?,
            watcher,
            context,
        })
    }

    pub fn check(&self) -> Result<()> {
        self.context.driver.fault.check()
    }

    /// How many items of so much work each may share a dispatch: a multiple of `step`, and at least that.
    pub fn at_once(&self, item_work: usize, step: usize) -> usize {
        (self.work_limit / item_work.max(1) / step).max(1) * step
    }

    /// With `is_beside`, the next dispatch need not wait for the last, nor for those beside that. It
    /// must touch nothing that they write, write nothing that they read, and bind no state.
    pub fn beside(&mut self, is_beside: bool) -> &mut Self {
        self.is_beside = is_beside;
        self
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
        let is_beside = std::mem::take(&mut self.is_beside);
        if grid.contains(&0) {
            return;
        }
        let Ok(pipeline) = self.check().and_then(|()| self.context.pipeline(shader)) else {
            return;
        };
        let dispatch = Dispatch {
            pipeline,
            common: self.common.as_ref().expect("memory is reserved").0.clone(),
            bound: bound.cloned(),
            arguments: words_of(arguments),
            grid: grid.map(|side| side as u32),
            is_beside,
        };
        self.push((Command::Dispatch(dispatch), work));
    }

    /// Offsets and `bytes` are multiples of four.
    pub fn copy(&mut self, from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize) {
        self.push((copy(from, to, bytes), work::BYTE * bytes));
    }

    /// Queues a write at a multiple of four bytes. It may overwrite up to the next such multiple.
    pub fn upload(&mut self, to: &Buffer, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.check().is_ok() {
            let (start, taken) = self.stage(bytes, 1);
            let chunk = self.uploads[0].memory.buffer.clone();
            self.copy((&chunk, start), (to, offset), taken.next_multiple_of(4));
            self.has_uploads = true;
            (offset, bytes) = (offset + taken, &bytes[taken..]);
        }
    }

    /// The same for whole words.
    pub fn deliver(&mut self, to: Common, first_word: usize, bytes: &[u8]) {
        let buffer = self.common.as_ref().expect("memory is reserved").1[to as usize].clone();
        assert!(4 * first_word + bytes.len() <= buffer.bytes());
        if !(1..=DELIVERED_BYTES).contains(&bytes.len()) {
            return self.upload(&buffer, 4 * first_word, bytes);
        }
        let (words, (start, _)) = (bytes.len() / 4, self.stage(bytes, bytes.len()));
        let arguments = deliver::Arguments {
            first: (start / 4) as u32,
            words: words as u32,
            destination: first_word as u32,
            is_control: (to == Common::Control).into(),
        };
        let (group, grid) = (self.uploads[0].group.clone(), [words.div_ceil(THREADS), 1, 1]);
        self.dispatch(Shader::Deliver, Some(&group), &arguments, grid, work::BYTE * bytes.len());
        self.has_uploads = true;
    }

    /// Puts `fewest` or more of the first bytes in the first chunk. Gives their place and their number.
    fn stage(&mut self, bytes: &[u8], fewest: usize) -> (usize, usize) {
        assert!(self.held.is_none(), "a transfer while work is held");
        if self.filled_bytes + fewest > CHUNK_BYTES {
            self.uploads[0].busy_until = self.submit();
            self.uploads.rotate_left(1);
            self.wait(self.uploads[0].busy_until);
            self.filled_bytes = 0;
        }
        let (start, taken) = (self.filled_bytes, bytes.len().min(CHUNK_BYTES - self.filled_bytes));
        // SAFETY: the commands that read this part of the chunk have ended.
        unsafe { self.uploads[0].memory.write(start, &bytes[..taken]) };
        self.filled_bytes += taken.next_multiple_of(16);
        (start, taken)
    }

    /// Runs everything that is queued, and reads a whole number of words. This is the only way by
    /// which logits and state reach the host.
    pub fn download(&mut self, from: &Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        const PIECE_BYTES: usize = CHUNK_BYTES - RECEIPT_BYTES;
        for (index, out) in out.chunks_mut(PIECE_BYTES).enumerate() {
            self.check()?;
            self.receive((from, offset + index * PIECE_BYTES), out);
        }
        self.check()
    }

    /// Runs everything that is queued. If the receipts prove that, it reads the bytes at `from`.
    fn receive(&mut self, from: (&Buffer, usize), out: &mut [u8]) {
        assert!(self.held.is_none(), "a transfer while work is held");
        if self.last_run.is_some() {
            self.send(false);
        }
        self.queued.push(copy(from, (&self.downloads.buffer, RECEIPT_BYTES), out.len()));
        let serial = self.send(true);
        self.wait(serial);
        if self.check().is_err() {
            return;
        }
        // SAFETY: every submission has ended.
        let received = unsafe { self.downloads.read() };
        if self.receipts.check(received) {
            out.copy_from_slice(&received[RECEIPT_BYTES..][..out.len()]);
        } else {
            self.context.driver.fault.set("its driver abandoned some of the work");
        }
    }

    fn receive_receipts(&mut self) {
        self.receive((&self.downloads.buffer.clone(), 0), &mut []);
    }

    /// Starts what is queued. Gives the submission after which all work so far is done.
    pub fn submit(&mut self) -> Serial {
        if self.receipts.are_running_out() && !self.is_empty() {
            self.receive_receipts();
        }
        self.send(false)
    }

    /// Starts what is queued, and holds the dispatches that follow. Nothing else may be queued then.
    pub fn hold(&mut self) {
        self.submit();
        self.held = Some(Vec::new());
    }

    /// Takes what is held out of the stream. A card's driver records it now, while the host would
    /// only wait. No check expects its receipt meanwhile.
    pub fn take_held(&mut self) -> Option<Held> {
        let held = self.held.take()?;
        let work = held.iter().map(|queued| queued.1).sum();
        let fits = (FEWEST_RECORDED_EARLY..MOST_COMMANDS).contains(&held.len());
        if !self.records_early || !fits || work > self.work_limit {
            return Some(Held::Commands(held));
        }
        let receipt = self.receipts.issue(&held[held.len() - 1].0, true);
        self.sealed.extend(held.into_iter().map(|queued| queued.0).chain([receipt]));
        let batch = self.queue.record(&mut self.sealed);
        Some(Held::Recorded(Recorded { batch, work, receipt: self.receipts.due.pop() }))
    }

    /// Queues it again.
    pub fn resume(&mut self, held: Held) {
        match held {
            Held::Commands(held) => held.into_iter().for_each(|queued| self.push(queued)),
            Held::Recorded(recorded) => {
                // What went ahead of it left the common buffers to kernels, as it found them.
                if self.work + recorded.work > self.work_limit {
                    self.submit();
                }
                self.work += recorded.work;
                self.last_run = Some(recorded);
            }
        }
    }

    /// The submission after which all work so far is done, without starting anything.
    pub fn place(&self) -> Serial {
        self.queue.last_serial + Serial::from(!self.is_empty())
    }

    fn is_empty(&self) -> bool {
        self.queued.is_empty() && self.last_run.is_none()
    }

    /// Submits what is queued first, if the two together would be too much.
    fn push(&mut self, (command, work): Queued) {
        if let Some(held) = &mut self.held {
            return held.push((command, work));
        }
        let is_full = self.queued.len() == MOST_COMMANDS || self.last_run.is_some();
        if is_full || self.work + work > self.work_limit {
            self.submit();
        }
        self.work += work;
        self.queued.push(command);
    }

    /// With `collects`, the last run is of copies, and the receipts follow it to the host.
    fn send(&mut self, collects: bool) -> Serial {
        if self.is_empty() {
            return self.queue.last_serial;
        }
        let runs = self.queued.chunk_by(|a, b| a.is_dispatch() == b.is_dispatch());
        let submission = Submission {
            work: std::mem::take(&mut self.work),
            runs: runs.clone().count() + usize::from(self.last_run.is_some()),
            uploads: std::mem::take(&mut self.has_uploads),
        };
        let watcher = self.watcher.as_ref().filter(|_| self.check().is_ok());
        let fate = watcher.map_or(Fate::Run, |watcher| watcher(submission));
        if let Fate::LoseDevice = fate {
            self.context.driver.fault.set("it was lost");
        }
        let happens = |number| !matches!(&fate, Fate::Abandon(some) if some.contains(&number));
        for (number, run) in runs.enumerate() {
            let receipt = self.receipts.issue(&run[run.len() - 1], false);
            if happens(number) {
                self.sealed.extend(run.iter().cloned().chain([receipt]));
                if collects && number + 1 == submission.runs {
                    self.sealed.extend(self.receipts.collect(&self.downloads.buffer));
                }
            }
        }
        self.queued.clear();
        let last = self.last_run.take().and_then(|last| {
            self.receipts.due.extend(last.receipt);
            last.batch.filter(|_| happens(submission.runs - 1))
        });
        let first = self.queue.record(&mut self.sealed);
        self.queue.submit([first, last]);
        self.queue.last_serial
    }

    pub fn wait(&mut self, serial: Serial) {
        let start = Instant::now();
        while !self.ends_within(serial, (start.elapsed() < self.spin).then_some(Duration::ZERO)) {
            std::hint::spin_loop();
        }
    }

    /// Runs everything that is queued, and checks that it ran. Buffers that are dropped after this
    /// are freed at once.
    pub fn finish(&mut self) -> Result<()> {
        if !self.is_empty() || !self.receipts.due.is_empty() {
            self.receive_receipts();
        }
        self.queue.finish();
        self.check()
    }

    /// Waits for a submission, and starts it if need be.
    pub fn ends_within(&mut self, serial: Serial, time: Option<Duration>) -> bool {
        if serial > self.queue.last_serial {
            self.submit();
        }
        self.queue.ends_within(serial, time)
    }
}

fn copy(from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize) -> Command {
    Command::Copy { from: (from.0.clone(), from.1), to: (to.0.clone(), to.1), bytes }
}

/// A kernel's arguments, as a dispatch carries them.
pub fn words_of(arguments: &impl Pod) -> [u32; ARGUMENT_BYTES / 4] {
    let (mut words, bytes) = ([0; ARGUMENT_BYTES / 4], bytemuck::bytes_of(arguments));
    bytemuck::bytes_of_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
    words
}
