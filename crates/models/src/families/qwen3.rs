//! Qwen3 MoE: attention with normed queries and keys, then routed experts or a dense MLP.

use spillway_formats::Result;
use spillway_ops::Activation;

use super::layer_types;
use crate::blocks::{
    AttentionConfig, Decoder, EXPERTS_PER_TOKEN, ExpertNames, ExpertTensors, ExpertsConfig,
    FEED_FORWARD_NORM, FeedForward, MLP, Mixer, Mlp, PreNorm, Rotary, layer_count,
};
use crate::loader::Loader;
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};

/// The later Qwen families have the same.
pub const EXPERTS: ExpertNames = ExpertNames {
    inner_width: Name("moe_intermediate_size", "expert_feed_forward_length"),
    per_token: EXPERTS_PER_TOKEN,
    routers: &["mlp.gate.weight"],
    tensors: &[
        ExpertTensors::Fused(["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]),
        ExpertTensors::OneByOne("mlp.experts"),
        ExpertTensors::Apart([
            "mlp.switch_mlp.gate_proj.weight",
            "mlp.switch_mlp.up_proj.weight",
            "mlp.switch_mlp.down_proj.weight",
        ]),
    ],
    scales: None,
};

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    layer_types(&settings, &["full_attention"])?;
    let attention = AttentionConfig { head_norms: true, ..AttentionConfig::read(loader)? };
    let rotary = Rotary::whole(&settings, attention.head_width)?;

    // llama.cpp always normalizes; transformers does so only when told.
    let normalize =
        settings.flag(Name("norm_topk_prob", "expert_weights_norm"), loader.is_gguf())?;
    let experts = ExpertsConfig::read(&settings, &EXPERTS, normalize)?;
    // llama.cpp gives every layer of this family experts.
    loader.has_dense_layers = !loader.is_gguf();
    let is_routed = routed_layers(&settings)?;

    Decoder::load(loader, vec![rotary], |loader, layer| {
        let mixer = Mixer::Attention(attention.load(loader)?.into());
        let feed_forward = if is_routed[layer] {
            FeedForward::Routed(experts.load(loader, None)?)
        } else {
            let inner_width = settings.count(Name("intermediate_size", ""), 1..=MAXIMUM_WIDTH)?;
            FeedForward::Dense(Mlp::load(loader, MLP, inner_width, Activation::Silu)?)
        };
        PreNorm::load(loader, mixer, FEED_FORWARD_NORM, feed_forward)
    })
}

/// For each layer, whether it has experts: the last of every few does, unless it is listed as dense.
fn routed_layers(settings: &Settings) -> Result<Vec<bool>> {
    let listed = Name("mlp_only_layers", "");
    let dense = if settings.is_set(listed) { settings.list(listed)? } else { None };
    let dense = dense.unwrap_or_default();
    let period = Name("decoder_sparse_step", "");
    let period = settings.optional_count(period, 1..=u32::MAX as usize)?.unwrap_or(1);
    let is_routed =
        |layer: usize| (layer + 1).is_multiple_of(period) && !dense.contains(&(layer as i64));
    let layers = Vec::from_iter((0..layer_count(settings)?).map(is_routed));
    if !layers.contains(&true) {
        let cause = "`mlp_only_layers` and `decoder_sparse_step` leave no layer with experts";
        return Err(settings.beyond_limits(cause));
    }
    Ok(layers)
}
