//! A model loaded on the processor: its memory, and each operation's way to the kernels.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use spillway_formats::{Encoding, Float, Matrix};
use spillway_ops::{
    Attention, Backend, Convolution, Factor, Fuser, GatedDelta, LatentAttention, Latents, Manifest,
    MatrixId, Mixture, MixtureId, MixtureShape, Norm, Operation, Operations, Pattern, Picking,
    Pooling, PrefetchTrial, Products, Result, Rows, Selection, SequenceId, Shares, State, StateId,
};
use spillway_store::{ExpertId, Files, Index, Store};

use crate::attention::Attend;
use crate::compression;
use crate::convolution::convolve;
use crate::delta::Delta;
use crate::grid::{Grid, run};
use crate::kernels::elementwise::{add_scaled, sigmoid, swiglu};
use crate::kernels::product::Weights;
use crate::kernels::simd::Isa;
use crate::latent::{AttendLatents, LatentCache};
use crate::memory::{Share, touch};
use crate::pool::Pool;
use crate::prediction::Predictor;
use crate::projection::{project, project_all, project_groups};
use crate::routing::Routing;
use crate::sizes::{Place, Sizes};
use crate::weights::Dense;
use crate::{Cpu, experts, rowwise};

pub struct CpuBackend<S> {
    isa: S,
    pool: Pool,
    store: Store,
    dense: Dense,
    sizes: Sizes,
    sequences: Vec<Share>,
    /// The activations that the model names.
    scratch: Share,
    /// What one operation needs while it runs.
    workspace: Share,
    /// Projections wait here for others of the same rows, until anything else needs the scratch.
    projections: Fuser,
    layers: Vec<MixtureShape>,
    routed: MixtureId,
    routing: Routing,
    trial: PrefetchTrial,
    predictor: Predictor,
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
        let mut pool = Pool::new(cpu.threads).map_err(spillway_store::Error::Thread)?;
        Ok(Box::new(Self {
            isa: S::detect(cpu.instruction_set.is_extension())
                .expect("the device checked the instruction set"),
            dense: Dense::load(manifest, &files, &mut pool, progress)?,
            pool,
            routing: Routing::with_capacity(picks, layout.layer_experts()),
            store: Store::new(&files, layout, sizes.picks_per_token, ceiling.slots)?,
            sequences: sequences.into_iter().collect::<Result<_, _>>()?,
            scratch: scratch?,
            workspace: workspace?,
            sizes,
            projections: Fuser::new(&[Pattern::NormAndProducts]),
            layers: manifest.mixtures.iter().map(Mixture::shape).collect(),
            routed: MixtureId(0),
            trial: PrefetchTrial::default(),
            predictor: Predictor::new(manifest),
        }))
    }

    fn floats_of(&self, state: StateId) -> Range<usize> {
        let Place::Floats(_, floats) = &self.sizes.places[state.0] else {
            unreachable!("the state is kept in floats")
        };
        floats.clone()
    }

    /// Calls `kernel` with each row of `x` and the same row of `y`.
    fn combine(&mut self, x: Rows, y: Rows, kernel: impl Fn(&mut [f32], &[f32]) + Sync) {
        let (width, [x, y]) = (x.width, self.scratch.split([x, y]));
        let row = |token: usize, x: &mut [f32]| kernel(x, &y[token * width..][..width]);
        self.pool.for_each_row(Grid::new(x, width), width, row);
    }

    fn rms_norm(&mut self, out: Rows, x: Rows, norm: Norm) {
        let (width, [out, x]) = (x.width, self.scratch.split([out, x]));
        self.pool.for_each_row(Grid::new(out, width), width, |token, out| {
            out.copy_from_slice(&x[token * width..][..width]);
            self.dense.normalize(self.isa, out, norm);
        });
    }

    fn finish_projections(&mut self) {
        let finished = self.projections.drain(|group| {
            let Products { x, outputs, .. } = group.products();
            let (first, matrix) = outputs[0].expect("a group has a projection");
            let padded = outputs.map(|output| output.unwrap_or((first.slice(0..0), matrix)));
            let [a, b, c, d] = padded.map(|(out, _)| out);
            let [x, outs @ ..] = self.scratch.split([x, a, b, c, d]);
            let mut padded = padded.into_iter();
            let mut products = outs.map(|floats| {
                let (out, matrix) = padded.next().expect("as many as there are outputs");
                (Grid::new(floats, out.width), self.dense.matrix(matrix).slice(0..out.width))
            });
            let products = &mut products[..outputs.iter().flatten().count()];
            let (workspace, poll) = (self.workspace.as_mut(), || self.store.poll());
            project_all(self.isa, &mut self.pool, workspace, x, products, poll);
            Ok(())
        });
        finished.expect("a projection cannot fail");
    }

    fn project_groups(&mut self, out: Rows, x: Rows, matrix: MatrixId) {
        let (weights, [floats, x]) = (self.dense.matrix(matrix), self.scratch.split([out, x]));
        let (workspace, rows) = (self.workspace.as_mut(), (Grid::new(floats, out.width), &*x));
        project_groups(self.isa, &mut self.pool, workspace, rows, weights, || self.store.poll());
    }

    fn product(&mut self, out: Rows, x: Rows, weights: Rows) {
        let shape = Matrix::new(weights.count, weights.width, Encoding::Float(Float::F32));
        let [out, x, floats] = self.scratch.split([out, x, weights]);
        let weights = Weights::new(&shape, [bytemuck::cast_slice(floats), &[], &[]]);
        project(self.isa, &mut self.pool, &mut [], (out, x), weights, || {});
    }

    fn add_gated(&mut self, x: Rows, y: Rows, gate: Rows) {
        let (width, [x, y, gate]) = (x.width, self.scratch.split([x, y, gate]));
        self.pool.for_each_row(Grid::new(x, width), width, |token, x| {
            add_scaled(self.isa, x, &y[token * width..][..width], sigmoid(gate[token]));
        });
    }

    fn select(&mut self, out: Rows, operation: &Selection) {
        let Place::Index(index) = self.sizes.places[operation.state.0] else {
            unreachable!("a selection keeps an index")
        };
        let Selection { queries, keys, angles, group_angles, sequence, .. } = *operation;
        let rows = self.scratch.split([out, queries, keys, angles, group_angles]);
        let machine = (self.isa, &mut self.pool, &self.dense);
        index.select(machine, operation, self.sequences[sequence.0].as_mut(), rows);
    }

    fn pool_groups(&mut self, out: Rows, operation: &Pooling) {
        let floats = self.floats_of(operation.state);
        let ring = &mut self.sequences[operation.sequence.0].as_mut()[floats];
        let bias = operation.bias.map_or(&[][..], |bias| self.dense.vector(bias));
        let rows = self.scratch.split([out, operation.values, operation.gates]);
        compression::pool((self.isa, &mut self.pool), operation, (bias, ring), rows);
    }

    fn pick_groups(&mut self, out: Rows, operation: &Picking) {
        let Picking { queries, weights, blocks, state, sequence, .. } = *operation;
        let (stored, cache) = (self.latents_of(state), self.sequences[sequence.0].as_mut());
        let rows = self.scratch.split([out, queries, weights, blocks.picked()]);
        compression::pick((self.isa, &mut self.pool), operation, (stored, cache), rows);
    }

    fn attend(&mut self, out: Rows, whole: &Attention) {
        let Place::KeyValues(layer) = self.sizes.places[whole.state.0] else {
            unreachable!("attention keeps keys and values")
        };
        let cache = self.sequences[whole.sequence.0].as_mut();
        let size = layer.window.map_or(out.count, |window| window.rows_at_once());
        for tokens in (0..out.count.div_ceil(size)).map(|number| run(number, size, out.count)) {
            let (out, operation) = (out.slice(tokens.clone()), &whole.slice(tokens));
            let Attention { queries, keys, values, angles, picked, biases, .. } = *operation;
            let groups = picked.map_or(Rows::NONE, |picked| picked.groups);
            let [weights, sinks] = biases.map_or([Rows::NONE; 2], |it| [it.weights, it.sinks]);
            let [out, queries, keys, values, angles, groups, bias_weights, sinks] =
                self.scratch.split([out, queries, keys, values, angles, groups, weights, sinks]);
            let (isa, dense) = (self.isa, &self.dense);
            let attend = Attend { isa, operation, layer, dense, groups, bias_weights, sinks };
            attend.store(&mut self.pool, cache, [queries, keys, values, angles]);
            attend.attend(&mut self.pool, self.workspace.as_mut(), cache, (out, queries));
        }
    }

    fn latents_of(&self, state: StateId) -> LatentCache {
        let Place::Latents(cache) = self.sizes.places[state.0] else {
            unreachable!("the state has latents")
        };
        cache
    }

    fn remember(&mut self, latents: &Latents) {
        let place = self.latents_of(latents.state);
        let scratch = &*self.scratch.as_mut();
        let rows = [latents.rows, latents.angles].map(|rows| &scratch[rows.floats()]);
        let cache = self.sequences[latents.sequence.0].as_mut();
        place.remember((self.isa, &self.dense), latents, cache, rows);
    }

    fn attend_latents(&mut self, out: Rows, whole: &LatentAttention) {
        let own = self.latents_of(whole.latents.state);
        let compressed = whole.compressed.map(|state| self.latents_of(state));
        for tokens in spillway_ops::batches(out.count, own.rows.rows_at_once()) {
            let (out, operation) = (out.slice(tokens.clone()), &whole.slice(tokens));
            let LatentAttention { latents, queries, query_tails, picked, .. } = *operation;
            self.remember(&latents);
            let groups = picked.map_or(Rows::NONE, |picked| picked.groups);
            let [out, queries, query_tails, angles, groups] =
                self.scratch.split([out, queries, query_tails, latents.angles, groups]);
            let attend = AttendLatents {
                isa: self.isa,
                operation,
                dense: &self.dense,
                cache: self.sequences[latents.sequence.0].as_mut(),
                own,
                compressed,
                queries,
                query_tails,
                angles,
                groups,
            };
            attend.attend(&mut self.pool, self.workspace.as_mut(), out);
        }
    }

    fn gated_delta(&mut self, out: Rows, operation: &GatedDelta) {
        let Place::Floats(State::Delta(heads), floats) =
            self.sizes.places[operation.state.0].clone()
        else {
            unreachable!("the delta rule keeps its matrices")
        };
        let GatedDelta { mixed, gate, alpha, beta, .. } = *operation;
        let rows = self.scratch.split([out, mixed, gate, alpha, beta]);
        let state = &mut self.sequences[operation.sequence.0].as_mut()[floats];
        Delta { isa: self.isa, operation, heads, dense: &self.dense }.run(
            &mut self.pool,
            (state, self.workspace.as_mut()),
            rows,
        );
    }

    fn convolve(&mut self, out: Rows, operation: &Convolution) {
        let floats = self.floats_of(operation.state);
        let history = &mut self.sequences[operation.sequence.0].as_mut()[floats];
        let [out, input, own] = self.scratch.split([out, operation.input, operation.own_weights]);
        let weights = self.dense.vector(operation.weights);
        convolve((self.isa, &mut self.pool), operation, (weights, history), (out, input, own));
    }

    /// A long chunk reads a whole layer while its token mixer runs. Others have been predicted a
    /// layer before, but for the first.
    fn prefetch(&mut self, mixture: MixtureId, x: Rows, norm: Option<Norm>, router: MatrixId) {
        self.trial.add_layer();
        self.grow_cache(mixture, x.count);
        if !self.store.prefetch_all_for(mixture.0, x.count * self.layers[mixture.0].per_token) {
            self.predictor.expect(mixture, x, norm, router);
            if !self.predictor.has_predicted(mixture) {
                self.predict(mixture, x);
            }
        }
    }

    fn predict(&mut self, mixture: MixtureId, x: Rows) {
        if self.trial.pays() && self.store.index().absent(mixture.0).next().is_some() {
            self.grow_cache(mixture, x.count);
            let machine = (self.isa, &mut self.pool, &mut self.store, &self.dense);
            let (layer, x) =
                ((mixture, &self.layers[mixture.0]), &self.scratch.as_mut()[x.floats()]);
            self.predictor.predict(layer, machine, self.workspace.as_mut(), x);
        }
    }

    /// Gives pages to the slots that a layer's reads for so many tokens will fill.
    fn grow_cache(&mut self, mixture: MixtureId, tokens: usize) {
        let MixtureShape { experts, per_token, .. } = self.layers[mixture.0];
        let touch = &mut |bytes: &mut [u8]| touch(&mut self.pool, bytes);
        self.store.commit_rationed(mixture.0, experts.min(tokens * per_token), touch);
    }

    fn route(&mut self, mixture: MixtureId, logits: Rows) {
        let MixtureShape { experts: count, per_token, router, .. } = self.layers[mixture.0];
        let logits = &self.scratch.as_mut()[logits.floats()];
        self.routing.route(&router, &self.dense, logits, count, per_token);
        self.store.queue_request(mixture.0, &self.routing.picks, per_token);
        self.predictor.learn(mixture, logits);
        self.routed = mixture;
    }

    fn mix(&mut self, residual: Rows, x: Rows, scale: f32) -> Result<()> {
        let following = self.store.index().following_layer().map(MixtureId);
        if let Some((next, x)) = following.and_then(|it| self.predictor.next(self.routed, it, x)) {
            self.predict(next, x);
        }
        let [residual, x] = self.scratch.split([residual, x]);
        let machine = (self.isa, &mut self.pool, &mut self.store, &self.dense);
        let shape = &self.layers[self.routed.0];
        experts::mix(shape, machine, self.workspace.as_mut(), &self.routing, (residual, x), scale)
    }
}

