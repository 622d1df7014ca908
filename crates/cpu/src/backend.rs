//! A model loaded on the processor: its memory, and each operation's way to the kernels.

use std::ops::Range;
use std::sync::Arc;

use spillway_ops::{
    Attention, Backend, DeltaHeads, GatedDelta, KeyValueBits, Manifest, MatrixId, MixtureId, Norm,
    Operations, Result, Rows, SequenceId, Shares, State, StateId,
};
use spillway_store::{ExpertId, Files, Landing, Region, Store};

use crate::Cpu;
use crate::attention::{self, Attend};
use crate::delta::Delta;
use crate::experts::Experts;
use crate::grid::Grid;
use crate::kernels::attention::SPAN;
use crate::kernels::elementwise::{add_scaled, sigmoid, swiglu};
use crate::kernels::simd::Isa;
use crate::key_values::KeyValues;
use crate::lookahead::{self, Lookahead};
use crate::memory::{Share, carve, room};
use crate::pool::Pool;
use crate::projection::{BLOCK_TOKENS, project, quantized_bytes};
use crate::routing::Routing;
use crate::weights::Dense;

/// With this many picks for each expert, a pass needs over nine tenths of them on the stand-in, so
/// all are read ahead.
const PICKS_FOR_ALL: usize = 32;

/// Where a layer's state lies.
#[derive(Clone)]
enum Place {
    KeyValues(KeyValues),
    /// With its bytes in a sequence's region.
    Delta(DeltaHeads, Range<usize>),
}

/// The sizes that both the plan and the allocation follow from.
pub struct Sizes {
    places: Vec<Place>,
    pub recurrent_bytes: usize,
    /// The 16-bit words in one span of every layer's keys and values.
    pub span_words: usize,
    pub workspace_bytes: usize,
    pub workspace_bytes_per_token: usize,
    pub picks_per_token: usize,
}

impl Sizes {
    pub fn of(manifest: &Manifest, bits: KeyValueBits) -> Self {
        let (mut recurrent_bytes, mut span_words) = (0, 0);
        let place = |state: &State| match *state {
            State::KeyValues { heads, head_width: width } => {
                let layer = KeyValues { heads, width, bits, offset: span_words, stride: 0 };
                span_words += layer.words_per_span();
                Place::KeyValues(layer)
            }
            State::Delta(heads) => {
                let start = recurrent_bytes;
                recurrent_bytes += room::<u8>(state.bytes(0));
                Place::Delta(heads, start..start + state.bytes(0))
            }
        };
        let mut places: Vec<_> = manifest.states.iter().map(place).collect();
        for place in &mut places {
            if let Place::KeyValues(layer) = place {
                layer.stride = span_words;
            }
        }
        let layers = || manifest.mixtures.iter().map(Experts::of);
        let projections =
            manifest.matrices.iter().map(|m| quantized_bytes(BLOCK_TOKENS, m.columns));
        let waves = layers().map(|experts| experts.workspace_bytes().0);
        Self {
            places,
            recurrent_bytes,
            span_words,
            workspace_bytes: projections
                .chain(waves)
                .fold(attention::workspace_bytes(), usize::max),
            workspace_bytes_per_token: layers().map(|e| e.workspace_bytes().1).fold(0, usize::max),
            picks_per_token: layers().map(|experts| experts.per_token).fold(0, usize::max),
        }
    }

    fn sequence_bytes(&self, positions: usize) -> usize {
        match positions {
            0 => 0,
            _ => self.recurrent_bytes + positions.div_ceil(SPAN) * 2 * self.span_words,
        }
    }

    /// The bytes of scratch, and of workspace.
    fn bytes(&self, shares: Shares) -> [usize; 2] {
        [
            shares.scratch_floats * 4,
            self.workspace_bytes + shares.tokens * self.workspace_bytes_per_token,
        ]
    }
}

pub struct CpuBackend<S> {
    isa: S,
    pool: Pool,
    store: Store,
    dense: Dense,
    sizes: Sizes,
    /// Each one's recurrent state, and then its keys and values.
    sequences: Vec<Share>,
    /// The activations that the model names.
    scratch: Share,
    /// What one operation needs while it runs.
    workspace: Share,
    layers: Vec<Experts>,
    routed: MixtureId,
    routing: Routing,
    lookahead: Lookahead,
}

