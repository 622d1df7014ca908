//! Launches routing, and the work of the picked experts.

use bytemuck::{Pod, Zeroable, cast_slice};
use spillway_ops::{Expert, Mixture, Rows};
use spillway_store::PARTS;

use super::code::Kernel;
use super::elementwise::{Change, Elementwise};
use super::product::{Input, Jobs, MATMUL_TOKENS, Product, Selection, Weights};
use super::{FEW_TOKENS, Launcher, THREADS};
use crate::driver::Address;
use crate::footprint::expert_buffers;
use crate::fusion::Products;

/// The jobs of one launch: at least every pick of a few tokens.
pub const MOST_JOBS: usize = 1024;

/// Some of the sorted picks, all of the expert at `slot`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    pub slot: Address,
    pub first: u32,
    pub count: u32,
}

impl Job {
    /// In a pass of so many tokens.
    pub fn most_rows(tokens: usize) -> usize {
        if tokens <= FEW_TOKENS { tokens } else { MATMUL_TOKENS }
    }
}

/// What a layer's experts have in common.
#[derive(Clone, Copy)]
pub struct Shape {
    pub experts: usize,
    pub per_token: usize,
    pub normalize: bool,
    /// Of each part in a slot.
    pub offsets: [usize; PARTS],
    expert: Expert,
}

impl Shape {
    pub fn new(mixture: &Mixture, offsets: [usize; PARTS]) -> Self {
        Self {
            experts: mixture.experts.len(),
            per_token: mixture.experts_per_token,
            normalize: mixture.normalize,
            offsets,
            expert: mixture.experts[0],
        }
    }

    fn weights(&self) -> [Weights; 3] {
        let Expert { gate, up, down } = &self.expert;
        let planes =
            |first: usize| std::array::from_fn(|plane| self.offsets[first + plane] as Address);
        [Weights::new(gate, planes(0)), Weights::new(up, planes(3)), Weights::new(down, planes(6))]
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub logits: Rows,
    pub per_token: usize,
    pub normalize: bool,
    /// Where the picks go, and the table of slots if the kernel should make jobs of the hits.
    pub mailbox: Address,
    pub slots: Address,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RouteArguments {
    logits: Address,
    weights: Address,
    mailbox: Address,
    slots: Address,
    jobs: Address,
    tokens: u32,
    experts: u32,
    per_token: u32,
    normalize: u32,
    rider: Elementwise,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Combine {
    residual: Address,
    outputs: Address,
    weights: Address,
    shared: Address,
    gate: Address,
    floats: u32,
    width: u32,
    per_token: u32,
    scale: f32,
}

impl Launcher {
    pub fn route(&mut self, route: &Route, rider: Option<Change>) {
        let arguments = RouteArguments {
            logits: self.rows(route.logits),
            weights: self.memory.at(self.work.weights),
            mailbox: route.mailbox,
            slots: route.slots,
            jobs: self.memory.at(self.work.jobs),
            tokens: route.logits.count as u32,
            experts: route.logits.width as u32,
            per_token: route.per_token as u32,
            normalize: route.normalize.into(),
            rider: rider.map_or(Elementwise::zeroed(), |rider| self.elementwise(rider)),
        };
        self.launch(
            Kernel::Route,
            [route.logits.count + arguments.rider.blocks(), 1, 1],
            &arguments,
        );
    }

    /// What needs no word from the host: for a few tokens, the jobs that `route` made.
    pub fn start_experts(&mut self, shape: &Shape, x: Rows, shared_down: Option<Products>) {
        assert_eq!(x.width, shape.expert.gate.columns);
        let shared_down = shared_down.and_then(|task| self.batch(&task)[0]);
        if x.count <= FEW_TOKENS {
            let selection = Selection {
                jobs: self.memory.at(self.work.jobs),
                order: 0,
                job_rows: 1,
                divisor: 1,
            };
            return self.run_experts(
                shape,
                x,
                Jobs { selection, count: x.count * shape.per_token },
                shared_down,
            );
        }
        self.matvec([shared_down, None, None, None]);
        if shape.weights()[..2].iter().any(|weights| weights.decoder().is_some()) {
            let [.., quantized_x, _] = self.expert_buffers(shape, x.count);
            self.quantize(Jobs::dense(x.count), Input::new(self.rows(x), x.width), quantized_x);
        }
    }

    /// The sorted picks, which later jobs refer to.
    pub fn set_order(&mut self, order: &[u32]) {
        self.queue.upload(self.memory.at(self.work.order), cast_slice(order));
    }

    pub fn run_jobs(&mut self, shape: &Shape, x: Rows, jobs: &[Job]) {
        let selection = Selection {
            jobs: self.memory.at(self.work.jobs),
            order: self.memory.at(self.work.order),
            job_rows: jobs.iter().map(|job| job.count).fold(1, u32::max),
            divisor: 1,
        };
        self.queue.upload(selection.jobs, cast_slice(jobs));
        self.run_experts(shape, x, Jobs { selection, count: jobs.len() }, None);
    }

    fn run_experts(&mut self, shape: &Shape, x: Rows, jobs: Jobs, shared_down: Option<Product>) {
        let [gates, ups, outputs, quantized_x, quantized_hidden] =
            self.expert_buffers(shape, x.count);
        let [gate, up, down] = shape.weights();
        let by_token = Jobs {
            selection: Selection { divisor: shape.per_token as u32, ..jobs.selection },
            ..jobs
        };
        let input = Input::new(self.rows(x), x.width);
        let inward =
            |weights, out| Some(Product { weights, jobs: by_token, input, out, sum: None });
        let inward = [inward(gate, gates), inward(up, ups), None, None];
        let mut hidden = Input::new(gates, down.columns);
        hidden.up = ups;
        let outward = [
            Some(Product { weights: down, jobs, input: hidden, out: outputs, sum: None }),
            shared_down,
            None,
            None,
        ];
        if x.count <= FEW_TOKENS {
            self.matvec(inward);
            return self.matvec(outward);
        }
        self.matmul(inward, quantized_x);
        if down.decoder().is_some() {
            self.quantize(jobs, hidden, quantized_hidden);
        }
        self.matmul(outward, quantized_hidden);
    }

    pub fn combine(
        &mut self,
        shape: &Shape,
        residual: Rows,
        scale: f32,
        gated: Option<(Rows, Rows)>,
    ) {
        assert_eq!(residual.width, shape.expert.down.rows);
        let (shared, gate) =
            gated.map_or((0, 0), |(shared, gate)| (self.rows(shared), self.rows(gate)));
        let arguments = Combine {
            residual: self.rows(residual),
            outputs: self.expert_buffers(shape, residual.count)[2],
            weights: self.memory.at(self.work.weights),
            shared,
            gate,
            floats: residual.floats().len() as u32,
            width: residual.width as u32,
            per_token: shape.per_token as u32,
            scale,
        };
        self.launch(Kernel::Combine, [residual.floats().len().div_ceil(THREADS), 1, 1], &arguments);
    }

    /// The gates, ups and outputs of the picks, then the tokens' and the picks' quantized inputs.
    fn expert_buffers(&self, shape: &Shape, tokens: usize) -> [Address; 5] {
        let (offsets, _) = expert_buffers(&shape.expert.gate, tokens, shape.per_token);
        offsets.map(|offset| self.memory.at(self.work.buffers + offset))
    }
}
