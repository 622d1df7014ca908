//! Granite MoE: plain attention and routed experts, with constant multipliers on the embedding,
//! the attention scores, each block's output and the logits.

use spillway_formats::Result;
use spillway_ops::Rotation;

use super::layer_types;
use crate::blocks::{
    AttentionConfig, Decoder, EXPERTS_PER_TOKEN, ExpertNames, ExpertTensors, ExpertsConfig,
    FEED_FORWARD_NORM, FeedForward, Mixer, PreNorm, Rotary,
};
use crate::loader::Loader;
use crate::settings::Name;
use crate::settings::Setting::{Null, Number};

const EXPERTS: ExpertNames = ExpertNames {
    inner_width: Name("intermediate_size", "feed_forward_length"),
    per_token: EXPERTS_PER_TOKEN,
    routers: &["block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
    tensors: &[
        ExpertTensors::Fused([
            "block_sparse_moe.input_linear.weight",
            "block_sparse_moe.output_linear.weight",
        ]),
        ExpertTensors::Fused([
            "block_sparse_moe.experts.gate_up_proj",
            "block_sparse_moe.experts.down_proj",
        ]),
        ExpertTensors::Apart([
            "block_sparse_moe.switch_mlp.gate_proj.weight",
            "block_sparse_moe.switch_mlp.up_proj.weight",
            "block_sparse_moe.switch_mlp.down_proj.weight",
        ]),
    ],
    scales: None,
};

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    layer_types(&settings, &["full_attention"])?;
    let mut attention = AttentionConfig::read(loader)?;
    if loader.is_gguf() {
        // llama.cpp's converter permutes the query and key rows.
        attention.rotation = Rotation::Adjacent;
        attention.scale = settings.scale(Name("", "attention.scale"), attention.scale)?;
    } else {
        attention.scale = settings.positive(Name("attention_multiplier", ""), 1.0)?;
    }
    let rotary = Rotary::whole(&settings, attention.head_width)?;

    let shared_width = Name("shared_intermediate_size", "expert_shared_feed_forward_length");
    settings.refuse("a shared expert", shared_width, &[Null, Number(0.0)])?;
    // A softmax over the picked experts alone is the same as normalizing their probabilities.
    let experts = ExpertsConfig::read(&settings, &EXPERTS, true)?;

    let multiplier = |name| settings.scale(name, 1.0);
    let scale = multiplier(Name("residual_multiplier", "residual_scale"))?;
    let mut decoder = Decoder::load(loader, vec![rotary], |loader, _| {
        let mixer = Mixer::Attention(attention.load(loader)?.into());
        let experts = FeedForward::Routed(experts.load(loader, None)?);
        Ok(PreNorm::load(loader, mixer, FEED_FORWARD_NORM, experts)?.scaled(scale))
    })?;
    decoder.embedding_scale = multiplier(Name("embedding_multiplier", "embedding_scale"))?;
    decoder.logit_divisor = multiplier(Name("logits_scaling", "logit_scale"))?;
    Ok(decoder)
}