impl<S: Isa> Operations for CpuBackend<S> {
    fn run(&mut self, operation: Operation) -> Result<()> {
        let isa = self.isa;
        if !matches!(operation, Operation::Project { .. }) {
            self.finish_projections();
        }
        match operation {
            Operation::BeginPass { tokens } => {
                self.trial.begin_pass(self.store.reads(), tokens);
                self.predictor.begin_pass();
            }
            Operation::EndPass => self.trial.end_pass(self.store.reads()),
            Operation::RmsNorm { out, x, norm } => self.rms_norm(out, x, norm),
            Operation::Project { .. } => self.projections.push(operation),
            Operation::ProjectGroups { out, x, matrix } => self.project_groups(out, x, matrix),
            Operation::Product { out, x, weights } => self.product(out, x, weights),
            Operation::Add { x, y, factor: Factor::Scale(scale) } => {
                self.combine(x, y, |x, y| add_scaled(isa, x, y, scale));
            }
            Operation::Add { x, y, factor: Factor::Gate(gate) } => self.add_gated(x, y, gate),
            Operation::Swiglu { gate, up } => {
                self.combine(gate, up, |gate, up| swiglu(isa, gate, up))
            }
            Operation::Rowwise(x, rowwise) => {
                rowwise::run((isa, &mut self.pool, &self.dense), &mut self.scratch, x, rowwise);
            }
            Operation::Select(out, selection) => self.select(out, &selection),
            Operation::Pool(out, pooling) => self.pool_groups(out, &pooling),
            Operation::Pick(out, picking) => self.pick_groups(out, &picking),
            Operation::Attend(out, attention) => self.attend(out, &attention),
            Operation::Remember(latents) => self.remember(&latents),
            Operation::AttendLatents(out, attention) => self.attend_latents(out, &attention),
            Operation::GatedDelta(out, delta) => self.gated_delta(out, &delta),
            Operation::Convolve(out, convolution) => self.convolve(out, &convolution),
            Operation::Prefetch { mixture, x, norm, router } => {
                self.prefetch(mixture, x, norm, router)
            }
            Operation::Route { mixture, logits } => self.route(mixture, logits),
            Operation::Mix { residual, x, scale } => self.mix(residual, x, scale)?,
        }
        Ok(())
    }