impl<S: Isa> CpuBackend<S> {
    pub fn load(
        cpu: &Cpu,
        manifest: &Manifest,
        files: Arc<Files>,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Box<dyn Backend>> {
        let (sizes, layout) = (Sizes::of(manifest, cpu.bits), manifest.layout());
        let sequences =
            ceiling.positions.map(|positions| Share::new(sizes.sequence_bytes(positions)));
        let [scratch, workspace] = sizes.bytes(ceiling).map(Share::new);
        let picks = ceiling.tokens * sizes.picks_per_token;
        Ok(Box::new(Self {
            isa: S::detect().expect("the device checked the instruction set"),
            pool: Pool::new(cpu.threads).map_err(spillway_store::Error::Thread)?,
            dense: Dense::load(manifest, &files, progress)?,
            routing: Routing::with_capacity(picks, layout.layer_experts()),
            store: Store::new(files, layout, ceiling.slots, Landing::InSlots)?,
            sequences: sequences.into_iter().collect::<Result<_, _>>()?,
            scratch: scratch?,
            workspace: workspace?,
            sizes,
            layers: manifest.mixtures.iter().map(Experts::of).collect(),
            routed: MixtureId(0),
            lookahead: Lookahead::default(),
        }))
    }

    /// Has all threads fault in the slots that the next reads will fill.
    fn commit_slots(&mut self, slots: usize) {
        const PAGE_BYTES: usize = 4096;
        let fresh = self.store.fresh_memory(slots);
        let lead = fresh.as_ptr().align_offset(Region::GRAIN).min(fresh.len());
        self.pool.for_each_row(
            Grid::new(&mut fresh[lead..], Region::GRAIN),
            usize::MAX,
            |_, grain| {
                grain.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 0);
            },
        );
    }

    /// Calls `kernel` with each row of `x` and the same row of `y`.
    fn combine(&mut self, x: Rows, y: Rows, kernel: impl Fn(&mut [f32], &[f32]) + Sync) {
        let (width, [x, y]) = (x.width, self.scratch.split([x, y]));
        let row = |token: usize, x: &mut [f32]| kernel(x, &y[token * width..][..width]);
        self.pool.for_each_row(Grid::new(x, width), width, row);
    }
}

impl<S: Isa> Operations for CpuBackend<S> {
    fn write(&mut self, rows: Rows, floats: &[f32]) {
        self.scratch.as_mut()[rows.floats()].copy_from_slice(floats);
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        floats.copy_from_slice(&self.scratch.as_mut()[rows.floats()]);
        Ok(())
    }

    fn rms_norm(&mut self, out: Rows, x: Rows, norm: Norm) {
        let (width, [out, x]) = (x.width, self.scratch.split([out, x]));
        self.pool.for_each_row(Grid::new(out, width), width, |token, out| {
            out.copy_from_slice(&x[token * width..][..width]);
            self.dense.normalize(self.isa, out, norm);
        });
    }

    fn project(&mut self, out: Rows, x: Rows, matrix: MatrixId) {
        let ([out, x], weights) = (self.scratch.split([out, x]), self.dense.matrix(matrix));
        let poll = || self.store.poll();
        project(self.isa, &mut self.pool, self.workspace.as_mut(), (out, x), weights, poll);
    }

    fn add_scaled(&mut self, x: Rows, y: Rows, scale: f32) {
        let isa = self.isa;
        self.combine(x, y, |x, y| add_scaled(isa, x, y, scale));
    }

    fn swiglu(&mut self, gate: Rows, up: Rows) {
        let isa = self.isa;
        self.combine(gate, up, |gate, up| swiglu(isa, gate, up));
    }

    fn add_gated(&mut self, x: Rows, y: Rows, gate: Rows) {
        let (width, [x, y, gate]) = (x.width, self.scratch.split([x, y, gate]));
        self.pool.for_each_row(Grid::new(x, width), width, |token, x| {
            add_scaled(self.isa, x, &y[token * width..][..width], sigmoid(gate[token]));
        });
    }

    fn attend(&mut self, out: Rows, operation: &Attention) {
        let Place::KeyValues(layer) = self.sizes.places[operation.state.0] else {
            unreachable!("attention keeps keys and values")
        };
        let Attention { queries, keys, values, angles, .. } = *operation;
        let [out, queries, keys, values, angles] =
            self.scratch.split([out, queries, keys, values, angles]);
        let attend = Attend { isa: self.isa, operation, layer };
        let cache =
            &mut self.sequences[operation.sequence.0].as_mut()[self.sizes.recurrent_bytes / 2..];
        attend.store(&mut self.pool, &self.dense, cache, [queries, keys, values, angles]);
        attend.attend(&mut self.pool, self.workspace.as_mut(), cache, (out, queries));
    }

