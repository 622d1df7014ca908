//! gpt-oss: attention with sinks, to a short window in every other layer, then routed experts
//! whose activation is clamped. Every projection has a bias.

use spillway_formats::{Error, Result};
use spillway_ops::Gating;

use super::sliding_layers;
use crate::blocks::{
    AttentionConfig, Decoder, EXPERTS_PER_TOKEN, ExpertNames, ExpertTensors, ExpertsConfig,
    FeedForward, Mixer, POST_MIXER_NORM, PreNorm, Rotary, Yarn,
};
use crate::loader::{EPSILON, Loader};
use crate::settings::Setting::{Flag, Number};
use crate::settings::{Name, Settings, Synonyms};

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

const OLLAMA_EXPERTS: ExpertNames =
    ExpertNames { inner_width: Name("", "feed_forward_length"), ..EXPERTS };
const IN_OLLAMA: Synonyms = &[
    ("attn_output", "attn_out"),
    ("attn_sinks.weight", "attn_sinks"),
    ("post_attention_norm", "ffn_norm"),
];

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    // Ollama's older conversions have this name, and neither the experts' width nor the scaling's.
    let is_ollamas = settings.architecture == "gptoss";
    if is_ollamas && loader.has(Name("", "blk.0.ffn_gate_up_exps.bias")) {
        let cause =
            "is one of Ollama's first conversions, whose experts have an MXFP4 type of their own";
        return Err(Error::unsupported(&settings.path(), cause, "Update it with `ollama pull`"));
    }
    loader.synonyms = IN_OLLAMA;
    settings.refuse("attention without biases", Name("attention_bias", ""), &[Flag(true)])?;
    loader.has_biases = true;
    loader.epsilon = settings.positive(EPSILON, 1e-5)?;
    let (sliding, window) = sliding_layers(&settings, 2)?;
    let attention = AttentionConfig { sinks: true, ..AttentionConfig::read_shape(loader)? };
    let rotary = rotary(&settings, attention.head_width, is_ollamas)?;
    let base = settings.positive(Name("", "rope.freq_base"), 1.0)?;
    let other = "another rotation in the sliding layers";
    settings.refuse(other, Name("", "rope.freq_base_swa"), &[Number(base.into())])?;

    let gating = Gating::Clamped {
        slope: settings.positive(Name("swiglu_alpha", ""), 1.702)?,
        limit: settings.positive(Name("swiglu_limit", ""), 7.0)?,
    };
    // A softmax over the picked experts alone is the same as normalizing their probabilities.
    let names = if is_ollamas { &OLLAMA_EXPERTS } else { &EXPERTS };
    let experts = ExpertsConfig { gating, ..ExpertsConfig::read(&settings, names, true)? };

    Decoder::load(loader, vec![rotary], |loader, layer| {
        let attention = AttentionConfig { window: sliding[layer].then_some(window), ..attention };
        let mixer = Mixer::Attention(attention.load(loader)?.into());
        let experts = FeedForward::Routed(experts.load(loader, None)?);
        PreNorm::load(loader, mixer, POST_MIXER_NORM, experts)
    })
}

fn rotary(settings: &Settings, head_width: usize, is_always_yarn: bool) -> Result<Rotary> {
    settings.require(Name("", "rope.freq_base"))?;
    // Without any, transformers would take the scaling of the published model.
    settings.require(Name(Yarn::kind(settings).0, ""))?;
    // A GGUF that does not say whether the ramp is rounded is of the published model, which is not.
    let yarn = Yarn { is_implied: is_always_yarn, rounds: settings.gguf().is_none() };
    Rotary::whole_with(settings, head_width, 150_000.0, yarn)
}
