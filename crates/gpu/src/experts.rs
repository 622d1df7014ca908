//! The device as the expert scheduler sees it.
//!
//! wgpu has one queue, so copies and work take turns in it, and a fence is a submission.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use bytemuck::{Zeroable, cast_slice};
use spillway_ops::{Manifest, Result, Rows};
use spillway_scheduler::{ExpertDevice, Fence, Mailbox, Prediction, Queue, Scheduler, Wave};
use spillway_store::{ExpertId, Index, SlotId};
use wgpu::Buffer;

use crate::banks::{self, Banks};
use crate::clock::Clock;
use crate::decoders::{CODEBOOK_WORDS, Product};
use crate::footprint::Footprint;
use crate::kernels::experts::{JOB_WORDS, Job, Jobs, Shape};
use crate::kernels::product::{FEW_TOKENS, TILE};
use crate::machine::Machine;
use crate::stream::Serial;

/// How often a prefetch is kept going while the host waits for the device.
const PREFETCH_INTERVAL: Duration = Duration::from_micros(500);

struct Layer {
    shape: Shape,
    /// Where a job for each of its experts starts in the control buffer, in words.
    table: usize,
    /// The slots that those jobs name, and their banks.
    published: Vec<Option<SlotId>>,
    banks: Vec<u32>,
}

pub struct Experts {
    pub banks: Banks,
    /// Host memory that the device can copy from, by its address.
    pinned: BTreeMap<usize, Buffer>,
    pub clock: Clock,
    layers: Vec<Layer>,
    /// The layer that was routed last, and whether it is resident.
    routed: (usize, bool),
    jobs: Vec<Job>,
    /// The submission with the last router, and whether copies have been queued since the last wave.
    started: Serial,
    has_copies: bool,
}

impl Experts {
    pub fn new(manifest: &Manifest, footprint: &Footprint) -> Self {
        let (mut layers, mut table) = (Vec::new(), CODEBOOK_WORDS);
        for mixture in &manifest.mixtures {
            let shape = Shape::new(mixture, footprint);
            layers.push(Layer { shape, table, published: Vec::new(), banks: Vec::new() });
            table += mixture.experts.len() * JOB_WORDS;
        }
        let (banks, pinned, clock) = (Banks::new(footprint), BTreeMap::new(), Clock::default());
        Self {
            banks,
            pinned,
            clock,
            layers,
            routed: (0, false),
            jobs: Vec::new(),
            started: 0,
            has_copies: false,
        }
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
        scheduler: &mut Scheduler,
        (layer, logits): (usize, Rows),
        swiglu: Option<[Rows; 2]>,
    ) {
        let (mailbox, is_resident) = scheduler.route(self, layer, logits.count);
        if is_resident {
            self.publish(scheduler.index(), layer);
        }
        let (mut launcher, experts) = self.launcher();
        experts.routed = (layer, is_resident);
        let Layer { shape, table, .. } = &experts.layers[layer];
        launcher.pick(shape, mailbox, logits, is_resident.then_some(*table), swiglu);
    }

    pub fn mix(
        &mut self,
        scheduler: &mut Scheduler,
        (residual, x, scale): (Rows, Rows, f32),
    ) -> Result<()> {
        scheduler.mix(self, x)?;
        let (mut launcher, Experts { layers, banks: all, routed, .. }) = self.launcher();
        let Layer { shape, banks, .. } = &layers[routed.0];
        for &bank in banks.iter().filter(|_| routed.1) {
            let jobs = Jobs { first: 0, count: x.count * shape.per_token, bank };
            launcher.run_experts(shape, x, jobs, &all.list[bank as usize].group);
        }
        launcher.combine(shape, residual, scale);
        self.stream.check()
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
    const FEW_TOKENS: usize = FEW_TOKENS;
    /// Each bank would need launches of its own, whether it has a hit or not.
    const RUNS_HITS: bool = false;
    /// Nothing is copied while a wave runs, so the larger it is, the better it fills a card.
    const WAVE_EXPERTS: usize = 256;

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
        let Footprint { mailboxes, hardware, .. } = &self.footprint;
        let spins = awaited.start < mailboxes.words(0) && hardware.card_bytes.is_some();
        self.stream.submit();
        let time = if spins { Duration::ZERO } else { PREFETCH_INTERVAL };
        let has_ended = self.stream.ends_within(self.experts.started, Some(time));
        self.stream.check().map(|()| has_ended)
    }

    fn fetch_mail(&mut self, words: Range<usize>) -> Result<()> {
        self.mail.download(&mut self.stream, words)
    }

    unsafe fn pin(&mut self, start: *mut u8, bytes: usize) {
        if self.footprint.hardware.pins
            // SAFETY: the memory outlives the device.
            && let Ok((buffer, lead_bytes)) = unsafe { banks::import(&self.stream.context, start, bytes) }
        {
            self.experts.pinned.insert(start.addr() - lead_bytes, buffer);
        }
    }

    unsafe fn upload(&mut self, slot: SlotId, offset: usize, bytes: &[u8]) -> Result<()> {
        let (bank, start) = self.experts.banks.locate(slot);
        let (to, address) = (&self.experts.banks.list[bank].buffer, bytes.as_ptr().addr());
        self.experts.has_copies = true;
        // The device copies whole words only.
        let length = bytes.len().next_multiple_of(4);
        match self.experts.pinned.range(..=address).next_back() {
            Some((first, from))
                if address % 4 == 0 && address + length <= first + from.size() as usize =>
            {
                self.stream.copy((from, address - first), (to, start + offset), length);
            }
            _ => self.stream.upload(to, start + offset, bytes),
        }
        self.stream.check()
    }

    fn run(&mut self, wave @ &Wave { layer, x, .. }: &Wave) -> Result<()> {
        let ((mut launcher, experts), is_tiled) = (self.launcher(), x.count > FEW_TOKENS);
        let (control, layout) = (&launcher.arena.control, launcher.arena.layout);
        experts.clock.note_wave(layer, wave.is_first);
        experts.jobs.clear();
        for job in wave.jobs(if is_tiled { TILE } else { 1 }) {
            let start = job.places.start;
            let first = if is_tiled { start as u32 } else { wave.order()[start] };
            let place = experts.job(launcher.footprint, layer, job.expert, job.slot);
            experts.jobs.push(Job { first, count: job.places.len() as u32, ..place });
        }
        launcher.stream.upload(control, 4 * layout.jobs, cast_slice(&experts.jobs));
        let shape = &experts.layers[layer].shape;
        // The copies go on while the host records the work that follows them.
        if std::mem::take(&mut experts.has_copies) {
            launcher.stream.submit();
        }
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

    fn fence(&mut self, _: Queue) -> Result<Fence> {
        Ok(Fence(self.stream.place()))
    }

    fn hold_copies(&mut self, _: Fence) -> Result<()> {
        Ok(())
    }

    fn has_passed(&mut self, _: Queue, fence: Fence) -> Result<bool> {
        let has_ended = self.stream.ends_within(fence.0, Some(Duration::ZERO));
        self.stream.check().map(|()| has_ended)
    }

    fn wait(&mut self, _: Queue, fence: Fence) -> Result<()> {
        self.stream.wait(fence.0);
        self.stream.check()
    }

    fn finish(&mut self) -> Result<()> {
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
