//! The device as the expert scheduler sees it.
//!
//! A fence of the work is a submission. Copies have a queue of their own where the platform has one
//! and can pin host memory. Otherwise they go through the stream, which is done with their bytes at once.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use bytemuck::{Zeroable, cast_slice};
use spillway_ops::{Manifest, Result, Rows};
use spillway_scheduler::{ExpertDevice, Fence, Mailbox, Prediction, Queue, Routed, Wave};
use spillway_store::{ExpertId, Index, SlotId};
use wgpu::Buffer;

use crate::banks::{self, Banks};
use crate::clock::Clock;
use crate::context::Context;
use crate::decoders::{CODEBOOK_WORDS, Product};
use crate::footprint::Footprint;
use crate::kernels::experts::{JOB_WORDS, Job, Jobs, Shape};
use crate::kernels::product::{FEW_TOKENS, TILE};
use crate::machine::Machine;
use crate::platform::{self, CopyQueue};
use crate::stream::Serial;

/// How often a prefetch is kept going while the host waits for the device.
const PREFETCH_INTERVAL: Duration = Duration::from_micros(250);

struct Layer {
    shape: Shape,
    /// Where a job for each of its experts starts in the control buffer, in words.
    table: usize,
    /// The slots that those jobs name, and their banks.
    published: Vec<Option<SlotId>>,
    banks: Vec<u32>,
}

pub struct Experts {
    // First, so that the copies end before their buffers go.
    copies: Option<Box<dyn CopyQueue>>,
    pub banks: Banks,
    /// Host memory that the device can copy from, by its address.
    pinned: BTreeMap<usize, Buffer>,
    clock: Clock,
    layers: Vec<Layer>,
    jobs: Vec<Job>,
    /// The submission with the last router.
    started: Serial,
}

impl Experts {
    pub fn new(context: &Context, manifest: &Manifest, footprint: &Footprint) -> Self {
        let (mut layers, mut table) = (Vec::new(), CODEBOOK_WORDS);
        for mixture in &manifest.mixtures {
            let shape = Shape::new(mixture, footprint);
            layers.push(Layer { shape, table, published: Vec::new(), banks: Vec::new() });
            table += mixture.experts.len() * JOB_WORDS;
        }
        let copies = (footprint.hardware.pins && footprint.caches.is_on_card())
            .then(|| platform::copy_queue(context))
            .flatten();
        let (banks, pinned, clock) = (Banks::new(footprint), BTreeMap::new(), Clock::default());
        Self { banks, pinned, clock, layers, jobs: Vec::new(), started: 0, copies }
    }

    pub fn products(&self) -> impl Iterator<Item = Product> {
        self.layers.iter().flat_map(|layer| layer.shape.products)
    }

    /// The control buffer has gone, and its tables with it.
    pub fn forget_tables(&mut self) {
        self.layers.iter_mut().for_each(|layer| layer.published.clear());
    }

    fn job(&self, footprint: &Footprint, layer: usize, expert: ExpertId, slot: SlotId) -> Job {
        let (bank, start) = self.banks.locate(slot);
        let planes = footprint.caches.offsets(layer, expert).map(|offset| (start + offset) as u32);
        Job { planes, bank: bank as u32, expert: expert.into(), ..Job::zeroed() }
    }
}

impl Machine {
    pub fn route(
        &mut self,
        routed: Routed,
        index: &Index,
        logits: Rows,
        swiglu: Option<[Rows; 2]>,
    ) {
        let Routed { mailbox, is_resident } = routed;
        if is_resident {
            self.publish(index, mailbox.layer);
        }
        let (mut launcher, experts) = self.launcher();
        let Layer { shape, table, .. } = &experts.layers[mailbox.layer];
        launcher.pick(shape, mailbox, logits, is_resident.then_some(*table), swiglu);
    }

    /// Runs a resident layer's experts, and sums any layer's outputs.
    pub fn combine(&mut self, routed: Routed, residual: Rows, x: Rows, scale: f32) {
        let (mut launcher, experts) = self.launcher();
        let Layer { shape, banks, .. } = &experts.layers[routed.mailbox.layer];
        for &bank in banks.iter().filter(|_| routed.is_resident) {
            let jobs = Jobs { first: 0, count: routed.mailbox.picks, bank };
            launcher.run_experts(shape, x, jobs, &experts.banks.list[bank as usize].group);
        }
        launcher.combine(shape, residual, scale);
    }

    /// Brings a resident layer's table up to date.
    fn publish(&mut self, index: &Index, layer: usize) {
        let (launcher, experts) = self.launcher();
        if index.slots_of(layer).eq(experts.layers[layer].published.iter().copied()) {
            return;
        }
        let job = |(slot, expert)| experts.job(launcher.footprint, layer, expert, slot);
        let jobs: Vec<_> = index.slots_of(layer).flatten().zip(0..).map(job).collect();
        let Layer { table, published, banks, .. } = &mut experts.layers[layer];
        launcher.stream.upload(&launcher.arena.control, 4 * *table, cast_slice(&jobs));
        *published = index.slots_of(layer).collect();
        *banks = jobs.iter().map(|job| job.bank).collect();
        banks.sort_unstable();
        banks.dedup();
    }
}

impl ExpertDevice for Machine {
    /// Each bank would need launches of its own, whether it has a hit or not.
    const RUNS_HITS: bool = false;
    /// A long chunk's wave must fill a large card from each of a few banks.
    const WAVE_EXPERTS: usize = 64;

    fn predict(&mut self, prediction: Prediction) -> bool {
        let (mut launcher, experts) = self.launcher();
        launcher.pick_early(&experts.layers[prediction.mailbox.layer].shape, prediction)
    }

