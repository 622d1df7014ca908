//! A model on the device. The operations themselves are in `kernels/` and `mixer`.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use spillway_ops::{
    Backend, Fuser, Manifest, MixtureId, Operation, Operations, Pattern, Result, Rows, SequenceId,
    Shares, State, StateId,
};
use spillway_store::{ExpertId, Files, Store};
use wgpu::{BindGroup, Buffer};

use crate::context::Context;
use crate::dense::Dense;
use crate::footprint::Footprint;
use crate::kernels::product::FEW_TOKENS;
use crate::mixer::Mixer;
use crate::shaders::Shader;
use crate::state::States;
use crate::stream::Stream;

const FUSIONS: &[Pattern] = &[
    Pattern::NormAndProducts,
    Pattern::ProductAndSum,
    Pattern::ProductAndGatedSum,
    Pattern::ProductBeforeRoute { most_tokens: FEW_TOKENS },
    Pattern::RouteAndSwiglu,
];

/// The activations: the model's scratch floats, then the back end's working floats.
pub struct Arena {
    pub buffer: Buffer,
    /// The buffer as a state, for weights that lie in it.
    pub group: BindGroup,
    pub shares: Shares,
    pub work: Range<usize>,
}

impl Arena {
    /// Where `rows` start. Kernels do not check their addresses, so this does.
    pub fn address(&self, rows: Rows, count: usize, width: usize) -> u32 {
        assert_eq!((rows.count, rows.width), (count, width));
        assert!(count <= self.shares.tokens, "more rows than were reserved");
        self.start(rows)
    }

    /// The same for rows that need not be tokens.
    pub fn start(&self, rows: Rows) -> u32 {
        (self.byte_offset(rows) / 4) as u32
    }

    fn byte_offset(&self, rows: Rows) -> usize {
        assert!(rows.floats().end <= self.shares.scratch_floats, "{rows:?} are not reserved");
        4 * rows.start
    }
}

/// Everything that a launch needs.
pub struct Launcher<'a> {
    pub stream: &'a mut Stream,
    pub arena: &'a Arena,
    pub footprint: &'a Footprint,
}

pub struct Loaded {
    stream: Stream,
    footprint: Footprint,
    dense: Dense,
    states: States,
    mixer: Mixer,
    /// Absent until a reservation succeeds.
    arena: Option<Arena>,
    fuser: Fuser,
}

impl Loaded {
    pub fn new(
        mut stream: Stream,
        footprint: Footprint,
        manifest: &Manifest,
        files: Arc<Files>,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Self> {
        let mixer =
            Mixer::new(&stream.context, manifest, &footprint, files.clone(), ceiling.slots)?;
        compile_early(&mut stream.context, manifest, &footprint, &mixer);
        Ok(Self {
            dense: Dense::load(&mut stream, &footprint.dense, manifest, &files, progress)?,
            states: States::new(&manifest.states, footprint.recurrent.clone()),
            arena: None,
            fuser: Fuser::new(FUSIONS),
            stream,
            footprint,
            mixer,
        })
    }

    /// Turns the queued operations into launches. Nothing can join them after this.
    fn lower(&mut self) -> Result<()> {
        let Self { stream, footprint, dense, states, mixer, arena, fuser } = self;
        fuser.drain(|fused| {
            let arena = arena.as_ref().expect("memory is reserved before a pass");
            let launcher = &mut Launcher { stream, arena, footprint };
            match fused.main() {
                Operation::BeginPass { .. } | Operation::EndPass => {}
                Operation::RmsNorm { .. } | Operation::Project { .. } => {
                    launcher.products(&fused.products(), dense);
                }
                Operation::Product { out, x, weights } => launcher.scratch_product(out, x, weights),
                Operation::Add { x, y, factor } => launcher.add(x, y, factor),
                Operation::Swiglu { gate, up } => launcher.swiglu(gate, up),
                Operation::Rowwise(x, rowwise) => launcher.rowwise(x, rowwise),
                Operation::Select(out, selection) => launcher.select(out, &selection, states),
                Operation::Attend(out, attention) => launcher.attend(out, &attention, states),
                Operation::GatedDelta(out, delta) => launcher.gated_delta(out, &delta, states),
                Operation::Convolve(out, convolution) => {
                    launcher.convolve(out, &convolution, states)
                }
                Operation::Prefetch { mixture, x, .. } => mixer.anticipate(mixture, x.count),
                Operation::Route { mixture, logits } => {
                    let route = mixer.plan_route(launcher, mixture, logits)?;
                    launcher.route(route, fused.swiglu());
                }
                Operation::Mix { residual, x, scale } => mixer.mix(launcher, residual, x, scale)?,
            }
            Ok(())
        })
    }

    /// The same between operations, when only the device can fail. That lasts, so a later call
    /// reports it.
    fn flush(&mut self) {
        let _ = self.lower();
    }

    /// The buffer of the activations, and where `rows` start in it, once all that came before is launched.
    fn locate(&mut self, rows: Rows, floats: usize) -> (Buffer, usize) {
        assert_eq!(floats, rows.floats().len());
        self.flush();
        let arena = self.arena.as_ref().expect("memory is reserved before a pass");
        (arena.buffer.clone(), arena.byte_offset(rows))
    }
}

/// Compiled now, kernels fail before the long read and do not delay the first token. Attention's
/// depend on the number of query heads, which only its first call tells.
fn compile_early(context: &mut Context, manifest: &Manifest, footprint: &Footprint, mixer: &Mixer) {
    context.pipeline(Shader::Receipt);
    let dense = || manifest.matrices.iter().map(|matrix| footprint.dense_product(matrix));
    for product in dense().chain(mixer.products()) {
        context.pipeline(Shader::Matvec(product));
        context.pipeline(Shader::Matmul(product));
    }
    // Matrices that share a launch are neighbours.
    for both in dense().zip(dense().skip(1)).filter_map(|(first, next)| first.with(next)) {
        context.pipeline(Shader::Matvec(both));
    }
    for state in &manifest.states {
        if let State::Delta(heads) = *state {
            for step in [Shader::Prepare, Shader::Recur, Shader::Finish] {
                context.pipeline(step(heads));
            }
        }
    }
}

impl Operations for Loaded {
    fn run(&mut self, operation: Operation) -> Result<()> {
        self.fuser.push(operation);
        if operation.involves_host() { self.lower() } else { Ok(()) }
    }

