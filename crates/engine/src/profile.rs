//! Where the time of passes goes, measured around a back end's operations.

use std::time::Instant;

use spillway_models::Pass;
use spillway_ops::{
    Attention, Backend, Error, Manifest, MixtureId, Operation, Operations, Result, Rows, State,
};
use spillway_store::Counters;

/// The work of some passes, by phase. A device is waited for after every operation, so a GPU is
/// slower while it is profiled.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// Passes that read a prompt.
    pub prefill: Phases,
    /// Passes of one token for each answer, and of its drafts.
    pub decode: Phases,
}

impl Profile {
    pub(crate) fn of(&mut self, pass: Pass) -> &mut Phases {
        if pass.runs.iter().any(|run| run.tokens > 1 + run.tentative) {
            &mut self.prefill
        } else {
            &mut self.decode
        }
    }
}

/// The phases of a pass.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Phases {
    /// The tokens that went through them.
    pub tokens: usize,
    /// The layers' resident matrices, with the routers and the shared experts.
    pub dense: Phase,
    /// Attention over the keys and values.
    pub attention: Phase,
    /// The recurrence of gated delta layers.
    pub recurrence: Phase,
    /// Picking experts, prefetching them, and starting their reads.
    pub routing: Phase,
    /// Waiting for the disk. Its bytes are left to [`crate::Stats`], since reads overlap the rest.
    pub disk_wait: Phase,
    /// The routed experts' products.
    pub experts: Phase,
    /// The output head.
    pub head: Phase,
    /// Norms, activations and copies.
    pub other: Phase,
}

impl Phases {
    /// Each phase with its name, for people.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, Phase)> + use<> {
        [
            ("dense", self.dense),
            ("attention", self.attention),
            ("recurrence", self.recurrence),
            ("routing", self.routing),
            ("disk wait", self.disk_wait),
            ("experts", self.experts),
            ("head", self.head),
            ("other", self.other),
        ]
        .into_iter()
    }
}

/// What one phase took, and the least that it had to do.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Phase {
    /// Wall-clock time.
    pub seconds: f64,
    /// Weights and state that had to be read from memory or written to it.
    pub bytes: u64,
    /// Integer and floating-point alike.
    pub multiply_adds: u64,
}

type Pick = fn(&mut Phases) -> &mut Phase;

/// Gives `work` the back end's operations, and adds them to the phases if there are any.
pub(crate) fn timed<T>(
    backend: &mut dyn Backend,
    manifest: &Manifest,
    phases: Option<&mut Phases>,
    is_head: bool,
    work: impl FnOnce(&mut dyn Operations) -> Result<T>,
) -> Result<T> {
    let Some(phases) = phases else { return work(backend) };
    let routed = (MixtureId(0), Counters::default());
    let mut timed = Timed { backend, manifest, phases, is_head, routed, failure: None };
    let result = work(&mut timed);
    timed.failure.map_or(result, Err)
}

struct Timed<'a> {
    backend: &'a mut dyn Backend,
    manifest: &'a Manifest,
    phases: &'a mut Phases,
    is_head: bool,
    /// The mixture that was last routed, and the counters before that.
    routed: (MixtureId, Counters),
    /// What a wait met, until the end of the work.
    failure: Option<Error>,
}

