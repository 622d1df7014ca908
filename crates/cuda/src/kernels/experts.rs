//! Launches routing, and the work of the picked experts.

use bytemuck::cast_slice;
use spillway_ops::{Expert, Gating, MixtureShape, Products, Rows, Score};
use spillway_scheduler::{Mailbox, Prediction};

use super::bindings::{
    self, Change, Combine, Group, Input, Join, Quantize, Route, Selection, THREADS,
};
use super::code::Kernel;
use super::product::{Jobs, Product, Weights};
use super::{FEW_TOKENS, Launcher};
use crate::driver::Address;
use crate::footprint::expert_buffers;

/// The jobs of one launch: at least every pick of a few tokens.
pub const MOST_JOBS: usize = 1024;

/// The most picks in a job of a few tokens: those of a token and its drafts.
pub const FEW_JOB_ROWS: usize = 5;

/// Whether the last product can make its input on the way.
pub fn is_plain(shape: &MixtureShape) -> bool {
    shape.gating == Gating::Silu && !shape.interleaved && shape.biases.is_none()
}

impl Launcher {
    /// For a lone token, it also makes a job of each pick that is in the layer's table.
    pub fn pick(&mut self, mailbox: Mailbox, logits: Rows, swiglu: Option<[Rows; 2]>) {
        let shape = &self.shapes[mailbox.layer];
        assert_eq!(logits.width, shape.experts);
        let arguments = Route {
            weights: self.memory.at(self.work.weights),
            picks: self.memory.at(self.work.picks),
            slots: if logits.count == 1 { self.experts.table(mailbox.layer) } else { 0 },
            jobs: self.memory.at(self.work.jobs),
            per_token: shape.per_token as u32,
            rider: swiglu.map(|rows| self.elementwise(Change::SWIGLU, rows)).unwrap_or_default(),
            ..self.route_arguments(mailbox, self.rows(logits), logits.count)
        };
        self.launch(Kernel::ROUTE, [logits.count + arguments.rider.blocks(), 1, 1], &arguments);
    }

    /// False if the router does not take `x`.
    pub fn pick_early(&mut self, Prediction { x, norm, router, mailbox }: Prediction) -> bool {
        let (weights, logits) =
            (self.dense.matrices[router.0], self.memory.at(self.work.predicted));
        if weights.columns != x.width {
            return false;
        }
        let input = Input::new(self.rows(x), x.width);
        let input = norm.map_or(input, |norm| self.normed(input, norm));
        let product = Product::new(weights, Jobs::dense(1), input, logits);
        self.matvec([Some(product), None, None, None]);
        let arguments = self.route_arguments(mailbox, logits, 1);
        self.launch(Kernel::ROUTE, [1, 1, 1], &arguments);
        true
    }

    /// For picks that go only to the host.
    fn route_arguments(&self, mailbox: Mailbox, logits: Address, tokens: usize) -> Route {
        let MixtureShape { experts, router, .. } = self.shapes[mailbox.layer];
        let groups = router.groups.map_or([0; 3], |it| [it.count, it.kept, it.summed]);
        let [groups, kept_groups, summed] = groups.map(|count| count as u32);
        let router = bindings::Router {
            selection_bias: self.dense.optional(router.selection_bias),
            expert_scales: self.dense.optional(router.expert_scales),
            score: match router.score {
                Score::Softmax => bindings::Score::SOFTMAX,
                Score::Sigmoid => bindings::Score::SIGMOID,
                Score::SqrtSoftplus => bindings::Score::SQRT_SOFTPLUS,
            },
            ranks_logits: router.ranks_logits().into(),
            normalize: router.normalize.into(),
            groups,
            kept_groups,
            summed,
            scale: router.scale,
        };
        let [tokens, experts, per_token] = [tokens, experts, mailbox.picks].map(|it| it as u32);
        let mailbox = self.experts.mail.at(mailbox.start);
        Route { logits, router, mailbox, tokens, experts, per_token, ..Default::default() }
    }

    /// What needs no word from the host: for a few tokens, the experts in the layer's table.
    pub fn start_experts(&mut self, layer: usize, x: Rows, shared_down: Option<Products>) {
        let shape = self.shapes[layer];
        assert_eq!(x.width, shape.expert.gate.columns);
        let shared_down = shared_down.and_then(|down| self.batch(&down)[0]);
        let [.., quantized_x, _] = self.expert_buffers(&shape, x.count);
        let (tokens, input) = (Jobs::dense(x.count), Input::new(self.rows(x), x.width));
        if x.count > FEW_TOKENS {
            self.matvec([shared_down, None, None, None]);
            if self.expert_weights(layer)[..2].iter().any(|weights| weights.decoder().is_some()) {
                self.quantize(tokens, input, quantized_x);
            }
            return;
        }
        let jobs = self.jobs(x.count * shape.per_token, x.count.min(FEW_JOB_ROWS), x.count > 1);
        if x.count > 1 {
            let group = Group {
                picks: self.memory.at(self.work.picks),
                slots: self.experts.table(layer),
                order: jobs.selection.order,
                jobs: jobs.selection.jobs,
                count: jobs.count as u32,
                experts: shape.experts as u32,
                job_rows: FEW_JOB_ROWS as u64,
                rider: Quantize::new(tokens, input, quantized_x),
            };
            self.launch(Kernel::GROUP, [1 + group.rider.job_blocks(), 1, 1], &group);
        }
        self.run_experts(layer, x, jobs, shared_down);
    }

    /// The sorted picks, which later jobs refer to.
    pub fn set_order(&mut self, order: &[u32]) {
        self.queue.upload(self.memory.at(self.work.order), cast_slice(order));
    }

