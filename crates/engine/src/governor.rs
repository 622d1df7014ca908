//! The governor. While other programs need the memory, part of the budget is withheld from the
//! expert cache. What is cached never changes a result.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use spillway_ops::{Costs, Shares};

use crate::Result;
use crate::machine::{self, Machine, Pressure};

/// Between two looks at the machine's memory.
pub const PERIOD: Duration = Duration::from_millis(250);
/// The cache grows back only into memory that has been free for so many looks: ten seconds, which
/// spans the gap between two steps of a build.
const CALM_LOOKS: usize = 40;
/// Free memory wavers by less than this.
const STEP_BYTES: u64 = 64 << 20;

/// An eighth of the machine is kept free, within these bounds.
const LEAST_SPARE_BYTES: u64 = 256 << 20;
const MOST_SPARE_BYTES: u64 = 4 << 30;
/// And at most this share of what was free at the start, since an automatic budget leaves 40%.
const SPARE_PERCENT: u64 = 30;

/// The longest chunk whose scratch is taken although the cache has nothing left to give for it.
const STARVED_CHUNK_TOKENS: usize = 256;

/// What the governor's thread and the engine's share.
#[derive(Default)]
pub struct Ration {
    withheld_bytes: AtomicU64,
    /// What the current pass leaves for the cache when nothing is withheld.
    room_bytes: AtomicU64,
    is_released: AtomicBool,
    /// Set if there is a governor.
    idle_release: OnceLock<Option<Duration>>,
}

impl Ration {
    /// Says that there is a governor, and after how long without work the cache is given back.
    pub fn govern(&self, idle_release: Option<Duration>) {
        self.idle_release.get_or_init(|| idle_release);
    }

    pub fn is_governed(&self) -> bool {
        self.idle_release.get().is_some()
    }

    pub fn withheld_bytes(&self) -> u64 {
        if self.is_released.load(Relaxed) { u64::MAX } else { self.withheld_bytes.load(Relaxed) }
    }

    pub fn withheld_of_room(&self) -> u64 {
        self.withheld_bytes().min(self.room_bytes.load(Relaxed))
    }

    /// The slots in so much room. The cache keeps those that a pass cannot do without.
    pub fn slots(&self, room_bytes: u64, costs: &Costs) -> usize {
        let slots = |bytes: u64| (bytes / costs.slot_bytes) as usize;
        slots(room_bytes.saturating_sub(self.withheld_bytes()))
            .max(slots(room_bytes).min(costs.minimum_slots))
    }

    /// The most slots that the cache may keep in the middle of a pass.
    pub fn most_slots(&self, costs: &Costs) -> usize {
        match self.withheld_bytes() {
            0 => usize::MAX,
            _ => self.slots(self.room_bytes.load(Relaxed), costs),
        }
    }

    /// Whether a chunk's scratch comes out of the cache, and not out of what is withheld.
    pub fn affords(&self, shares: Shares, costs: &Costs) -> bool {
        self.withheld_bytes() == 0
            || shares.slots > costs.minimum_slots
            || shares.tokens <= STARVED_CHUNK_TOKENS
    }

    pub fn set_room(&self, bytes: u64) {
        self.room_bytes.store(bytes, Relaxed);
    }

    /// How long there has been nothing to do.
    pub fn set_idle(&self, time: Option<Duration>) {
        let patience = self.idle_release.get().copied().flatten();
        self.is_released.store(patience.is_some() && time >= patience, Relaxed);
    }
}

/// The machine at one moment.
#[derive(Clone, Copy)]
struct Look {
    machine: Machine,
    resident_bytes: u64,
    pressure: Pressure,
}

impl Look {
    fn now() -> Self {
        let (resident_bytes, pressure) = (machine::resident_bytes(), machine::pressure());
        Self { machine: Machine::detect(), resident_bytes, pressure }
    }

    /// What the process could have. Its own growing and shrinking do not change this.
    fn reach_bytes(&self) -> u64 {
        self.resident_bytes + self.machine.free_bytes
    }
}

/// From looks at the machine to the bytes that are withheld.
struct Rule {
    budget_bytes: u64,
    spare_bytes: u64,
    recent: VecDeque<u64>,
}

impl Rule {
    fn new(budget_bytes: u64, first: Look) -> Self {
        let spare_bytes = (first.machine.total_bytes / 8)
            .min(first.reach_bytes() / 100 * SPARE_PERCENT)
            .clamp(LEAST_SPARE_BYTES, MOST_SPARE_BYTES);
        Self { budget_bytes, spare_bytes, recent: VecDeque::with_capacity(CALM_LOOKS) }
    }

    fn withheld_bytes(&mut self, look: Look, room_bytes: u64) -> u64 {
        let short_bytes = (self.budget_bytes + self.spare_bytes).saturating_sub(look.reach_bytes());
        let asked_bytes = match look.pressure {
            Pressure::Normal => 0,
            Pressure::Raised => room_bytes / 2,
            Pressure::Critical => room_bytes,
        };
        if self.recent.len() == CALM_LOOKS {
            self.recent.pop_front();
        }
        self.recent.push_back(short_bytes.max(asked_bytes).next_multiple_of(STEP_BYTES));
        self.recent.iter().copied().fold(0, u64::max)
    }
}

