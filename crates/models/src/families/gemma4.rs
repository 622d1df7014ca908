//! Gemma 4 MoE: attention to a sliding window, or in some layers to everything with wider heads;
//! then routed experts beside a dense MLP. Every block is normed both before and after.

use spillway_formats::Result;
use spillway_ops::{Activation, Gating, Norm, Rows, Rowwise, Transform, VectorId};

use super::sliding_layers;
use crate::blocks::{
    Attention, AttentionConfig, Decoder, ExpertNames, ExpertTensors, Experts, ExpertsConfig,
    KEY_NORM, KEYS, Layer, MIXER_NORM, MLP, Mlp, POST_MIXER_NORM, Rotary, VALUES, refuse_scaling,
};
use crate::loader::Loader;
use crate::settings::Setting::{Flag, Null, Number, Text};
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::Step;

const EXPERTS: ExpertNames = ExpertNames {
    inner_width: Name("moe_intermediate_size", "expert_feed_forward_length"),
    per_token: Name("top_k_experts", "expert_used_count"),
    routers: &["router.proj.weight"],
    tensors: &[
        ExpertTensors::Fused(["experts.gate_up_proj", "experts.down_proj"]),
        ExpertTensors::OneByOne("experts"),
        ExpertTensors::Apart([
            "experts.switch_glu.gate_proj.weight",
            "experts.switch_glu.up_proj.weight",
            "experts.switch_glu.down_proj.weight",
        ]),
    ],
    scales: Some(Name("router.per_expert_scale", "ffn_down_exps.scale")),
};

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    // Some of Ollama's conversions.
    loader.synonyms = &[("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")];
    let per_layer = Name("hidden_size_per_layer_input", "embedding_length_per_layer_input");
    // Without these, transformers builds one of the small models.
    settings.require(Name(per_layer.0, ""))?;
    settings.require(Name("enable_moe_block", ""))?;
    settings.refuse("embeddings for each layer", per_layer, &[Number(0.0)])?;
    let shared = Name("num_kv_shared_layers", "attention.shared_kv_layers");
    settings.refuse("layers that share keys and values", shared, &[Number(0.0)])?;
    settings.refuse("layers without experts", Name("enable_moe_block", ""), &[Flag(true)])?;
    settings.refuse(
        "attention to later text",
        Name("use_bidirectional_attention", ""),
        &[Null, Text("vision")],
    )?;
    let activation = Name("hidden_activation", "hidden_activation");
    settings.refuse("an activation other than GELU", activation, &[Text("gelu_pytorch_tanh")])?;

    loader.has_logit_cap = true;

    let (mut sliding, window) = sliding_layers(&settings, 6)?;
    // transformers overrules the settings in this.
    if let Some(last) = sliding.last_mut().filter(|_| !loader.is_gguf()) {
        *last = false;
    }
    let is_mutual = loader.is_gguf() || settings.is_set(Name("use_bidirectional_attention", ""));
    let mutual_rows = if is_mutual { loader.image_tokens } else { 0 };
    let local =
        AttentionConfig { window: Some(window), mutual_rows, ..attention(loader, &sliding, true)? };
    let global = AttentionConfig { rotary: 1, ..attention(loader, &sliding, false)? };
    check_rotations(&settings, [local.head_width, global.head_width])?;
    let base = |name, default| settings.positive(name, default);
    let local_base =
        base(Name("rope_parameters.sliding_attention.rope_theta", "rope.freq_base_swa"), 1e4)?;
    let global_base =
        base(Name("rope_parameters.full_attention.rope_theta", "rope.freq_base"), 1e6)?;
    let rotaries = vec![
        Rotary::new(local.head_width, local_base),
        proportional(loader, global.head_width, global_base)?,
    ];

    let experts =
        ExpertsConfig { gating: Gating::Gelu, ..ExpertsConfig::read(&settings, &EXPERTS, true)? };
    let dense_width =
        settings.count(Name("intermediate_size", "feed_forward_length"), 1..=MAXIMUM_WIDTH)?;

    let mut decoder = Decoder::load(loader, rotaries, |loader, layer| {
        let attention = if sliding[layer] { local } else { global }.load(loader)?;
        GemmaLayer::load(loader, attention, experts, dense_width)
    })?;
    decoder.embedding_scale = (loader.width as f32).sqrt();
    decoder.mutual_rows = mutual_rows;
    Ok(decoder)
}

/// The attention of one kind of layer. Configurations spell its shape in three ways, so it is taken
/// from the first such layer's tensors.
fn attention(loader: &mut Loader, sliding: &[bool], is_sliding: bool) -> Result<AttentionConfig> {
    let layer = sliding.iter().position(|&sliding| sliding == is_sliding).unwrap_or(0);
    loader.in_layer(layer, |loader| {
        let [head_width, key_rows] =
            [KEY_NORM, KEYS].map(|name| loader.rows_of(&loader.full_name(name)));
        let keys_are_values = match loader.is_gguf() {
            true => !loader.has(VALUES),
            false => {
                !sliding[layer] && loader.settings.flag(Name("attention_k_eq_v", ""), false)?
            }
        };
        Ok(AttentionConfig {
            head_norms: true,
            value_norm: true,
            keys_are_values,
            scale: 1.0,
            ..AttentionConfig::new(loader, key_rows / head_width.max(1), head_width)?
        })
    })
}