impl Timed<'_> {
    fn time<T>(&mut self, pick: Pick, operation: impl FnOnce(&mut dyn Backend) -> T) -> T {
        let (start, waited) = (Instant::now(), self.backend.disk_wait());
        let result = operation(self.backend);
        let finished = self.backend.read(Rows { start: 0, count: 1, width: 1 }, &mut [0.0]);
        self.failure = self.failure.take().or(finished.err());
        let waited = self.backend.disk_wait() - waited;
        pick(self.phases).seconds += start.elapsed().saturating_sub(waited).as_secs_f64();
        self.phases.disk_wait.seconds += waited.as_secs_f64();
        result
    }

    fn phase(&self, operation: Operation) -> Pick {
        match operation {
            Operation::Project { .. } if self.is_head => |all| &mut all.head,
            Operation::Project { .. } | Operation::Product { .. } => |all| &mut all.dense,
            Operation::Select(..) | Operation::Attend(..) => |all| &mut all.attention,
            Operation::Pool(..) | Operation::Pick(..) => |all| &mut all.attention,
            Operation::ProjectGroups { .. } => |all| &mut all.dense,
            Operation::Remember(_) | Operation::AttendLatents(..) => |all| &mut all.attention,
            Operation::GatedDelta(..) | Operation::Convolve(..) => |all| &mut all.recurrence,
            Operation::Prefetch { .. } | Operation::Route { .. } => |all| &mut all.routing,
            Operation::Mix { .. } => |all| &mut all.experts,
            _ => |all| &mut all.other,
        }
    }

    /// The bytes and the multiply-adds of an operation that has just run.
    fn work(&mut self, operation: Operation) -> (usize, usize) {
        match operation {
            Operation::Project { out, x, matrix } => {
                (self.manifest.matrices[matrix.0].bytes(), x.count * x.width * out.width)
            }
            Operation::ProjectGroups { x, matrix, .. } => {
                let matrix = self.manifest.matrices[matrix.0];
                (matrix.bytes(), x.count * matrix.rows * matrix.columns)
            }
            Operation::AttendLatents(out, attention) => {
                let shape = |state: spillway_ops::StateId| self.manifest.states[state.0].latents();
                let (own, compressed) =
                    (shape(attention.latents.state), attention.compressed.map(shape));
                let seen = |token| attention.seen(token, own, compressed).iter().sum::<usize>();
                let pairs: usize = (0..out.count).map(seen).sum();
                let row_work = attention.heads * own.width + out.width;
                (seen(out.count - 1) * own.width * size_of::<u16>(), pairs * row_work)
            }
            Operation::Product { out, x, weights } => {
                (4 * weights.floats().len(), x.count * x.width * out.width)
            }
            Operation::Attend(out, attention) => {
                attention_work(out, &attention, self.manifest.states[attention.state.0])
            }
            Operation::GatedDelta(out, delta) => match self.manifest.states[delta.state.0] {
                state @ State::Delta(heads) => {
                    (2 * state.bytes(0), 4 * out.count * heads.matrix_floats())
                }
                _ => (0, 0),
            },
            Operation::Mix { x, .. } => {
                let ((mixture, before), now) = (self.routed, self.backend.index().counters());
                let used = (now.hits + now.misses - before.hits - before.misses) as usize;
                let mixture = &self.manifest.mixtures[mixture.0];
                let (expert, picks) = (mixture.experts[0], x.count * mixture.experts_per_token);
                let bytes: usize = expert.parts().iter().map(|part| part.bytes).sum();
                (used * bytes, picks * 3 * expert.gate.rows * x.width)
            }
            _ => (0, 0),
        }
    }
}

fn attention_work(out: Rows, attention: &Attention, state: State) -> (usize, usize) {
    let end = attention.position + out.count;
    let most_seen = match (state, attention.picked) {
        (State::Window(window), _) => window.positions,
        (_, Some(picked)) => picked.groups.width * picked.group_positions,
        _ => end,
    };
    let pairs: usize = (attention.position + 1..=end).map(|seen| seen.min(most_seen)).sum();
    let position_bytes = 2 * size_of::<u16>() * attention.keys.width;
    (end.min(most_seen + out.count - 1) * position_bytes, 2 * pairs * out.width)
}

impl Operations for Timed<'_> {
    fn run(&mut self, operation: Operation) -> Result<()> {
        if let Operation::Route { mixture, .. } = operation {
            self.routed = (mixture, self.backend.index().counters());
        }
        let pick = self.phase(operation);
        self.time(pick, |backend| backend.run(operation))?;
        let (bytes, multiply_adds) = self.work(operation);
        let phase = pick(self.phases);
        phase.bytes += bytes as u64;
        phase.multiply_adds += multiply_adds as u64;
        Ok(())
    }

    fn write(&mut self, rows: Rows, floats: &[f32]) {
        self.time(|all| &mut all.other, |backend| backend.write(rows, floats));
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        self.time(|all| &mut all.other, |backend| backend.read(rows, floats))
    }
}