    fn mail(&self) -> &[AtomicU32] {
        self.mail.words()
    }

    fn start(&mut self, _: usize) -> Result<()> {
        self.experts.started = self.stream.submit();
        self.stream.check()
    }

    /// The host spins only for a card's few tokens. An integrated GPU shares its power.
    fn has_ended(&mut self, awaited: Mailbox) -> Result<bool> {
        let Footprint { caches, hardware, .. } = &self.footprint;
        let spins = awaited.start < caches.mail_words(0) && hardware.card_bytes.is_some();
        self.stream.submit();
        let time = if spins { Duration::ZERO } else { PREFETCH_INTERVAL };
        let has_ended = self.stream.ends_within(self.experts.started, Some(time));
        self.stream.check().map(|()| has_ended)
    }

    fn fetch_mail(&mut self, words: Range<usize>) -> Result<()> {
        self.mail.download(&mut self.stream, words)
    }

    unsafe fn pin(&mut self, start: *mut u8, bytes: usize) {
        if self.experts.copies.is_some()
            // SAFETY: the memory outlives the device.
            && let Ok((buffer, lead_bytes)) = unsafe { banks::import(&self.stream.context, start, bytes) }
        {
            self.experts.pinned.insert(start.addr() - lead_bytes, buffer);
        }
    }

    unsafe fn upload(&mut self, slot: SlotId, offset: usize, bytes: &[u8]) -> Result<()> {
        let (Experts { copies, banks, pinned, .. }, address) =
            (&mut self.experts, bytes.as_ptr().addr());
        let (bank, start) = banks.locate(slot);
        let to = (&banks.list[bank].buffer, start + offset);
        let piece = pinned.range(..=address).next_back();
        match (copies, piece.filter(|&(first, from)| address < first + from.size() as usize)) {
            // SAFETY: a piece has whole slots. Buffers go only after `finish`, and the scheduler
            // keeps work off the slot.
            (Some(copies), Some((first, from))) => unsafe {
                copies.copy((from, address - first), to, bytes.len())
            },
            (None, _) => self.stream.upload(to.0, to.1, bytes),
            // The other queue may have an earlier or a later copy to this slot.
            (Some(copies), None) => {
                let last = copies.submit();
                copies.has_passed(last, true);
                self.stream.upload(to.0, to.1, bytes);
                self.stream.wait(self.stream.place());
            }
        }
        self.stream.check()
    }

    fn run(&mut self, wave @ &Wave { layer, x, .. }: &Wave) -> Result<()> {
        let ((mut launcher, experts), is_tiled) = (self.launcher(), x.count > FEW_TOKENS);
        let (control, layout) = (&launcher.arena.control, launcher.arena.layout);
        experts.clock.note_wave(layer, wave.is_first);
        experts.copies.iter().for_each(|copies| copies.hold_work(wave.after.0));
        experts.jobs.clear();
        for job in wave.jobs(if is_tiled { TILE } else { 1 }) {
            let start = job.places.start;
            let first = if is_tiled { start as u32 } else { wave.order()[start] };
            let place = experts.job(launcher.footprint, layer, job.expert, job.slot);
            experts.jobs.push(Job { first, count: job.places.len() as u32, ..place });
        }
        launcher.stream.upload(control, 4 * layout.jobs, cast_slice(&experts.jobs));
        let shape = &experts.layers[layer].shape;
        if wave.is_first && is_tiled {
            launcher.stream.upload(control, 4 * layout.sorted_picks, cast_slice(wave.order()));
            launcher.ready_for_experts(shape, x);
        }
        let mut first = 0;
        for same_bank in experts.jobs.chunk_by(|a, b| a.bank == b.bank) {
            let (count, bank) = (same_bank.len(), same_bank[0].bank);
            let group = &experts.banks.list[bank as usize].group;
            launcher.run_experts(shape, x, Jobs { first, count, bank }, group);
            first += count;
        }
        if is_tiled || !wave.is_last {
            self.stream.submit();
        }
        self.stream.check()
    }

    fn fence(&mut self, queue: Queue) -> Result<Fence> {
        let fence = match queue {
            Queue::Work => self.stream.place(),
            Queue::Copies => self.experts.copies.as_mut().map_or(0, |copies| copies.submit()),
        };
        self.stream.check().map(|()| Fence(fence))
    }

    /// That work has ended, or is followed by enough to keep the device busy, so the host waits.
    fn hold_copies(&mut self, work: Fence) -> Result<()> {
        self.has_passed(Queue::Work, work, self.experts.copies.is_some()).map(drop)
    }

    fn has_passed(&mut self, queue: Queue, Fence(fence): Fence, wait: bool) -> Result<bool> {
        let has_passed = match queue {
            Queue::Work => self.stream.ends_within(fence, (!wait).then_some(Duration::ZERO)),
            Queue::Copies => {
                self.experts.copies.as_ref().is_none_or(|it| it.has_passed(fence, wait))
            }
        };
        self.stream.check().map(|()| has_passed)
    }

    fn finish(&mut self) -> Result<()> {
        let copies = self.fence(Queue::Copies);
        copies.and_then(|fence| self.has_passed(Queue::Copies, fence, true))?;
        self.stream.finish()
    }

    /// Recording a layer takes wgpu about as long as running it takes a fast card.
    fn hold_work(&mut self) -> bool {
        self.stream.hold();
        true
    }

    fn overtake(&mut self, waves: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let held = self.stream.take_held();
        let outcome = waves(self);
        self.stream.resume(held);
        outcome
    }

    fn pass_time(&mut self) -> bool {
        self.experts.clock.pass_time(&mut self.stream)
    }
}
