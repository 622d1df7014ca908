//! A model on the device. The operations themselves are in `kernels/` and `mixer`.

use std::ops::Range;
use std::sync::Arc;

use spillway_ops::{
    Attention, Backend, GatedDelta, Manifest, MatrixId, MixtureId, Norm, Operations, Result, Rows,
    SequenceId, Shares, State, StateId,
};
use spillway_store::{ExpertId, Files, Store};
use wgpu::Buffer;

use crate::context::Context;
use crate::dense::Dense;
use crate::footprint::Footprint;
use crate::mixer::Mixer;
use crate::shaders::{Decoder, Shader};
use crate::state::States;
use crate::stream::Stream;

/// The activations: the model's scratch floats, then the back end's working floats.
pub struct Arena {
    pub buffer: Buffer,
    pub shares: Shares,
    pub work: Range<usize>,
}

impl Arena {
    /// Where `rows` start. Kernels do not check their addresses, so this does.
    pub fn address(&self, rows: Rows, count: usize, width: usize) -> u32 {
        assert_eq!((rows.count, rows.width), (count, width));
        assert!(count <= self.shares.tokens, "more rows than were reserved");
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
}

impl Loaded {
    pub fn new(
        mut context: Context,
        footprint: Footprint,
        manifest: &Manifest,
        files: Arc<Files>,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Self> {
        let mixer = Mixer::new(&context, manifest, &footprint, files.clone(), ceiling.slots)?;
        // Compiled now, the kernels fail before the long read and do not delay the first token.
        // Attention's depend on the number of query heads, which only its first call tells.
        let dense = manifest.matrices.iter().map(|matrix| Decoder::new(matrix.encoding, true));
        for decoder in dense.chain(mixer.decoders()) {
            context.pipeline(Shader::Matvec(decoder));
            context.pipeline(Shader::Matmul(decoder));
        }
        for state in &manifest.states {
            if let State::Delta(heads) = *state {
                for step in [Shader::Prepare, Shader::Recur, Shader::Finish] {
                    context.pipeline(step(heads));
                }
            }
        }
        let mut stream = Stream::new(context)?;
        Ok(Self {
            dense: Dense::load(&mut stream, &footprint.dense, manifest, &files, progress)?,
            states: States::new(&manifest.states),
            arena: None,
            stream,
            footprint,
            mixer,
        })
    }

    fn launcher(&mut self) -> (Launcher<'_>, &Dense, &States, &mut Mixer) {
        let arena = self.arena.as_ref().expect("memory is reserved before a pass");
        let launcher = Launcher { stream: &mut self.stream, arena, footprint: &self.footprint };
        (launcher, &self.dense, &self.states, &mut self.mixer)
    }
}

impl Operations for Loaded {
    fn write(&mut self, rows: Rows, floats: &[f32]) {
        assert_eq!(floats.len(), rows.floats().len());
        let Launcher { stream, arena, .. } = self.launcher().0;
        stream.upload(&arena.buffer, arena.byte_offset(rows), bytemuck::cast_slice(floats));
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        assert_eq!(floats.len(), rows.floats().len());
        let Launcher { stream, arena, .. } = self.launcher().0;
        stream.download(&arena.buffer, arena.byte_offset(rows), bytemuck::cast_slice_mut(floats))
    }

    fn rms_norm(&mut self, out: Rows, x: Rows, norm: Norm) {
        self.launcher().0.rms_norm(out, x, norm);
    }

    fn project(&mut self, out: Rows, x: Rows, matrix: MatrixId) {
        let (mut launcher, dense, ..) = self.launcher();
        launcher.project(out, x, matrix, dense);
    }

    fn add_scaled(&mut self, x: Rows, y: Rows, scale: f32) {
        self.launcher().0.add(x, y, scale, None);
    }

    fn swiglu(&mut self, gate: Rows, up: Rows) {
        self.launcher().0.swiglu(gate, up);
    }

    fn add_gated(&mut self, x: Rows, y: Rows, gate: Rows) {
        self.launcher().0.add(x, y, 1.0, Some(gate));
    }

    fn attend(&mut self, out: Rows, attention: &Attention) {
        let (mut launcher, _, states, _) = self.launcher();
        launcher.attend(out, attention, states);
    }

    fn gated_delta(&mut self, out: Rows, delta: &GatedDelta) {
        let (mut launcher, _, states, _) = self.launcher();
        launcher.gated_delta(out, delta, states);
    }

    fn route(&mut self, mixture: MixtureId, logits: Rows) -> Result<()> {
        let (mut launcher, .., mixer) = self.launcher();
        mixer.route(&mut launcher, mixture, logits)
    }

    fn mix(&mut self, residual: Rows, x: Rows, scale: f32) -> Result<()> {
        let (mut launcher, .., mixer) = self.launcher();
        mixer.mix(&mut launcher, residual, x, scale)
    }
}

impl Backend for Loaded {
    fn reserve(&mut self, shares: Shares) -> Result<()> {
        if self.arena.as_ref().is_some_and(|arena| arena.shares == shares) {
            return self.stream.check();
        }
        let Self { stream, footprint, mixer, .. } = self;
        mixer.release(stream, shares.slots)?;
        (self.arena, stream.common) = (None, None);

        self.states.resize(stream, shares.positions)?;
        let work = shares.scratch_floats..footprint.arena_floats(shares);
        let buffer = stream.context.allocate(4 * work.end)?;
        let control =
            mixer.reserve(stream, footprint.control_layout(shares.tokens), shares.slots)?;
        stream.common = Some(stream.context.bind_common([&buffer, &control, &self.dense.vectors]));
        self.arena = Some(Arena { buffer, shares, work });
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
        let (buffer, offset) = self.states.locate(sequence, state, positions);
        self.stream.upload(buffer, offset, bytes);
        self.stream.check()
    }

    fn preload(&mut self, mixture: MixtureId, experts: &[ExpertId]) -> Result<()> {
        self.mixer.preload(&mut self.stream, mixture.0, experts)
    }

    fn store(&mut self) -> &mut Store {
        // A failure of the device lasts, so the next call that can report it will.
        let _ = self.mixer.report_picks(&mut self.stream);
        &mut self.mixer.store
    }
}

impl Drop for Loaded {
    /// The device may still be reading the store's memory.
    fn drop(&mut self) {
        let _ = self.stream.finish();
    }
}
