//! The card as the expert scheduler sees it.
//!
//! With few tokens, the router's kernel looks its picks up in a table of slots, and the hits run
//! without the host. Copies have a stream of their own.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use spillway_ops::{CpuShare, Result, Rows, Shares};
use spillway_scheduler::{Caches, CpuWave, ExpertDevice, Fence, Mailbox, Prediction, Queue, Wave};
use spillway_store::{Index, SlotId, Slots};

use crate::driver::{Address, Card, Marks, Pinned, Pinning, Span, Stream};
use crate::footprint::SLOT_GRAIN_BYTES;
use crate::kernels::bindings::{Job, MANY_TOKENS};
use crate::kernels::experts::{FEW_JOB_ROWS, MOST_JOBS};
use crate::kernels::share::Pacer;
use crate::kernels::{FEW_TOKENS, Launcher};
use crate::share::MOST_PICKS;

pub struct Experts {
    // In this order: the copies end, and the pages are unpinned, before any memory goes.
    copies: Stream,
    pinnings: Vec<Pinning>,
    pub pacer: Option<Pacer>,
    /// In the work's stream, and in that of the copies.
    marks: [Marks; 2],
    pub memory: Span,
    slots: Slots,
    /// For each layer and expert, the two halves of its slot's address, or zeros.
    tables: Pinned,
    table_words: usize,
    pub mail: Pinned,
}

impl Experts {
    pub fn new(card: &Arc<Card>, caches: &Caches, ceiling: Shares) -> Result<Self> {
        let table_words = 2 * caches.layout.layer_experts();
        Ok(Self {
            copies: Stream::new(card)?,
            pinnings: Vec::new(),
            pacer: None,
            marks: [Marks::new(card)?, Marks::new(card)?],
            memory: Span::new(card, caches.slots.bytes(ceiling.slots), SLOT_GRAIN_BYTES)?,
            slots: caches.slots.clone(),
            tables: Pinned::new(card, caches.layout.layers() * table_words)?,
            table_words,
            mail: Pinned::new(card, caches.mail_words(ceiling.tokens))?,
        })
    }

    pub fn table(&self, layer: usize) -> Address {
        self.tables.at(layer * self.table_words)
    }

    fn address(&self, slot: SlotId) -> Address {
        self.memory.at(self.slots.range(slot).start)
    }

    pub fn write_table(&self, index: &Index, layer: usize) {
        let entries = self.tables.shared()[layer * self.table_words..].chunks_exact(2);
        for (slot, entry) in index.slots_of(layer).zip(entries) {
            let address = slot.map_or(0, |slot| self.address(slot));
            entry[0].store(address as u32, Relaxed);
            entry[1].store((address >> 32) as u32, Relaxed);
        }
    }
}

impl ExpertDevice for Launcher {
    const RUNS_HITS: bool = true;
    /// Enough for a long chunk's wave to fill a large card, and few enough to start early.
    const WAVE_EXPERTS: usize = 16;
    const CPU_PICKS: usize = MOST_PICKS;

    fn predict(&mut self, prediction: Prediction) -> bool {
        self.pick_early(prediction)
    }

    fn mail(&self) -> &[AtomicU32] {
        self.experts.mail.shared()
    }

    fn start(&mut self, tokens: usize) -> Result<()> {
        self.submit(tokens);
        self.share.iter_mut().for_each(|share| share.twin.stay_awake());
        self.queue.check()
    }

    fn has_ended(&mut self, _: Mailbox) -> Result<bool> {
        self.share.iter_mut().for_each(|share| share.twin.stay_awake());
        self.queue.stream.is_idle()
    }

    /// Past the system's limit, copies still work, at a lower speed.
    unsafe fn pin(&mut self, start: *mut u8, bytes: usize) {
        let card = &self.experts.copies.card;
        if card.budgets.pinnable_bytes().is_none_or(|left| bytes as u64 <= left) {
            // SAFETY: the pages outlive the device, and so the pinning.
            let pinning = unsafe { Pinning::new(card, start, bytes) };
            self.experts.pinnings.extend(pinning);
        }
    }

    unsafe fn upload(&mut self, slot: SlotId, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.experts.address(slot) + offset as Address;
        let Experts { copies, pacer, .. } = &mut self.experts;
        // SAFETY: by the promise of the caller.
        let copy = || unsafe { copies.start_copy(to, bytes) };
        pacer.as_mut().map_or_else(copy, |pacer| pacer.pace(copies, bytes.len(), copy))
    }

    fn cpu_share(&self, layer: usize, tokens: usize) -> CpuShare {
        self.share.as_ref().map_or(CpuShare::None, |share| share.of(layer, tokens))
    }

    fn send_to_cpu(&mut self, x: Rows) {
        self.send_input(x);
        self.queue.submit();
    }

    fn run_on_cpu(&mut self, wave: &CpuWave) -> Result<Duration> {
        self.share_wave(wave)
    }

    fn run(&mut self, wave @ &Wave { layer, x, .. }: &Wave) -> Result<()> {
        let (is_sorted, is_few) = (x.count > 1, x.count <= FEW_TOKENS);
        // For a few tokens, the card has sorted them itself, in the same way.
        if wave.is_first && !is_few {
            self.set_order(wave.order());
        }
        let mut jobs = wave.jobs(if is_few { FEW_JOB_ROWS } else { MANY_TOKENS }).peekable();
        while jobs.peek().is_some() {
            let first = |place: usize| if is_sorted { place as u32 } else { wave.order()[place] };
            let some = jobs.by_ref().take(MOST_JOBS).map(|job| Job {
                slot: self.experts.address(job.slot),
                first: first(job.places.start),
                count: job.places.len() as u32,
            });
            self.jobs.clear();
            self.jobs.extend(some);
            // They go up while the experts are still on their way.
            let uploaded = self.upload_jobs(is_sorted);
            self.queue.submit();
            self.experts.marks[Queue::Copies as usize].hold(&self.queue.stream, wave.after.0)?;
            self.run_experts(layer, x, uploaded, None);
            self.queue.submit();
        }
        Ok(())
    }

    fn fence(&mut self, queue: Queue) -> Result<Fence> {
        self.queue.submit();
        let stream = [&self.queue.stream, &self.experts.copies][queue as usize];
        self.experts.marks[queue as usize].add(stream).map(Fence)
    }

    fn hold_copies(&mut self, work: Fence) -> Result<()> {
        self.experts.marks[Queue::Work as usize].hold(&self.experts.copies, work.0)
    }

    fn has_passed(&mut self, queue: Queue, fence: Fence, wait: bool) -> Result<bool> {
        if wait {
            [&self.queue.stream, &self.experts.copies][queue as usize].finish()?;
        }
        self.experts.marks[queue as usize].has_passed(fence.0)
    }

    fn finish(&mut self) -> Result<()> {
        self.queue.finish().and_then(|()| self.experts.copies.finish())
    }
}