    pub fn upload_jobs(&mut self, sorted: bool) -> Jobs {
        let jobs = &self.jobs;
        self.queue.upload(self.memory.at(self.work.jobs), cast_slice(jobs));
        self.jobs(jobs.len(), jobs.iter().map(|job| job.count).fold(1, u32::max) as usize, sorted)
    }

    /// The first `count` jobs on the card, of which none has more than `job_rows`.
    fn jobs(&self, count: usize, job_rows: usize, sorted: bool) -> Jobs {
        let selection = Selection {
            jobs: self.memory.at(self.work.jobs),
            order: if sorted { self.memory.at(self.work.order) } else { 0 },
            job_rows: job_rows as u32,
            divisor: 1,
        };
        Jobs { selection, count }
    }

    pub fn run_experts(&mut self, layer: usize, x: Rows, jobs: Jobs, shared_down: Option<Product>) {
        let shape = self.shapes[layer];
        let [gates, ups, outputs, joined, quantized_x, quantized_hidden] =
            self.expert_buffers(&shape, x.count);
        let [gate, up, down] = self.expert_weights(layer);
        let mut by_token = jobs;
        by_token.selection.divisor = shape.per_token as u32;
        let input = Input::new(self.rows(x), x.width);
        let quantized = if x.count > 1 { quantized_x } else { 0 };
        let inward = |weights, out| {
            Some(Product { quantized, ..Product::new(weights, by_token, input, out) })
        };
        let inward = [inward(gate, gates), inward(up, ups), None, None];
        if x.count <= FEW_TOKENS {
            self.matvec(inward);
        } else {
            self.matmul(inward);
        }
        let mut hidden = Input::new(gates, down.columns);
        if is_plain(&shape) {
            hidden.up = ups;
        } else {
            self.join(&shape, jobs, [gates, ups], joined);
            hidden.x = joined;
        }
        let outward = Product::new(down, jobs, hidden, outputs);
        if x.count <= FEW_TOKENS {
            return self.matvec([Some(outward), shared_down, None, None]);
        }
        if down.decoder().is_some() {
            self.quantize(jobs, hidden, quantized_hidden);
        }
        self.matmul([Some(Product { quantized: quantized_hidden, ..outward }), None, None, None]);
    }

    fn join(&mut self, shape: &MixtureShape, jobs: Jobs, [gates, ups]: [Address; 2], out: Address) {
        let (gating, slope, limit) = match shape.gating {
            Gating::Silu => (bindings::Gating::GATED_BY_SILU, 1.0, 0.0),
            Gating::Gelu => (bindings::Gating::GATED_BY_GELU, 0.0, 0.0),
            Gating::Clamped { slope, limit } => (bindings::Gating::CLAMPED, slope, limit),
            Gating::ClampedSilu { limit } => (bindings::Gating::CLAMPED_SILU, 1.0, limit),
            Gating::Softcapped { gate_cap, up_cap } => {
                (bindings::Gating::SOFTCAPPED, gate_cap, up_cap)
            }
        };
        let width = shape.expert.down.columns;
        let job_blocks = (jobs.selection.job_rows as usize * width).div_ceil(THREADS);
        let arguments = Join {
            selection: jobs.selection,
            gates,
            ups,
            gate_biases: shape.biases.map_or(0, |biases| self.dense.vector(biases.gate)),
            up_biases: shape.biases.map_or(0, |biases| self.dense.vector(biases.up)),
            picks: self.memory.at(self.work.picks),
            out,
            gating,
            width: width as u32,
            interleaved: shape.interleaved.into(),
            job_blocks: job_blocks as u32,
            slope,
            limit,
        };
        self.launch(Kernel::JOIN, [jobs.count * job_blocks, 1, 1], &arguments);
    }

    pub fn combine(
        &mut self,
        layer: usize,
        residual: Rows,
        scale: f32,
        gated: Option<(Rows, Rows)>,
    ) {
        let shape = &self.shapes[layer];
        assert_eq!(residual.width, shape.expert.down.rows);
        let (shared, gate) =
            gated.map_or((0, 0), |(shared, gate)| (self.rows(shared), self.rows(gate)));
        let arguments = Combine {
            residual: self.rows(residual),
            outputs: self.expert_buffers(shape, residual.count)[2],
            weights: self.memory.at(self.work.weights),
            biases: shape.biases.map_or(0, |biases| self.dense.vector(biases.down)),
            picks: self.memory.at(self.work.picks),
            shared,
            gate,
            floats: residual.floats().len() as u32,
            width: residual.width as u32,
            per_token: shape.per_token as u32,
            scale,
        };
        self.launch(Kernel::COMBINE, [residual.floats().len().div_ceil(THREADS), 1, 1], &arguments);
    }

    /// Gate, up and down, as they lie in a slot.
    fn expert_weights(&self, layer: usize) -> [Weights; 3] {
        let Expert { gate, up, down } = self.shapes[layer].expert;
        let offsets = self.footprint.caches.offsets(layer, 0).map(|offset| offset as Address);
        [0, 1, 2].map(|at| Weights::new(&[gate, up, down][at], offsets.as_chunks().0[at]))
    }

    /// The picks' gates, ups, outputs and joined rows, then the tokens' and the picks' quantized inputs.
    pub(super) fn expert_buffers(&self, shape: &MixtureShape, tokens: usize) -> [Address; 6] {
        let (offsets, _) = expert_buffers(shape, tokens);
        offsets.map(|offset| self.memory.at(self.work.buffers + offset))
    }
}
