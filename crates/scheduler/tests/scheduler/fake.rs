//! A GPU whose two queues run as late as they may, or in a random order, and whose copies can fail.
//! Its kernels compute nothing: they note whether a slot holds the bytes of the expert that they expect.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use spillway_ops::{CpuShare, Error, Result, Rows};
use spillway_scheduler::{Caches, CpuWave, ExpertDevice, Fence, Mailbox, Prediction, Queue, Wave};
use spillway_store::{ExpertId, PARTS, SlotId};

pub const FEW_TOKENS: usize = 2;
const MAIL_WORDS: usize = 1024;

/// `[layer][expert]`, as the files have them.
pub type Parts = Vec<Vec<[Vec<u8>; PARTS]>>;

enum Command {
    Copy {
        to: usize,
        from: *const [u8],
    },
    Route(Mailbox, Vec<ExpertId>),
    Job {
        layer: usize,
        expert: ExpertId,
        slot: SlotId,
        picks: Vec<u32>,
    },
    Mark,
    /// Waits for a fence of the other queue.
    Follow(Fence),
}

#[derive(Default)]
struct Commands {
    queued: VecDeque<Command>,
    marked: Fence,
    passed: Fence,
}

/// How the fake behaves. Chances are out of a hundred.
#[derive(Clone, Copy, Debug, Default)]
pub struct Habits {
    /// That it runs another command whenever it is called.
    pub eagerness: u8,
    /// That it refuses a copy at once, and that it loses one and says so at the next wait.
    pub refusals: u8,
    pub losses: u8,
    /// The CPU's share, if it has one, and what it says that an expert takes it.
    pub share: Option<CpuShare>,
    pub cpu_time: Duration,
}

/// What the fake has done.
#[derive(Debug, Default)]
pub struct Log {
    /// For each layer and pick, the experts that it has gone through.
    pub outputs: HashMap<(usize, u32), Vec<ExpertId>>,
    /// Jobs that found other bytes in their slot.
    pub wrong_jobs: usize,
    /// The experts that the CPU has computed.
    pub computed: usize,
    /// Copies that ran while a job was still queued.
    pub overlapped: usize,
}

pub struct Fake<const RUNS_HITS: bool> {
    pub habits: Habits,
    pub log: Log,
    /// What a prediction will name, for each layer.
    pub predictions: Vec<Vec<ExpertId>>,
    pub is_lost: bool,
    random: fastrand::Rng,
    caches: Caches,
    parts: Parts,
    /// The card's slots, or else the host's.
    card: Vec<u8>,
    host: *const u8,
    pinned: Vec<std::ops::Range<usize>>,
    queues: [Commands; 2],
    held: Option<Vec<Command>>,
    mail: Vec<AtomicU32>,
    /// The picks that the CPU may still take of the input that it was sent.
    cpu_room: usize,
}

impl<const RUNS_HITS: bool> Fake<RUNS_HITS> {
    pub fn new(seed: u64, habits: Habits, caches: Caches, parts: Parts, host: *const u8) -> Self {
        Self {
            habits,
            log: Log::default(),
            predictions: Vec::new(),
            is_lost: false,
            random: fastrand::Rng::with_seed(seed),
            card: vec![0; caches.slots.bytes(usize::MAX)],
            caches,
            parts,
            host,
            pinned: Vec::new(),
            queues: Default::default(),
            held: None,
            cpu_room: 0,
            mail: (0..MAIL_WORDS).map(|_| AtomicU32::new(0)).collect(),
        }
    }

    /// Queues a router, and the jobs of its picks that the device finds in `table`.
    pub fn route(&mut self, mailbox: Mailbox, picks: &[ExpertId], table: &[Option<SlotId>]) {
        let layer = mailbox.layer;
        self.push(Queue::Work, Command::Route(mailbox, picks.to_vec()));
        for (&expert, pick) in picks.iter().zip(0..) {
            if let Some(&Some(slot)) = table.get(usize::from(expert)) {
                self.push(Queue::Work, Command::Job { layer, expert, slot, picks: vec![pick] });
            }
        }
    }

    fn happens(&mut self, chance: u8) -> bool {
        self.random.u8(..100) < chance
    }

    fn push(&mut self, queue: Queue, command: Command) {
        match &mut self.held {
            Some(held) => held.push(command),
            None => self.queues[queue as usize].queued.push_back(command),
        }
        self.run_some();
    }

    fn run_some(&mut self) {
        while self.happens(self.habits.eagerness) {
            let queue = self.random.usize(..2);
            self.step(queue);
        }
    }

    /// Runs `queue`, and of the other only what that needs, until `is_done`.
    fn run_until(&mut self, queue: Queue, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        while !is_done(self) {
            assert!(self.step(queue as usize) || self.step(1 - queue as usize), "a wait for ever");
        }
        if self.is_lost { Err(Error::Device("lost".into())) } else { Ok(()) }
    }

