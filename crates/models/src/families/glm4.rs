//! GLM-4.7-Flash: latent attention, then a dense MLP in the first layer, and in the others a shared
//! expert beside routed ones, which a sigmoid and a bias pick.

use spillway_formats::Result;
use spillway_ops::{Activation, Score};

use super::{dense_layers, qwen3};
use crate::blocks::{
    Decoder, ExpertsConfig, FEED_FORWARD_NORM, FeedForward, LatentConfig, MLP, Mixer, Mlp, PreNorm,
    Rotary, SharedExpert, refuse_scaling,
};
use crate::loader::{EPSILON, Loader};
use crate::settings::Setting::Flag;
use crate::settings::{MAXIMUM_WIDTH, Name};

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    loader.epsilon = settings.positive(EPSILON, 1e-5)?;
    // Latent attention may be without rotation, but not in this family.
    settings.count(Name("qk_rope_head_dim", "rope.dimension_count"), 1..=MAXIMUM_WIDTH)?;
    let mut attention = LatentConfig::read(loader)?;
    if !loader.is_gguf() {
        // transformers does not give these two norms the model's epsilon.
        attention.epsilon = 1e-6;
    }
    settings.refuse("rotation by halves", Name("rope_interleave", ""), &[Flag(true)])?;
    // Other models with llama.cpp's name for this one scale their scores along with their angles.
    refuse_scaling(&settings)?;
    let rotary = Rotary::whole(&settings, attention.rotated_width)?;

    let experts = ExpertsConfig::read_biased(&settings, &qwen3::EXPERTS, Score::Sigmoid)?;
    loader.has_dense_layers = true;
    let is_dense = dense_layers(&settings, 1)?;

    Decoder::load(loader, vec![rotary], |loader, layer| {
        let mixer = Mixer::Latent(attention.load(loader)?.into());
        let feed_forward = if is_dense[layer] {
            let inner_width = Name("intermediate_size", "feed_forward_length");
            let inner_width = settings.count(inner_width, 1..=MAXIMUM_WIDTH)?;
            FeedForward::Dense(Mlp::load(loader, MLP, inner_width, Activation::Silu)?)
        } else {
            let shared = SharedExpert::plain(experts.load_shared(loader)?);
            FeedForward::Routed(experts.load(loader, Some(shared))?)
        };
        PreNorm::load(loader, mixer, FEED_FORWARD_NORM, feed_forward)
    })
}