/// Refuses any other rotations than a plain one in the sliding layers, and a proportional one.
fn check_rotations(settings: &Settings, [local_width, global_width]: [usize; 2]) -> Result<()> {
    if settings.gguf().is_some() {
        settings.require(Name("", "rope.freq_base"))?;
        for (key, width) in
            [("rope.dimension_count_swa", local_width), ("rope.dimension_count", global_width)]
        {
            settings.refuse("partial rotation", Name("", key), &[Number(width as f64)])?;
        }
        return refuse_scaling(settings);
    }
    for (key, harmless) in [
        ("rope_scaling", Null),
        ("rope_parameters.full_attention.rope_type", Text("proportional")),
        ("rope_parameters.full_attention.factor", Number(1.0)),
        ("rope_parameters.sliding_attention.rope_type", Text("default")),
        ("rope_parameters.sliding_attention.partial_rotary_factor", Number(1.0)),
    ] {
        settings.refuse("RoPE scaling", Name(key, ""), &[harmless])?;
    }
    // transformers has defaults for the whole section, and none for its parts.
    let parts = [
        "rope_parameters.full_attention.rope_type",
        "rope_parameters.full_attention.rope_theta",
        "rope_parameters.sliding_attention.rope_type",
        "rope_parameters.sliding_attention.rope_theta",
    ];
    let has_section = !settings.json("rope_parameters").is_null();
    parts.into_iter().filter(|_| has_section).try_for_each(|key| settings.require(Name(key, "")))
}

/// Only the fastest of the head's pairs turn. A GGUF stills the others by dividing their frequencies.
fn proportional(loader: &mut Loader, head_width: usize, base: f32) -> Result<Rotary> {
    let (settings, rotary) = (loader.settings, Rotary::new(head_width, base));
    if loader.is_gguf() {
        return rotary.divided_by(loader, Name("", "rope_freqs.weight"));
    }
    let default = if settings.is_set(Name("rope_parameters", "")) { 1.0 } else { 0.25 };
    let fraction = settings
        .positive(Name("rope_parameters.full_attention.partial_rotary_factor", ""), default)?;
    Ok(rotary.with_turning((fraction * head_width as f32 / 2.0) as usize))
}

#[derive(Debug)]
struct GemmaLayer {
    attention: Attention,
    /// Before and after each block.
    attention_norms: [Norm; 2],
    dense_norms: [Norm; 2],
    experts_norms: [Norm; 2],
    dense: Mlp,
    router_norm: Norm,
    experts: Experts,
    sum_norm: Norm,
    scale: VectorId,
}

impl GemmaLayer {
    fn load(
        loader: &mut Loader,
        attention: Attention,
        experts: ExpertsConfig,
        dense_width: usize,
    ) -> Result<Self> {
        let width = loader.width;
        let mut norm = |name| loader.norm(name, width);
        Ok(Self {
            attention,
            attention_norms: [norm(MIXER_NORM)?, norm(POST_MIXER_NORM)?],
            dense_norms: [
                norm(Name("pre_feedforward_layernorm.weight", "ffn_norm.weight"))?,
                norm(Name("post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"))?,
            ],
            experts_norms: [
                norm(Name("pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"))?,
                norm(Name("post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"))?,
            ],
            // Before the router, which would take a GGUF's for its own scale.
            router_norm: norm(Name("router.scale", "ffn_gate_inp.scale"))?,
            sum_norm: norm(Name("post_feedforward_layernorm.weight", "post_ffw_norm.weight"))?,
            dense: Mlp::load(loader, MLP, dense_width, Activation::Gelu)?,
            experts: experts.load(loader, None)?,
            scale: loader.vector(
                Name("layer_scalar", "layer_output_scale.weight"),
                &[1],
                Transform::None,
            )?,
        })
    }
}

impl Layer for GemmaLayer {
    fn mix_tokens(&self, step: &mut Step, x: Rows) {
        self.experts.prefetch(step, x, Some(self.router_norm));
        step.for_each_block(|step, block| {
            let x = x.slice(block.clone());
            let normed = step.rms_norm(x, self.attention_norms[0]);
            let attended = self.attention.forward(step, normed, block);
            step.rms_norm_into(normed, attended, self.attention_norms[1]);
            step.ops.add_scaled(x, normed, 1.0);
        });
    }

    fn feed_forward(&self, step: &mut Step, x: Rows) {
        self.experts.route(step, |step, block| {
            let normed = step.rms_norm(x.slice(block), self.router_norm);
            step.ops.rowwise(normed, Rowwise::Scale((x.width as f32).sqrt().recip()));
            normed
        });
        // The dense MLP runs while the experts are being read.
        let [sum, normed, routed] = [(); 3].map(|()| step.rows(x.count, x.width));
        step.for_each_block(|step, block| {
            let normed = step.rms_norm(x.slice(block.clone()), self.dense_norms[0]);
            let down = self.dense.forward(step, normed);
            step.rms_norm_into(sum.slice(block), down, self.dense_norms[1]);
        });
        step.rms_norm_into(normed, x, self.experts_norms[0]);
        step.ops.rowwise(routed, Rowwise::Fill(0.0));
        self.experts.add_to(step, routed, normed, 1.0);
        step.rms_norm_into(normed, routed, self.experts_norms[1]);
        step.ops.add_scaled(sum, normed, 1.0);
        step.rms_norm_into(normed, sum, self.sum_norm);
        step.ops.add_scaled(x, normed, 1.0);
        step.ops.rowwise(x, Rowwise::MultiplyVector(self.scale));
    }
}