/// Starts the governor's thread, which ends with the ration.
pub fn start(ration: &Arc<Ration>, budget_bytes: u64) -> Result<()> {
    let (ration, mut rule) = (Arc::downgrade(ration), Rule::new(budget_bytes, Look::now()));
    let watch = move || {
        while let Some(ration) = ration.upgrade() {
            let bytes = rule.withheld_bytes(Look::now(), ration.room_bytes.load(Relaxed));
            ration.withheld_bytes.store(bytes, Relaxed);
            std::thread::sleep(PERIOD);
        }
    };
    let thread = std::thread::Builder::new().name("governor".into()).spawn(watch);
    Ok(thread.map(drop).map_err(spillway_store::Error::Thread)?)
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;

    use super::*;
    use crate::{Backend, Event, Model, Options, Prompt, Sampling, Size};

    const GIB: u64 = 1 << 30;

    fn look(resident: u64, free: u64, pressure: Pressure) -> Look {
        let machine = Machine { total_bytes: 16 * GIB, free_bytes: free * GIB };
        Look { machine, resident_bytes: resident * GIB, pressure }
    }

    #[test]
    fn memory_is_given_at_once_and_taken_back_only_after_a_calm() {
        let mut rule = Rule::new(6 * GIB, look(1, 9, Pressure::Normal));
        let mut withheld = |look| rule.withheld_bytes(look, 4 * GIB) / GIB;
        assert_eq!(withheld(look(6, 4, Pressure::Normal)), 0);
        assert_eq!(withheld(look(6, 1, Pressure::Normal)), 1);
        // Having given it up, the process is not fooled by the memory that this freed.
        assert!((0..100).all(|_| withheld(look(5, 2, Pressure::Normal)) == 1));
        assert!((1..CALM_LOOKS).all(|_| withheld(look(5, 5, Pressure::Normal)) == 1));
        assert_eq!(withheld(look(5, 5, Pressure::Normal)), 0);
        assert_eq!(withheld(look(6, 4, Pressure::Raised)), 2);
        assert_eq!(withheld(look(6, 4, Pressure::Critical)), 4);
    }

    #[test]
    fn on_a_mac_our_own_buffers_are_not_taken_for_another_programs() {
        use crate::machine::darwin::tests::{Pages, ROOMY};
        // So many gibibytes have gone from cached files to programs, and so many of them are ours.
        let look = |taken: u64, ours: u64| {
            let pages = Pages { file_backed: ROOMY.file_backed - (taken << 16), ..ROOMY };
            let machine = Machine { total_bytes: 64 * GIB, free_bytes: pages.free_bytes() };
            Look { machine, resident_bytes: ours * GIB, pressure: Pressure::Normal }
        };
        let mut rule = Rule::new(13 * GIB, look(0, 0));
        assert_eq!(rule.withheld_bytes(look(13, 13), 10 * GIB), 0);
        assert_eq!(rule.withheld_bytes(look(13, 1), 10 * GIB) / GIB, 6);
    }

    #[test]
    fn an_automatic_budget_starts_whole_on_a_busy_machine() {
        let first = look(1, 2, Pressure::Normal);
        assert_eq!(Rule::new(3 * GIB / 100 * 60, first).withheld_bytes(first, GIB), 0);
    }

    #[test]
    fn an_answer_does_not_depend_on_what_is_withheld_or_when() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/models/qwen35/q8_0.gguf");
        let (memory, context) = (Some(Size::Bytes(200 << 20)), Some(700));
        let options = Options { backend: Backend::Cpu, memory, context, ..Options::default() };
        let model = Model::open(path).unwrap();
        let prompt = Prompt::from_tokens((0..600).map(|at| at * 7 % 256).collect());
        let sampling = Sampling { seed: Some(1), max_tokens: Some(30), ..Sampling::default() };
        let answer = |is_harassed: bool| {
            let mut session = model.plan(&options).unwrap().load(|_, _| {}).unwrap();
            session.memory_mut().govern(None);
            let (arena, mut random) = (session.arena().clone(), fastrand::Rng::with_seed(1));
            // Events come after each layer of the prompt, and after each token.
            let harass = |_: Event| {
                let kept_bytes = random.u64(..arena.experts as u64 / 2) * arena.costs.slot_bytes;
                let bytes = arena.ration.room_bytes.load(Relaxed).saturating_sub(kept_bytes);
                arena.ration.withheld_bytes.store(if is_harassed { bytes } else { 0 }, Relaxed);
                ControlFlow::Continue(())
            };
            let answer = session.generate(&prompt, &sampling, harass).unwrap();
            (answer.tokens, session.logits().to_vec(), answer.stats.expert_misses)
        };
        let (calm, harassed) = (answer(false), answer(true));
        assert!(calm.0 == harassed.0 && calm.1 == harassed.1);
        assert!(harassed.2 > calm.2 + 20, "{} and {}", calm.2, harassed.2);
    }
}
