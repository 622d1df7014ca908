//! Qwen3 MoE: attention with normed queries and keys, then routed experts, in every layer.

use spillway_formats::Result;

use super::layer_types;
use crate::blocks::{
    AttentionConfig, Decoder, EXPERTS_NORM, ExpertsConfig, Mixer, PreNorm, Rotary,
};
use crate::loader::Loader;
use crate::settings::Name;

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    layer_types(&settings, &["full_attention"])?;
    let attention = AttentionConfig { head_norms: true, ..AttentionConfig::read(loader)? };
    let rotary = Rotary::whole(&settings, attention.head_width)?;

    // llama.cpp always normalizes; transformers does so only when told.
    let normalize =
        settings.flag(Name("norm_topk_prob", "expert_weights_norm"), loader.is_gguf())?;
    let expert_width = Name("moe_intermediate_size", "expert_feed_forward_length");
    let experts = ExpertsConfig::read(&settings, expert_width, normalize)?;

    Decoder::load(loader, vec![rotary], |loader, _| {
        let mixer = Mixer::Attention(attention.load(loader)?.into());
        let experts = experts.load(loader, None)?;
        PreNorm::load(loader, mixer, EXPERTS_NORM, experts)
    })
}