    fn step(&mut self, queue: usize) -> bool {
        let other = self.queues[1 - queue].passed;
        let can_run = |it: &mut Command| !matches!(it, Command::Follow(fence) if *fence > other);
        let Some(command) = self.queues[queue].queued.pop_front_if(can_run) else { return false };
        match command {
            Command::Copy { .. } if self.happens(self.habits.losses) => self.is_lost = true,
            Command::Copy { to, from } => {
                // SAFETY: the scheduler outlives the fake, so the memory is mapped.
                self.card[to..][..from.len()].copy_from_slice(unsafe { &*from });
                let mut work = self.queues[Queue::Work as usize].queued.iter();
                self.log.overlapped +=
                    usize::from(work.any(|it| matches!(it, Command::Job { .. })));
            }
            Command::Route(mailbox, picks) => {
                let words = self.mail[mailbox.start..][..mailbox.picks].iter();
                words.zip(picks).for_each(|(word, pick)| word.store(pick.into(), Relaxed));
            }
            Command::Job { layer, expert, slot, picks } => {
                let range = self.caches.slots.range(slot);
                let start = if self.caches.is_on_card() { self.card.as_ptr() } else { self.host };
                // SAFETY: the slot is the card's, or in the host's store, which outlives the fake.
                let bytes =
                    unsafe { std::slice::from_raw_parts(start.add(range.start), range.len()) };
                let offsets = self.caches.offsets(layer, expert);
                self.compute(layer, expert, &picks, offsets.map(|offset| &bytes[offset..]));
            }
            Command::Mark => self.queues[queue].passed.0 += 1,
            Command::Follow(_) => {}
        }
        true
    }

    fn compute(&mut self, layer: usize, expert: ExpertId, picks: &[u32], found: [&[u8]; PARTS]) {
        let mut both = found.iter().zip(&self.parts[layer][usize::from(expert)]);
        self.log.wrong_jobs += usize::from(!both.all(|(found, part)| found.starts_with(part)));
        for &pick in picks {
            self.log.outputs.entry((layer, pick)).or_default().push(expert);
        }
    }
}

impl<const RUNS_HITS: bool> ExpertDevice for Fake<RUNS_HITS> {
    const RUNS_HITS: bool = RUNS_HITS;
    const WAVE_EXPERTS: usize = 3;
    const CPU_PICKS: usize = 100;

    fn predict(&mut self, Prediction { mailbox, .. }: Prediction) -> bool {
        self.route(mailbox, &self.predictions[mailbox.layer].clone(), &[]);
        true
    }

    fn mail(&self) -> &[AtomicU32] {
        &self.mail
    }

    fn start(&mut self, _: usize) -> Result<()> {
        self.run_until(Queue::Work, |_| true)
    }

    /// Runs some more commands, of the copies only if the work must wait for them.
    fn has_ended(&mut self, awaited: Mailbox) -> Result<bool> {
        let mut has_run = true;
        while has_run && self.mail[awaited.start].load(Relaxed) == u32::MAX && self.happens(95) {
            has_run = self.step(Queue::Work as usize) || self.step(Queue::Copies as usize);
        }
        self.run_until(Queue::Work, |_| true).map(|()| !has_run)
    }

    unsafe fn pin(&mut self, start: *mut u8, bytes: usize) {
        self.pinned.push(start.addr()..start.addr() + bytes);
    }

    unsafe fn upload(&mut self, slot: SlotId, offset: usize, bytes: &[u8]) -> Result<()> {
        let (slot, start) = (self.caches.slots.range(slot), bytes.as_ptr().addr());
        assert!(offset + bytes.len() <= slot.len(), "the slot is too small");
        assert!(self.pinned.iter().any(|it| it.start <= start && start + bytes.len() <= it.end));
        if self.happens(self.habits.refusals) {
            return Err(Error::Device("refused".into()));
        }
        self.push(Queue::Copies, Command::Copy { to: slot.start + offset, from: bytes });
        Ok(())
    }

    fn cpu_share(&self, _: usize, _: usize) -> CpuShare {
        self.habits.share.unwrap_or(CpuShare::None)
    }

    fn send_to_cpu(&mut self, _: Rows) {
        self.cpu_room = Self::CPU_PICKS;
    }

    fn run_on_cpu(&mut self, wave: &CpuWave) -> Result<Duration> {
        for lease in wave.experts {
            let picks = wave.picks(lease);
            self.cpu_room = self.cpu_room.checked_sub(picks.len()).expect("room for the picks");
            self.compute(wave.layer, lease.expert(), picks, lease.parts());
        }
        self.log.computed += wave.experts.len();
        Ok(self.habits.cpu_time * wave.experts.len() as u32)
    }

    fn run(&mut self, wave: &Wave) -> Result<()> {
        self.push(Queue::Work, Command::Follow(wave.after));
        for job in wave.jobs(4) {
            let (layer, picks) = (wave.layer, wave.order()[job.places].to_vec());
            self.push(
                Queue::Work,
                Command::Job { layer, expert: job.expert, slot: job.slot, picks },
            );
        }
        Ok(())
    }

    fn fence(&mut self, queue: Queue) -> Result<Fence> {
        self.queues[queue as usize].marked.0 += 1;
        self.push(queue, Command::Mark);
        Ok(self.queues[queue as usize].marked)
    }

    fn hold_copies(&mut self, work: Fence) -> Result<()> {
        self.push(Queue::Copies, Command::Follow(work));
        Ok(())
    }

    fn has_passed(&mut self, queue: Queue, fence: Fence, wait: bool) -> Result<bool> {
        let has_passed = |fake: &Self| fake.queues[queue as usize].passed >= fence;
        self.run_some();
        self.run_until(queue, |fake| !wait || has_passed(fake)).map(|()| has_passed(self))
    }

    /// One that runs hits by itself would read its table too early.
    fn hold_work(&mut self) -> bool {
        self.held = (!RUNS_HITS && self.random.bool()).then(Vec::new);
        self.held.is_some()
    }

    fn overtake(&mut self, waves: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let held = self.held.take().expect("work is held");
        let outcome = waves(self);
        held.into_iter().for_each(|command| self.push(Queue::Work, command));
        outcome
    }

    fn finish(&mut self) -> Result<()> {
        let queue = if self.random.bool() { Queue::Work } else { Queue::Copies };
        self.run_until(queue, |fake| fake.queues.iter().all(|it| it.queued.is_empty()))
    }
}
