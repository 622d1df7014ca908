//! Qwen3.5 and Qwen3.6 MoE: gated delta layers, with gated attention in every fourth, then routed
//! experts beside a shared one.

use spillway_formats::{Result, Source};
use spillway_ops::Transform;

use super::layer_types;
use crate::blocks::{
    AttentionConfig, CONVOLUTION, Decoder, EXPERTS_NORM, ExpertsConfig, GatedDelta, Layer, Mixer,
    Rotary, SharedExpert, delta_heads, layer_count,
};
use crate::loader::Loader;
use crate::settings::Setting::Flag;
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    let recurrent = recurrent_layers(&settings)?;
    let delta = delta_heads(&settings)?;
    settings.refuse("attention without a gate", Name("attn_output_gate", ""), &[Flag(true)])?;
    let attention =
        AttentionConfig { gated: true, head_norms: true, ..AttentionConfig::read(loader)? };
    // Without a width for the rotation, llama.cpp turns the whole head and transformers a quarter.
    let fraction = if loader.is_gguf() { 1.0 } else { 0.25 };
    let rotary = Rotary::partial(&settings, attention.head_width, fraction)?;

    let normalize = Name("norm_topk_prob", "expert_weights_norm");
    settings.refuse("unnormalized router weights", normalize, &[Flag(true)])?;
    let expert_width = Name("moe_intermediate_size", "expert_feed_forward_length");
    let experts = ExpertsConfig::read(&settings, expert_width, true)?;
    let shared_width = Name("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
    let shared_width = settings.count(shared_width, 1..=MAXIMUM_WIDTH)?;

    if norms_are_offset(loader, &recurrent) {
        loader.norm_transform = Transform::PlusOne;
    }
    Decoder::load(loader, rotary, |loader, layer| {
        let mixer = if recurrent[layer] {
            Mixer::GatedDelta(GatedDelta::load(loader, delta)?)
        } else {
            Mixer::Attention(attention.load(loader)?)
        };
        let shared = SharedExpert::load(loader, shared_width)?;
        let experts = experts.load(loader, Some(shared))?;
        Layer::load(loader, mixer, Name(EXPERTS_NORM.0, "post_attention_norm.weight"), experts)
    })
}

/// For each layer, whether it is a gated delta one. A list overrides the interval.
fn recurrent_layers(settings: &Settings) -> Result<Vec<bool>> {
    let layers = layer_count(settings)?;
    if let Some(kinds) = layer_types(settings, &["linear_attention", "full_attention"])? {
        return Ok(kinds.iter().map(|&kind| kind == "linear_attention").collect());
    }
    let list = Name("", "attention.recurrent_layers");
    if let Some(gguf) = settings.gguf().filter(|gguf| gguf.contains(&settings.key(list))) {
        return match gguf.integers(&settings.key(list)).as_ref().and_then(|all| all.get(..layers)) {
            Some(flags) => Ok(flags.iter().map(|&flag| flag != 0).collect()),
            None => Err(settings.invalid(list, format_args!("a list of {layers} flags"))),
        };
    }
    let interval = Name("full_attention_interval", "full_attention_interval");
    let interval = settings.optional_count(interval, 1..=u32::MAX as usize)?.unwrap_or(4);
    Ok((1..=layers).map(|number| !number.is_multiple_of(interval)).collect())
}

/// transformers stores each norm's weight less one. The converters add the one, and mlx-lm also
/// turns the convolution to `[channel][tap][1]`, which is how it tells its own files itself.
fn norms_are_offset(loader: &mut Loader, recurrent: &[bool]) -> bool {
    let Source::Folder(folder) = loader.catalog.source() else { return false };
    let Some(layer) = recurrent.iter().position(|&recurrent| recurrent) else { return !folder.mlx };
    let convolution = loader.in_layer(layer, |loader| loader.full_name(CONVOLUTION));
    !matches!(loader.catalog.shape(&convolution), Some([.., 1]))
}
