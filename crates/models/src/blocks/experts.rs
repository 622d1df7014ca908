//! A router, the experts that it picks from, and perhaps one that every token goes through.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{
    Activation, Factor, Gating, MOST_EXPERTS, MOST_PICKS, Mixture, MixtureId, Norm, Operation,
    Router, Rows, Score, Transform,
};

use super::{ExpertTensors, Mlp, Projection};
use crate::loader::Loader;
use crate::settings::Setting::{Flag, Null, Number, Text};
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::Step;

pub const EXPERTS_PER_TOKEN: Name = Name("num_experts_per_tok", "expert_used_count");
const GGUF_ROUTER: &str = "ffn_gate_inp.weight";
const SCALE: Name = Name("routed_scaling_factor", "expert_weights_scale");
const MAXIMUM_SHARED: usize = 16;

/// What a family calls the settings and the tensors of its experts.
#[derive(Debug)]
pub struct ExpertNames {
    pub inner_width: Name,
    pub per_token: Name,
    /// These two are for folders, which versions of transformers and mlx-lm write differently.
    pub routers: &'static [&'static str],
    pub tensors: &'static [ExpertTensors],
    /// A factor on each expert's weight.
    pub scales: Option<Name>,
}

#[derive(Clone, Copy, Debug)]
pub struct ExpertsConfig {
    pub names: &'static ExpertNames,
    pub experts: usize,
    pub experts_per_token: usize,
    pub inner_width: usize,
    pub router: Router,
    pub gating: Gating,
    /// The tensor for [`Router::selection_bias`].
    pub selection_bias: Option<Name>,
}

impl ExpertsConfig {
    /// Experts under a softmax. `normalize` says whether the picks' probabilities are scaled to sum
    /// to one.
    pub fn read(settings: &Settings, names: &'static ExpertNames, normalize: bool) -> Result<Self> {
        // The second is Ollama's spelling.
        for key in ["expert_weights_norm", "norm_top_k_prob"] {
            settings.refuse("other router weights", Name("", key), &[Flag(normalize)])?;
        }
        let score = Name("", "expert_gating_func");
        settings.refuse("a router without softmax", score, &[Number(1.0)])?;
        let unscaled = [Null, Number(0.0), Number(1.0)];
        settings.refuse("a scale on the routed experts", SCALE, &unscaled)?;
        let experts = [Name("num_experts", "expert_count"), Name("num_local_experts", "")];
        Self::new(settings, names, settings.first_of(&experts), Router::softmax(normalize))
    }

    /// Experts as DeepSeek routes them: each has a `score` of its own, to which a bias is added for
    /// picking it, and the weights have a scale.
    pub fn read_biased(
        settings: &Settings,
        names: &'static ExpertNames,
        score: Score,
    ) -> Result<Self> {
        let (text, number) = match score {
            Score::Softmax => ("softmax", 1.0),
            Score::Sigmoid => ("sigmoid", 2.0),
            Score::SqrtSoftplus => ("sqrtsoftplus", 4.0),
        };
        let function = Name("scoring_func", "expert_gating_func");
        settings.refuse("another score in the router", function, &[Text(text), Number(number)])?;
        settings.refuse("other picks", Name("topk_method", ""), &[Text("noaux_tc")])?;
        for key in ["n_group", "topk_group"] {
            settings.refuse("groups of experts", Name(key, ""), &[Number(1.0)])?;
        }
        // Each family has a default of its own in transformers.
        settings.require(Name(SCALE.0, ""))?;
        let normalize = Name("norm_topk_prob", "expert_weights_norm");
        let normalize = settings.flag(normalize, settings.gguf().is_none())?;
        let router =
            Router { score, scale: settings.scale(SCALE, 1.0)?, ..Router::softmax(normalize) };
        let experts = [Name("n_routed_experts", "expert_count"), Name("num_local_experts", "")];
        let selection_bias = Some(Name("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"));
        let config = Self::new(settings, names, settings.first_of(&experts), router)?;
        Ok(Self { selection_bias, ..config })
    }