    fn gated_delta(&mut self, out: Rows, operation: &GatedDelta) {
        let Place::Delta(heads, bytes) = self.sizes.places[operation.state.0].clone() else {
            unreachable!("the delta rule keeps recurrent state")
        };
        let GatedDelta { mixed, gate, alpha, beta, .. } = *operation;
        let rows = self.scratch.split([out, mixed, gate, alpha, beta]);
        let state = &mut self.sequences[operation.sequence.0].as_mut::<u8>()[bytes];
        let state = bytemuck::cast_slice_mut(state);
        Delta { isa: self.isa, operation, heads, dense: &self.dense }.run(
            &mut self.pool,
            state,
            rows,
        );
    }

    fn anticipate(&mut self, mixture: MixtureId, x: Rows, norm: Norm, router: MatrixId) {
        let Experts { count, per_token, .. } = self.layers[mixture.0];
        if mixture.0 == 0 {
            self.lookahead.begin_pass(&self.store, x.count);
        }
        self.commit_slots(count.min(x.count * per_token));
        if x.count * per_token >= PICKS_FOR_ALL * count {
            self.store.anticipate(mixture.0, 0..count as ExpertId);
        } else if self.lookahead.is_on() {
            let mut workspace = self.workspace.as_mut();
            let [normed, logits] = [x.width, count].map(|floats| carve(&mut workspace, floats));
            normed.copy_from_slice(&self.scratch.as_mut()[x.floats()]);
            self.dense.normalize(self.isa, normed, norm);
            let router = self.dense.matrix(router);
            project(self.isa, &mut self.pool, workspace, (logits, normed), router, || {});
            lookahead::guess(&mut self.store, mixture, logits, per_token);
        }
    }

    fn route(&mut self, mixture: MixtureId, logits: Rows) -> Result<()> {
        let Experts { count, per_token, normalize, .. } = self.layers[mixture.0];
        self.routing.route(&self.scratch.as_mut()[logits.floats()], count, per_token, normalize);
        self.store.request(mixture.0, &self.routing.picks, per_token);
        self.routed = mixture;
        Ok(())
    }

    fn mix(&mut self, residual: Rows, x: Rows, scale: f32) -> Result<()> {
        let [residual, x] = self.scratch.split([residual, x]);
        let machine = (self.isa, &mut self.pool, &mut self.store);
        let experts = &self.layers[self.routed.0];
        experts.mix(machine, self.workspace.as_mut(), &self.routing, (residual, x), scale)?;
        if self.routed.0 + 1 == self.layers.len() {
            self.lookahead.end_pass(&self.store);
        }
        Ok(())
    }
}

impl<S: Isa> Backend for CpuBackend<S> {
    fn reserve(&mut self, shares: Shares) -> Result<()> {
        // Growing commits nothing until a pass writes, so the order does not matter here.
        self.store.resize(shares.slots);
        for (share, positions) in self.sequences.iter_mut().zip(shares.positions) {
            share.resize(self.sizes.sequence_bytes(positions));
        }
        let regions = [&mut self.scratch, &mut self.workspace];
        regions
            .into_iter()
            .zip(self.sizes.bytes(shares))
            .for_each(|(share, bytes)| share.resize(bytes));
        Ok(())
    }

    fn save(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()> {
        let held = self.sequences[sequence.0].as_mut::<u8>();
        match self.sizes.places[state.0].clone() {
            Place::Delta(_, place) => bytes.copy_from_slice(&held[place]),
            Place::KeyValues(layer) => {
                layer.save(positions, &held[self.sizes.recurrent_bytes..], bytes);
            }
        }
        Ok(())
    }

    fn restore(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()> {
        let held = self.sequences[sequence.0].as_mut::<u8>();
        match self.sizes.places[state.0].clone() {
            Place::Delta(_, place) => held[place].copy_from_slice(bytes),
            Place::KeyValues(layer) => {
                layer.restore(positions, &mut held[self.sizes.recurrent_bytes..], bytes);
            }
        }
        Ok(())
    }

    fn preload(&mut self, mixture: MixtureId, experts: &[ExpertId]) -> Result<()> {
        self.commit_slots(experts.len());
        self.store.begin(mixture.0);
        self.store.request_also(experts.iter().copied());
        while self.store.wait()?.is_some() {}
        Ok(())
    }

    fn store(&mut self) -> &mut Store {
        &mut self.store
    }
}
