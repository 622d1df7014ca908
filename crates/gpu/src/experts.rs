//! The device as the expert scheduler sees it.
//!
//! A fence of the work is a submission. Copies have a queue of their own where the platform has one
//! and can pin host memory. Otherwise they go through the stream, which is done with their bytes at once.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use bytemuck::{Zeroable, cast_slice};
use spillway_ops::{Result, Rows};
use spillway_scheduler::{ExpertDevice, Fence, Mailbox, Prediction, Queue, Routed, Wave};
use spillway_store::{ExpertId, Index, SlotId};

use crate::banks::{self, Banks};
use crate::clock::Clock;
use crate::context::Context;
use crate::decoders::CODEBOOK_WORDS;
use crate::driver::{Buffer, Serial};
use crate::footprint::Footprint;
use crate::kernels::experts::{JOB_WORDS, Job, Jobs};
use crate::kernels::product::Kind;
use crate::machine::Machine;
use crate::platform::{self, CopyQueue};
use crate::stream::Common;

/// How often a prefetch is kept going while the host waits for the device.
const PREFETCH_INTERVAL: Duration = Duration::from_micros(250);

/// A job for each of a resident layer's experts, in the control buffer.
#[derive(Clone, Default)]
struct Table {
    slots: Vec<Option<SlotId>>,
    banks: Vec<u32>,
}

pub struct Experts {
    // First, so that the copies end before their buffers go.
    copies: Option<Box<dyn CopyQueue>>,
    pub banks: Banks,
    /// Host memory that the device can copy from, by its address.
    pinned: BTreeMap<usize, Buffer>,
    clock: Clock,
    tables: Vec<Table>,
    /// The submission with the last router.
    started: Serial,
}

impl Experts {
    pub fn new(context: &Context, footprint: &Footprint) -> Self {
        let has_copies = footprint.hardware.pins && footprint.caches.is_on_card();
        Self {
            copies: has_copies.then(|| platform::copy_queue(&context.driver)).flatten(),
            banks: Banks::new(footprint),
            pinned: BTreeMap::new(),
            clock: Clock::default(),
            tables: vec![Table::default(); footprint.mixtures.len()],
            started: 0,
        }
    }

    /// The control buffer has gone, and its tables with it.
    pub fn forget_tables(&mut self) {
        self.tables.fill(Table::default());
    }

    fn jobs(&self, numbers: Range<usize>, bank: u32) -> Jobs<'_> {
        Jobs { numbers, bank, weights: &self.banks.list[bank as usize].group }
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
        let table = routed.is_resident.then(|| self.publish(index, routed.mailbox.layer));
        self.launcher().0.pick(routed.mailbox, logits, table, swiglu);
    }

    /// Runs a resident layer's experts. With `is_beside` they need not wait for the last launch.
    pub fn run_resident(
        &mut self,
        Mailbox { layer, picks, .. }: Mailbox,
        x: Rows,
        mut is_beside: bool,
    ) {
        let (mut launcher, experts) = self.launcher();
        if launcher.kind_of_experts(layer, x) == Kind::Few {
            launcher.stream.beside(std::mem::take(&mut is_beside));
            launcher.ready_for_experts(layer, x);
            launcher.stream.beside(true);
            launcher.sort_picks(picks);
        }
        let jobs = experts.tables[layer].banks.iter().map(|&bank| experts.jobs(0..picks, bank));
        launcher.run_experts(layer, x, &Vec::from_iter(jobs), is_beside);
    }

    /// Brings a resident layer's table up to date, and gives its first word.
    fn publish(&mut self, index: &Index, layer: usize) -> usize {
        let (launcher, experts) = self.launcher();
        let before = (0..layer).map(|layer| index.layout().experts_in(layer));
        let start = CODEBOOK_WORDS + JOB_WORDS * before.sum::<usize>();
        if index.slots_of(layer).ne(experts.tables[layer].slots.iter().copied()) {
            let job = |(slot, expert)| experts.job(launcher.footprint, layer, expert, slot);
            let jobs: Vec<_> = index.slots_of(layer).flatten().zip(0..).map(job).collect();
            launcher.stream.deliver(Common::Control, start, cast_slice(&jobs));
            let banks = Vec::from_iter(BTreeSet::from_iter(jobs.iter().map(|job| job.bank)));
            experts.tables[layer] = Table { slots: index.slots_of(layer).collect(), banks };
        }
        start
    }
}

impl ExpertDevice for Machine {
    /// Each bank would need launches of its own, whether it has a hit or not.
    const RUNS_HITS: bool = false;
    /// A long chunk's wave must fill a large card from each of a few banks.
    const WAVE_EXPERTS: usize = 64;

    fn predict(&mut self, prediction: Prediction) -> bool {
        self.launcher().0.pick_early(prediction)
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
        match (copies, piece.filter(|&(first, from)| address < first + from.bytes())) {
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
        let (mut launcher, experts) = self.launcher();
        let (layout, kind) = (launcher.arena.layout, launcher.kind_of_experts(layer, x));
        let is_sorted = kind != Kind::Single;
        experts.clock.note_wave(layer, wave.is_first);
        experts.copies.iter().for_each(|copies| copies.hold_work(wave.after.0));
        let jobs = Vec::from_iter(wave.jobs(kind.tokens()).map(|job| Job {
            first: if is_sorted { job.places.start as u32 } else { wave.order()[job.places.start] },
            count: job.places.len() as u32,
            ..experts.job(launcher.footprint, layer, job.expert, job.slot)
        }));
        launcher.stream.deliver(Common::Control, layout.jobs, cast_slice(&jobs));
        if wave.is_first && is_sorted {
            launcher.stream.deliver(Common::Control, layout.sorted_picks, cast_slice(wave.order()));
            launcher.ready_for_experts(layer, x);
        }
        let mut end = 0;
        let by_bank = jobs.chunk_by(|a, b| a.bank == b.bank).map(|same_bank| {
            end += same_bank.len();
            experts.jobs(end - same_bank.len()..end, same_bank[0].bank)
        });
        launcher.run_experts(layer, x, &Vec::from_iter(by_bank), false);
        if kind == Kind::Tiled || !wave.is_last {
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

    /// Preparing a layer's launches takes the host a good part of the time that a fast card runs them.
    fn hold_work(&mut self) -> bool {
        self.stream.hold();
        true
    }

    fn overtake(&mut self, waves: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let held = self.stream.take_held().expect("work is held");
        let outcome = waves(self);
        self.stream.resume(held);
        outcome
    }

    fn pass_time(&mut self) -> bool {
        self.experts.clock.pass_time(&mut self.stream)
    }
}
