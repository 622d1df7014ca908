//! What the scheduler asks of a back end.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use spillway_ops::{CpuShare, MatrixId, Norm, Result, Rows};
use spillway_store::{ExpertId, Lease, SlotId};

use crate::picks::Picks;

/// A device runs each queue in order. The two may overlap, or be one and the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Work,
    Copies,
}

/// A place in a queue. Later ones are no smaller, and the default has always been passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fence(pub u64);

/// Where one router's picks go in the [mail](ExpertDevice::mail).
#[derive(Clone, Copy, Debug)]
pub struct Mailbox {
    pub layer: usize,
    pub start: usize,
    pub picks: usize,
}

/// A router that runs a layer early, for one token, after any norm. It changes no scratch memory.
#[derive(Clone, Copy, Debug)]
pub struct Prediction {
    pub x: Rows,
    pub norm: Option<Norm>,
    pub router: MatrixId,
    pub mailbox: Mailbox,
}

/// Experts that run together. Pick `token * per_token + rank` is a token's choice of that rank.
pub struct Wave<'a> {
    pub layer: usize,
    pub x: Rows,
    /// The copies that must end first. Later work follows them too.
    pub after: Fence,
    /// Whether the layer has had no wave yet, and whether it will have no other.
    pub is_first: bool,
    pub is_last: bool,
    pub(crate) experts: &'a [(ExpertId, SlotId)],
    pub(crate) picks: &'a Picks,
}

/// An expert, and the places of some of its picks in [`Wave::order`].
pub struct Job {
    pub expert: ExpertId,
    pub slot: SlotId,
    pub places: Range<usize>,
}

impl Wave<'_> {
    /// All the layer's picks, sorted by expert. An expert's picks keep their order.
    pub fn order(&self) -> &[u32] {
        &self.picks.order
    }

    /// The jobs, of up to `most_picks` each, by rising slot.
    pub fn jobs(&self, most_picks: usize) -> impl Iterator<Item = Job> {
        self.experts.iter().flat_map(move |&(expert, slot)| {
            let Range { start, end } = self.picks.places(expert);
            let job = move |first| Job { expert, slot, places: first..end.min(first + most_picks) };
            (start..end).step_by(most_picks).map(job)
        })
    }
}

/// Misses of a card that the CPU computes where they lie.
pub struct CpuWave<'a> {
    pub layer: usize,
    pub x: Rows,
    pub experts: &'a [Lease],
    pub(crate) picks: &'a Picks,
}

impl CpuWave<'_> {
    pub fn picks(&self, expert: &Lease) -> &[u32] {
        &self.picks.order[self.picks.places(expert.expert())]
    }
}

/// A GPU, between the launch of a layer's router and the sum of its experts' outputs.
///
/// What is queued may start as late as the next call that waits or asks for it. A failure that
/// shows only later must last: every call that waits reports it from then on.
pub trait ExpertDevice {
    /// Whether a few tokens' hits run without the host in any layer, and not only in a resident one.
    const RUNS_HITS: bool;
    /// The most experts that are fetched for one wave.
    const WAVE_EXPERTS: usize;
    /// The most picks of one layer that the CPU computes.
    const CPU_PICKS: usize = 0;

    /// Queues a prediction, if it can.
    fn predict(&mut self, prediction: Prediction) -> bool;

    /// Host memory with a word for each pick, of [`crate::Caches::mail_words`].
    fn mail(&self) -> &[AtomicU32];

    /// Starts the work so far of a pass of `tokens`.
    fn start(&mut self, tokens: usize) -> Result<()>;

    /// Whether all that has been started has ended. It is asked while the host waits for picks, and
    /// may sleep for a moment first.
    fn has_ended(&mut self, awaited: Mailbox) -> Result<bool>;

    /// Copies some of the mail to the host, for a device whose picks have not come by themselves.
    fn fetch_mail(&mut self, _words: Range<usize>) -> Result<()> {
        Ok(())
    }

    /// Says that uploads will come from this host memory. They must work even if it cannot be pinned.
    ///
    /// # Safety
    /// The memory must be whole pages that stay mapped for as long as the device lives.
    unsafe fn pin(&mut self, start: *mut u8, bytes: usize);

    /// Queues a copy into a slot, from `offset` on.
    ///
    /// # Safety
    /// `bytes` must stay as they are until a later fence of the copies has been passed.
    unsafe fn upload(&mut self, slot: SlotId, offset: usize, bytes: &[u8]) -> Result<()>;

    /// The share that the CPU is to have of a card's misses. It has none unless it would give their
    /// outputs the same bits as [`Self::run`].
    fn cpu_share(&self, _layer: usize, _tokens: usize) -> CpuShare {
        CpuShare::None
    }

    /// Starts a layer's input on its way to the CPU, before any of its waves.
    fn send_to_cpu(&mut self, _x: Rows) {}

    /// Computes a wave on the CPU, and queues its outputs' way back. Gives the time of the arithmetic.
    fn run_on_cpu(&mut self, _wave: &CpuWave) -> Result<Duration> {
        unreachable!("the CPU has no share")
    }

    /// Queues the jobs of a wave.
    fn run(&mut self, wave: &Wave) -> Result<()>;

    /// The place after all that a queue has been given.
    fn fence(&mut self, queue: Queue) -> Result<Fence>;

    /// Holds later copies back until the work has passed a fence.
    fn hold_copies(&mut self, work: Fence) -> Result<()>;

    /// With `wait`, it has.
    fn has_passed(&mut self, queue: Queue, fence: Fence, wait: bool) -> Result<bool>;

    /// Waits for both queues.
    fn finish(&mut self) -> Result<()>;

    /// Keeps what is queued from now on from starting, if the device can and gains by it. The host
    /// then records the next layer while it would wait for this one's picks. A device that
    /// [runs hits](Self::RUNS_HITS) must not, since this layer's waves may evict the next one's.
    fn hold_work(&mut self) -> bool {
        false
    }

    /// Puts what `waves` queues before the work that is held, and lets that go, even if it fails.
    fn overtake(&mut self, waves: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        waves(self)
    }

    /// A few tokens wait for the disk. True if the device has spent a moment on something of its
    /// own, and wants to be asked again; otherwise the thread sleeps.
    fn pass_time(&mut self) -> bool {
        false
    }
}
