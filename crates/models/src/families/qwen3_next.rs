//! Qwen3-Next and Qwen3-Coder-Next: the layers that Qwen3.5 later took over. Their delta blocks store
//! their inputs key head by key head.

use spillway_formats::Result;
use spillway_ops::Activation;

use super::norms;
use super::qwen35::{Blocks, IN_OLLAMA, recurrent_layers};
use crate::blocks::{Decoder, FeedForward, POST_MIXER_NORM, PreNorm};
use crate::loader::Loader;
use crate::settings::Name;

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    loader.synonyms = IN_OLLAMA;
    settings.refuse("another order of heads", Name("", "ssm.v_head_reordered"), &[])?;
    let recurrent = recurrent_layers(&settings, &["linear_attention", "full_attention"])?;
    let (mut blocks, rotary) = Blocks::read(loader, Activation::Silu, 0.25)?;
    blocks.delta.is_grouped = true;

    loader.norm_transform = norms::of_qwen35(loader, &recurrent)?;
    Decoder::load(loader, vec![rotary], |loader, index| {
        let (mixer, experts) = (blocks.mixer(loader, recurrent[index])?, blocks.experts(loader)?);
        PreNorm::load(loader, mixer, POST_MIXER_NORM, FeedForward::Routed(experts))
    })
}
