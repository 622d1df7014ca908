//! gpt-oss: attention with sinks, to a short window in every other layer, then routed experts
//! whose activation is clamped. Every projection has a bias.

use spillway_formats::Result;
use spillway_ops::Gating;

use super::sliding_layers;
use crate::blocks::{
    AttentionConfig, Decoder, EXPERTS_PER_TOKEN, ExpertNames, ExpertTensors, ExpertsConfig,
    FeedForward, Mixer, POST_MIXER_NORM, PreNorm, Rotary,
};
use crate::loader::{EPSILON, Loader};
use crate::settings::Name;
use crate::settings::Setting::{Flag, Number};

const EXPERTS: ExpertNames = ExpertNames {
    inner_width: Name("intermediate_size", "expert_feed_forward_length"),
    per_token: EXPERTS_PER_TOKEN,
    routers: &["mlp.router.weight"],
    tensors: &[
        ExpertTensors::Interleaved(["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]),
        ExpertTensors::Apart([
            "mlp.experts.gate_proj.weight",
            "mlp.experts.up_proj.weight",
            "mlp.experts.down_proj.weight",
        ]),
    ],
    scales: None,
};

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    settings.refuse("attention without biases", Name("attention_bias", ""), &[Flag(true)])?;
    loader.has_biases = true;
    loader.epsilon = settings.positive(EPSILON, 1e-5)?;
    let (sliding, window) = sliding_layers(&settings, 2)?;
    let attention = AttentionConfig { sinks: true, ..AttentionConfig::read_shape(loader)? };
    let rotary = Rotary::yarn(&settings, attention.head_width, 150_000.0)?;
    let base = settings.positive(Name("", "rope.freq_base"), 1.0)?;
    let other = "another rotation in the sliding layers";
    settings.refuse(other, Name("", "rope.freq_base_swa"), &[Number(base.into())])?;

    let gating = Gating::Clamped {
        slope: settings.positive(Name("swiglu_alpha", ""), 1.702)?,
        limit: settings.positive(Name("swiglu_limit", ""), 7.0)?,
    };
    // A softmax over the picked experts alone is the same as normalizing their probabilities.
    let experts = ExpertsConfig { gating, ..ExpertsConfig::read(&settings, &EXPERTS, true)? };

    Decoder::load(loader, vec![rotary], |loader, layer| {
        let attention = AttentionConfig { window: sliding[layer].then_some(window), ..attention };
        let mixer = Mixer::Attention(attention.load(loader)?.into());
        let experts = FeedForward::Routed(experts.load(loader, None)?);
        PreNorm::load(loader, mixer, POST_MIXER_NORM, experts)
    })
}
