//! Qwen3.5 and Qwen3.6 MoE: gated delta layers, with gated attention in every fourth, then routed
//! experts beside a shared one.

use spillway_formats::Result;
use spillway_ops::Activation;

use super::{layers_of_kind, norms, qwen3};
use crate::blocks::{
    AttentionConfig, Decoder, DeltaConfig, DraftHead, Experts, ExpertsConfig, FINAL_NORM,
    FeedForward, Mixer, Output, POST_MIXER_NORM, PreNorm, Rotary, SharedExpert, layer_count,
};
use crate::loader::Loader;
use crate::settings::Setting::{Flag, Null, Text};
use crate::settings::{MAXIMUM_WIDTH, Name, Settings, Synonyms};

/// The activation of the delta blocks' gate.
pub const GATE: Name = Name("output_gate_type", "");

const SHARED_EXPERT: [Name; 3] = [
    Name("mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight"),
    Name("mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight"),
    Name("mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight"),
];
const SHARED_WEIGHT: Name = Name("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight");
pub const IN_OLLAMA: Synonyms = &[
    ("ssm_dt.bias", "ssm_dt"),
    ("nextn.enorm", "pre_fc_norm_embedding"),
    ("nextn.hnorm", "pre_fc_norm_hidden"),
    ("nextn.eh_proj", "fc"),
    ("nextn.shared_head_norm", "norm"),
];

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    loader.synonyms = IN_OLLAMA;
    let recurrent = recurrent_layers(&loader.settings, &["linear_attention", "full_attention"])?;
    let silu = [Null, Text("silu"), Text("swish")];
    loader.settings.refuse("a gate other than SiLU", GATE, &silu)?;
    let (blocks, rotary) = Blocks::read(loader, Activation::Silu, 0.25)?;
    loader.norm_transform = norms::of_qwen35(loader, &recurrent)?;
    let layer = |loader: &mut Loader, is_recurrent: bool| {
        let (mixer, experts) = (blocks.mixer(loader, is_recurrent)?, blocks.experts(loader)?);
        PreNorm::load(loader, mixer, POST_MIXER_NORM, FeedForward::Routed(experts))
    };
    let mut decoder =
        Decoder::load(loader, vec![rotary], |loader, index| layer(loader, recurrent[index]))?;
    let draft_norm = Name(FINAL_NORM.0, "nextn.shared_head_norm.weight");
    let [outer_norms, layer_norms] = norms::of_qwen35_draft(loader)?;
    loader.norm_transform = outer_norms;
    decoder.draft = DraftHead::load(
        loader,
        (recurrent.len(), 1),
        |loader| {
            loader.norm_transform = layer_norms;
            let layer = layer(loader, false);
            loader.norm_transform = outer_norms;
            layer
        },
        |loader| loader.norm(draft_norm, loader.width).map(Output::Norm),
    )?;
    Ok(decoder)
}

/// The blocks that a layer is made of.
pub struct Blocks {
    pub attention: AttentionConfig,
    pub delta: DeltaConfig,
    experts: ExpertsConfig,
    shared_width: usize,
}

impl Blocks {
    /// `fraction` is how much of a head transformers rotates unless it is told.
    pub fn read(loader: &Loader, gate: Activation, fraction: f32) -> Result<(Self, Rotary)> {
        let settings = loader.settings;
        let delta = DeltaConfig::read(&settings, gate)?;
        settings.refuse("attention without a gate", Name("attn_output_gate", ""), &[Flag(true)])?;
        let attention =
            AttentionConfig { gated: true, head_norms: true, ..AttentionConfig::read(loader)? };
        // Without a width for the rotation, llama.cpp turns the whole head.
        let fraction = if loader.is_gguf() { 1.0 } else { fraction };
        let rotary =
            Rotary::partial(&settings, attention.head_width, fraction)?.with_axes(&settings)?;

        let normalize = Name("norm_topk_prob", "expert_weights_norm");
        settings.refuse("unnormalized router weights", normalize, &[Flag(true)])?;
        let experts = ExpertsConfig::read(&settings, &qwen3::EXPERTS, true)?;
        let shared_width =
            Name("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
        let shared_width = settings.count(shared_width, 1..=MAXIMUM_WIDTH)?;
        Ok((Self { attention, delta, experts, shared_width }, rotary))
    }

    pub fn mixer(&self, loader: &mut Loader, is_recurrent: bool) -> Result<Mixer> {
        Ok(if is_recurrent {
            Mixer::GatedDelta(self.delta.load(loader)?.into())
        } else {
            Mixer::Attention(self.attention.load(loader)?.into())
        })
    }

    pub fn experts(&self, loader: &mut Loader) -> Result<Experts> {
        let shared = SharedExpert::load(loader, SHARED_EXPERT, SHARED_WEIGHT, self.shared_width)?;
        self.experts.load(loader, Some(shared))
    }
}

/// For each layer, whether it is a gated delta one. A list overrides the interval.
pub fn recurrent_layers(settings: &Settings, kinds: &[&str]) -> Result<Vec<bool>> {
    let layers = layer_count(settings)?;
    let flags = Name("", "attention.recurrent_layers");
    settings.list(flags)?;
    if let Some(listed) = layers_of_kind(settings, kinds, flags)? {
        return Ok(listed);
    }
    // Ollama gives them no heads.
    let heads = settings.integers(Name("", "attention.head_count_kv"));
    if let Some(heads) = heads.filter(|heads| heads.len() >= layers && heads.contains(&0)) {
        return Ok(heads[..layers].iter().map(|&heads| heads == 0).collect());
    }
    let interval = Name("full_attention_interval", "full_attention_interval");
    let interval = settings.optional_count(interval, 1..=u32::MAX as usize)?.unwrap_or(4);
    Ok((1..=layers).map(|number| !number.is_multiple_of(interval)).collect())
}