    fn write(&mut self, rows: Rows, floats: &[f32]) {
        self.finish_projections();
        self.scratch.as_mut()[rows.floats()].copy_from_slice(floats);
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        self.finish_projections();
        floats.copy_from_slice(&self.scratch.as_mut()[rows.floats()]);
        Ok(())
    }
}

impl<S: Isa> Backend for CpuBackend<S> {
    fn reserve(&mut self, shares: Shares) -> Result<()> {
        self.finish_projections();
        // Growing takes no memory until a pass writes, so the order does not matter here.
        self.store.resize(shares.slots)?;
        for (share, positions) in self.sequences.iter_mut().zip(shares.positions) {
            share.resize(self.sizes.sequence_bytes(positions))?;
        }
        let regions = [&mut self.scratch, &mut self.workspace];
        regions
            .into_iter()
            .zip(self.sizes.bytes(shares))
            .try_for_each(|(share, bytes)| share.resize(bytes))?;
        Ok(())
    }

    fn commit_slots(&mut self, slots: usize) -> Result<()> {
        self.store.resize(slots)?;
        self.store.commit_at_start(&mut |bytes| touch(&mut self.pool, bytes));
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
            Place::Floats(_, floats) => {
                bytes.copy_from_slice(&held[4 * floats.start..4 * floats.end])
            }
            Place::KeyValues(layer) => layer.save(positions, held, bytes),
            Place::Latents(cache) => cache
                .saved(positions)
                .for_each(|[own, saved]| bytes[saved].copy_from_slice(&held[own])),
            Place::Index(index) => {
                for (position, saved) in positions.zip(bytes.chunks_exact_mut(2 * index.width)) {
                    saved.copy_from_slice(&held[2 * index.words(position).start..][..saved.len()]);
                }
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
            Place::Floats(_, floats) => {
                held[4 * floats.start..4 * floats.end].copy_from_slice(bytes)
            }
            Place::KeyValues(layer) => layer.restore(positions, held, bytes),
            Place::Latents(cache) => cache
                .saved(positions)
                .for_each(|[own, saved]| held[own].copy_from_slice(&bytes[saved])),
            Place::Index(index) => {
                for (position, saved) in positions.zip(bytes.chunks_exact(2 * index.width)) {
                    held[2 * index.words(position).start..][..saved.len()].copy_from_slice(saved);
                }
            }
        }
        Ok(())
    }

    fn preload(&mut self, mixture: MixtureId, experts: &[ExpertId]) -> Result<()> {
        self.store.commit(mixture.0, experts.len(), &mut |bytes| touch(&mut self.pool, bytes));
        self.store.begin(mixture.0);
        self.store.request_also(experts.iter().copied());
        while self.store.wait()?.is_some() {}
        Ok(())
    }

    fn foresee(&mut self, mixture: MixtureId, experts: &[ExpertId]) {
        let touch = &mut |bytes: &mut [u8]| touch(&mut self.pool, bytes);
        self.store.commit_rationed(mixture.0, experts.len(), touch);
        self.store.foresee(mixture.0, experts.iter().copied());
        self.predictor.foresee(mixture);
    }

    fn index(&mut self) -> &mut Index {
        self.store.index_mut()
    }

    fn limit_slots(&mut self, limit: Box<dyn Fn() -> usize + Send>) {
        self.store.limit_by(limit);
    }

    fn disk_wait(&self) -> Duration {
        self.store.waited()
    }
}