    fn write(&mut self, rows: Rows, floats: &[f32]) {
        let (buffer, offset) = self.locate(rows, floats.len());
        self.stream.upload(&buffer, offset, bytemuck::cast_slice(floats));
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        let (buffer, offset) = self.locate(rows, floats.len());
        self.stream.download(&buffer, offset, bytemuck::cast_slice_mut(floats))
    }
}

impl Backend for Loaded {
    fn reserve(&mut self, shares: Shares) -> Result<()> {
        if self.arena.as_ref().is_some_and(|arena| arena.shares == shares) {
            return self.stream.check();
        }
        self.flush();
        let Self { stream, footprint, mixer, .. } = self;
        mixer.release(stream, shares.slots)?;
        (self.arena, stream.common) = (None, None);

        self.states.resize(stream, shares.positions)?;
        let work = shares.scratch_floats..footprint.arena_floats(shares);
        let buffer = stream.context.allocate(4 * work.end)?;
        let control =
            mixer.reserve(stream, footprint.control_layout(shares.tokens), shares.slots)?;
        let context = &stream.context;
        let rounded = context.allocate(shares.tokens * footprint.rounded_bytes)?;
        let group = context.bind_state(&buffer, 0, 4 * work.end);
        stream.common =
            Some(context.bind_common([&buffer, &control, &rounded, &self.dense.vectors]));
        self.arena = Some(Arena { buffer, group, shares, work });
        stream.check()
    }

    fn save(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()> {
        assert_eq!(bytes.len(), self.states.shape(state).bytes(positions.len()));
        self.flush();
        let (buffer, offset) = self.states.locate(sequence, state, positions);
        self.stream.download(buffer, offset, bytes)
    }

    fn restore(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()> {
        assert_eq!(bytes.len(), self.states.shape(state).bytes(positions.len()));
        self.flush();
        let (buffer, offset) = self.states.locate(sequence, state, positions);
        self.stream.upload(buffer, offset, bytes);
        self.stream.check()
    }

    fn start(&mut self) {
        self.flush();
        self.stream.submit();
    }

    fn check(&mut self) -> Result<()> {
        self.flush();
        self.stream.finish()
    }

    fn preload(&mut self, mixture: MixtureId, experts: &[ExpertId]) -> Result<()> {
        self.flush();
        self.mixer.preload(&mut self.stream, mixture.0, experts)
    }

    fn store(&mut self) -> &mut Store {
        self.flush();
        // A failure of the device lasts, so the next call that can report it will.
        let _ = self.mixer.report_picks(&mut self.stream);
        &mut self.mixer.store
    }

    fn disk_wait(&mut self) -> Duration {
        self.store().waited() + self.mixer.clock.waited
    }
}

impl Drop for Loaded {
    /// The device may still be reading the store's memory.
    fn drop(&mut self) {
        let _ = self.stream.finish();
    }
}