    fn new(
        settings: &Settings,
        names: &'static ExpertNames,
        count: Name,
        router: Router,
    ) -> Result<Self> {
        let activations = [Text("silu"), Text("swish")];
        settings.refuse("an activation other than SiLU", Name("hidden_act", ""), &activations)?;
        settings.refuse("biases", Name("mlp_bias", ""), &[Null, Flag(false)])?;
        let experts = settings.count(count, 1..=MOST_EXPERTS)?;
        Ok(Self {
            names,
            experts,
            experts_per_token: settings.count(names.per_token, 1..=experts.min(MOST_PICKS))?,
            inner_width: settings.count(names.inner_width, 1..=MAXIMUM_WIDTH)?,
            router,
            gating: Gating::Silu,
            selection_bias: None,
        })
    }

    /// The shared experts of such a model, which are one MLP.
    pub fn load_shared(self, loader: &mut Loader) -> Result<Mlp> {
        let count = Name("n_shared_experts", "expert_shared_count");
        let count = loader.settings.optional_count(count, 1..=MAXIMUM_SHARED)?.unwrap_or(1);
        let names = [
            Name("mlp.shared_experts.gate_proj.weight", "ffn_gate_shexp.weight"),
            Name("mlp.shared_experts.up_proj.weight", "ffn_up_shexp.weight"),
            Name("mlp.shared_experts.down_proj.weight", "ffn_down_shexp.weight"),
        ];
        Mlp::load(loader, names, count * self.inner_width, Activation::Silu)
    }

    pub fn load(self, loader: &mut Loader, shared: Option<SharedExpert>) -> Result<Experts> {
        let Self { names, experts: count, inner_width, .. } = self;
        let routers = Vec::from_iter(names.routers.iter().map(|name| Name(name, GGUF_ROUTER)));
        let router = loader.projection(loader.first_of(&routers), count, loader.width)?;
        // Before the experts, which would take a GGUF's for the scales of their last matrices.
        let [expert_scales, selection_bias] = [names.scales, self.selection_bias].map(|name| {
            name.map(|name| loader.vector(name, &[count], Transform::None)).transpose()
        });
        let tensors = ExpertTensors::detect(loader, names.tensors);
        let experts = tensors.experts(loader, count, inner_width)?;
        let mixture = Mixture {
            experts,
            experts_per_token: self.experts_per_token,
            router: Router {
                expert_scales: expert_scales?,
                selection_bias: selection_bias?.or(self.router.selection_bias),
                ..self.router
            },
            gating: self.gating,
            interleaved: matches!(tensors, ExpertTensors::Interleaved(_)),
            biases: tensors.biases(loader, count, inner_width)?,
        };
        Ok(Experts { router, mixture: loader.mixture(mixture), shared, is_masked: false })
    }
}

#[derive(Debug)]
pub struct Experts {
    router: Projection,
    mixture: MixtureId,
    shared: Option<SharedExpert>,
    is_masked: bool,
}

impl Experts {
    /// For a layer whose picks [a table](super::TokenRoutes) names.
    pub fn masked(self) -> Self {
        Self { is_masked: true, ..self }
    }

    /// The disk is idle while the token mixer runs, so a back end hears of the experts before it.
    pub fn prefetch(&self, step: &mut Step, x: Rows, norm: Option<Norm>) {
        if !step.is_drafting && !self.is_masked {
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
        if self.is_masked {
            step.ops.add_scaled(logits, step.frame.masks_of(self.mixture.0), 1.0);
        }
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

/// A resident expert, which each token may weigh by a sigmoid of its own.
#[derive(Debug)]
pub struct SharedExpert {
    mlp: Mlp,
    weight: Option<Projection>,
}

impl SharedExpert {
    /// `weight` names the row whose sigmoid weighs it.
    pub fn load(
        loader: &mut Loader,
        mlp: [Name; 3],
        weight: Name,
        inner_width: usize,
    ) -> Result<Self> {
        Ok(Self {
            mlp: Mlp::load(loader, mlp, inner_width, Activation::Silu)?,
            weight: Some(loader.projection(weight, 1, loader.width)?),
        })
    }

    pub fn plain(mlp: Mlp) -> Self {
        Self { mlp, weight: None }
    }

    fn add_to(&self, step: &mut Step, x: Rows, normed: Rows) {
        let gate = |weight| Factor::Gate(step.project(normed, weight));
        let factor = self.weight.map_or(Factor::Scale(1.0), gate);
        let y = self.mlp.forward(step, normed);
        step.ops.run(Operation::Add { x, y, factor });
    }
}
