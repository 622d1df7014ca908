//! A router, the experts that it picks from, and perhaps one that every token goes through.

use std::ops::Range;

use spillway_formats::{Encoding, Error, Matrix, Result};
use spillway_ops::{
    Expert, ExpertBiases, Factor, Gating, MOST_EXPERTS, MOST_PICKS, Mixture, MixtureId, Norm,
    Operation, Router, Rows, Transform,
};

use super::Projection;
use crate::loader::Loader;
use crate::settings::Setting::{Flag, Null, Number, Text};
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::Step;

// The families' spellings; among them those of transformers 4 and 5, and of mlx-lm.
const ROUTER: [Name; 5] = [
    Name("mlp.gate.weight", "ffn_gate_inp.weight"),
    Name("block_sparse_moe.router.layer.weight", ""),
    Name("block_sparse_moe.router.weight", ""),
    Name("router.proj.weight", ""),
    Name("mlp.router.weight", ""),
];
const STACKED_GATE_AND_UP: [Name; 4] = [
    Name("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    Name("block_sparse_moe.input_linear.weight", ""),
    Name("block_sparse_moe.experts.gate_up_proj", ""),
    Name("experts.gate_up_proj", ""),
];
const STACKED_GATE: [Name; 4] = [
    Name("mlp.switch_mlp.gate_proj.weight", "ffn_gate_exps.weight"),
    Name("block_sparse_moe.switch_mlp.gate_proj.weight", ""),
    Name("experts.switch_glu.gate_proj.weight", ""),
    Name("mlp.experts.gate_proj.weight", ""),
];
const STACKED_UP: [Name; 4] = [
    Name("mlp.switch_mlp.up_proj.weight", "ffn_up_exps.weight"),
    Name("block_sparse_moe.switch_mlp.up_proj.weight", ""),
    Name("experts.switch_glu.up_proj.weight", ""),
    Name("mlp.experts.up_proj.weight", ""),
];
const STACKED_DOWN: [Name; 8] = [
    Name("mlp.experts.down_proj", "ffn_down_exps.weight"),
    Name("mlp.switch_mlp.down_proj.weight", ""),
    Name("block_sparse_moe.output_linear.weight", ""),
    Name("block_sparse_moe.experts.down_proj", ""),
    Name("block_sparse_moe.switch_mlp.down_proj.weight", ""),
    Name("experts.down_proj", ""),
    Name("experts.switch_glu.down_proj.weight", ""),
    Name("mlp.experts.down_proj.weight", ""),
];

#[derive(Clone, Copy, Debug)]
pub struct ExpertsConfig {
    pub experts: usize,
    pub experts_per_token: usize,
    pub inner_width: usize,
    pub normalize: bool,
    pub gating: Gating,
    /// A factor on each expert's weight.
    pub scales: Option<Name>,
    /// In a tensor that holds both the gate and up, whether their rows alternate.
    pub fused_rows_alternate: bool,
}

impl ExpertsConfig {
    /// `normalize` says whether the picked experts' probabilities are scaled to sum to one.
    pub fn read(settings: &Settings, inner_width: Name, normalize: bool) -> Result<Self> {
        let picked = Name("num_experts_per_tok", "expert_used_count");
        Self::read_with(settings, [inner_width, picked], normalize)
    }

    /// The same, for a family with its own name for how many experts are `picked`.
    pub fn read_with(
        settings: &Settings,
        [inner_width, picked]: [Name; 2],
        normalize: bool,
    ) -> Result<Self> {
        let activations = [Text("silu"), Text("swish")];
        settings.refuse("an activation other than SiLU", Name("hidden_act", ""), &activations)?;
        // The second is Ollama's spelling.
        for key in ["expert_weights_norm", "norm_top_k_prob"] {
            settings.refuse("other router weights", Name("", key), &[Flag(normalize)])?;
        }
        settings.refuse("biases", Name("mlp_bias", ""), &[Null, Flag(false)])?;
        let dense = "layers without experts";
        settings.refuse(
            dense,
            Name("mlp_only_layers", "leading_dense_block_count"),
            &[Null, Number(0.0)],
        )?;
        settings.refuse(dense, Name("decoder_sparse_step", ""), &[Number(1.0)])?;
        settings.refuse(
            "a router without softmax",
            Name("", "expert_gating_func"),
            &[Number(1.0)],
        )?;
        let scale = Name("routed_scaling_factor", "expert_weights_scale");
        settings.refuse(
            "a scale on the routed experts",
            scale,
            &[Null, Number(0.0), Number(1.0)],
        )?;

        let experts = [Name("num_experts", "expert_count"), Name("num_local_experts", "")];
        let experts = settings.count(settings.first_of(&experts), 1..=MOST_EXPERTS)?;
        Ok(Self {
            experts,
            experts_per_token: settings.count(picked, 1..=experts.min(MOST_PICKS))?,
            inner_width: settings.count(inner_width, 1..=MAXIMUM_WIDTH)?,
            normalize,
            gating: Gating::Silu,
            scales: None,
            fused_rows_alternate: false,
        })
    }

    pub fn load(self, loader: &mut Loader, shared: Option<SharedExpert>) -> Result<Experts> {
        let Self { experts_per_token, normalize, gating, .. } = self;
        let projection = loader.projection(loader.first_of(&ROUTER), self.experts, loader.width)?;
        let fused = STACKED_GATE_AND_UP.iter().any(|&name| loader.has(name));
        let interleaved = fused && self.fused_rows_alternate;
        if interleaved && !loader.is_gguf() {
            self.refuse_transposed(loader)?;
        }
        let experts = if loader.has(Name("mlp.experts.0.down_proj.weight", "")) {
            self.one_by_one(loader)?
        } else {
            self.stacked(loader, fused)?
        };
        let scales = self.scales.map(|name| loader.vector(name, &[self.experts], Transform::None));
        let (expert_scales, biases) = (scales.transpose()?, self.biases(loader, interleaved)?);
        let router = Router { expert_scales, ..Router::softmax(normalize) };
        let mixture = Mixture { experts, experts_per_token, router, gating, interleaved, biases };
        Ok(Experts { router: projection, mixture: loader.mixture(mixture), shared })
    }

    /// transformers keeps such experts with a column for each output, unless they are MXFP4.
    fn refuse_transposed(self, loader: &Loader) -> Result<()> {
        let name = loader.full_name(loader.first_of(&STACKED_GATE_AND_UP));
        let stack =
            loader.catalog.matrix(&name, &[self.experts, loader.width, 2 * self.inner_width]);
        if !stack.is_ok_and(|stack| matches!(stack.encoding, Encoding::Float(_))) {
            return Ok(());
        }
        let cause = format!("tensor `{name}` holds its experts transposed, which is not supported");
        Err(Error::unsupported(
            loader.catalog.path(),
            cause,
            "Use the MXFP4 original, or a GGUF or MLX conversion",
        ))
    }

    fn biases(self, loader: &mut Loader, interleaved: bool) -> Result<Option<ExpertBiases>> {
        let (inner, width) = (self.inner_width, loader.width);
        let mut bias =
            |names: &[Name], rows| loader.bias(loader.first_of(names), &[self.experts, rows]);
        let (gate, up) = if interleaved {
            bias(&STACKED_GATE_AND_UP, 2 * inner).map(|both| (both, both))?
        } else {
            (bias(&STACKED_GATE, inner)?, bias(&STACKED_UP, inner)?)
        };
        let all = gate.zip(up).zip(bias(&STACKED_DOWN, width)?);
        Ok(all.map(|((gate, up), down)| ExpertBiases { gate, up, down }))
    }

    fn stacked(self, loader: &mut Loader, fused: bool) -> Result<Vec<Expert>> {
        let (inner, width) = (self.inner_width, loader.width);
        let mut stack = |names: &[Name], rows: usize, columns: usize| {
            let name = loader.full_name(loader.first_of(names));
            let stack = loader.find(name, &[self.experts, rows, columns]);
            stack.map(|stack| move |index: usize| stack.slice(index * rows..(index + 1) * rows))
        };
        let down = stack(&STACKED_DOWN, width, inner)?;
        if fused {
            let both = stack(&STACKED_GATE_AND_UP, 2 * inner, width)?;
            let expert = |index| Expert {
                gate: both(index).slice(0..inner),
                up: both(index).slice(inner..2 * inner),
                down: down(index),
            };
            Ok((0..self.experts).map(expert).collect())
        } else {
            let (gate, up) =
                (stack(&STACKED_GATE, inner, width)?, stack(&STACKED_UP, inner, width)?);
            let expert = |index| Expert { gate: gate(index), up: up(index), down: down(index) };
            Ok((0..self.experts).map(expert).collect())
        }
    }

    fn one_by_one(self, loader: &mut Loader) -> Result<Vec<Expert>> {
        let (inner, width) = (self.inner_width, loader.width);
        let prefix = loader.full_name(Name("mlp.experts", ""));
        let encodings = |expert: &Expert| [expert.gate, expert.up, expert.down].map(|m| m.encoding);
        let mut experts: Vec<Expert> = Vec::with_capacity(self.experts);
        for index in 0..self.experts {
            let mut find = |part: &str, shape: [usize; 2]| -> Result<Matrix> {
                loader.find(format!("{prefix}.{index}.{part}_proj.weight"), &shape)
            };
            let expert = Expert {
                gate: find("gate", [inner, width])?,
                up: find("up", [inner, width])?,
                down: find("down", [width, inner])?,
            };
            if experts.first().is_some_and(|first| encodings(first) != encodings(&expert)) {
                let cause =
                    format!("`{prefix}.{index}` is encoded unlike its layer's first expert");
                let fix = "Convert the model with one encoding for each layer's experts";
                return Err(Error::unsupported(loader.catalog.path(), cause, fix));
            }
            experts.push(expert);
        }
        Ok(experts)
    }
}

#[derive(Debug)]
pub struct Experts {
    router: Projection,
    mixture: MixtureId,
    shared: Option<SharedExpert>,
}

impl Experts {
    /// The disk is idle while the token mixer runs, so a back end hears of the experts before it.
    pub fn prefetch(&self, step: &mut Step, x: Rows, norm: Option<Norm>) {
        if !step.is_drafting {
            let (mixture, router) = (self.mixture, self.router.matrix);
            step.ops.run(Operation::Prefetch { mixture, x, norm, router });
        }
    }

    /// Picks the whole pass's experts at once, so that each is read from the disk only once.
    /// `input` gives the router's input for a block.
    pub fn route(&self, step: &mut Step, mut input: impl FnMut(&mut Step, Range<usize>) -> Rows) {
        let logits = step.rows(step.pass.tokens(), self.router.outputs);
        step.for_each_block(|step, block| {
            let x = input(step, block.clone());
            step.project_into(logits.slice(block), x, self.router);
        });
        step.ops.run(Operation::Route { mixture: self.mixture, logits });
    }

    /// `x += shared(normed) + scale * routed(normed)`, after [`Self::route`].
    pub fn add_to(&self, step: &mut Step, x: Rows, normed: Rows, scale: f32) {
        // Computed while the routed experts are being read.
        if let Some(shared) = &self.shared {
            step.for_each_block(|step, block| {
                shared.add_to(step, x.slice(block.clone()), normed.slice(block));
            });
        }
        step.ops.run(Operation::Mix { residual: x, x: normed, scale });
    }
}

/// A resident expert that each token weighs by a sigmoid of its own.
#[derive(Debug)]
pub struct SharedExpert {
    gate: Projection,
    up: Projection,
    down: Projection,
    weight: Projection,
}

impl SharedExpert {
    pub fn load(loader: &mut Loader, inner_width: usize) -> Result<Self> {
        let gate = Name("mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight");
        let up = Name("mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight");
        let down = Name("mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight");
        let weight = Name("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight");
        Ok(Self {
            gate: loader.projection(gate, inner_width, loader.width)?,
            up: loader.projection(up, inner_width, loader.width)?,
            down: loader.projection(down, loader.width, inner_width)?,
            weight: loader.projection(weight, 1, loader.width)?,
        })
    }

    fn add_to(&self, step: &mut Step, x: Rows, normed: Rows) {
        let weight = step.project(normed, self.weight);
        let gate = step.project(normed, self.gate);
        let up = step.project(normed, self.up);
        step.ops.run(Operation::Swiglu { gate, up });
        let down = step.project(gate, self.down);
        step.ops.run(Operation::Add { x, y: down, factor: Factor::Gate(weight) });
    }
}
