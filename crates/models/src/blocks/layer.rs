//! What a decoder asks of a layer, and the layer that most families have.

use std::fmt::Debug;
use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{Norm, Rows};

use super::{Attention, Experts, GatedDelta, LatentAttention, Mlp};
use crate::loader::Loader;
use crate::settings::Name;
use crate::step::Step;

pub const MIXER_NORM: Name = Name("input_layernorm.weight", "attn_norm.weight");
pub const FEED_FORWARD_NORM: Name = Name("post_attention_layernorm.weight", "ffn_norm.weight");
/// The same, as llama.cpp names it in some families.
pub const POST_MIXER_NORM: Name = Name(FEED_FORWARD_NORM.0, "post_attention_norm.weight");

/// A layer is a token mixer and a feed-forward. Each changes a whole pass's residual stream `x`.
pub trait Layer: Debug + Send + Sync {
    fn mix_tokens(&self, step: &mut Step, x: Rows);

    fn feed_forward(&self, step: &mut Step, x: Rows);

    /// Adds the pass's first so many tentative tokens to the layer's recurrent state.
    fn accept(&self, _: &mut Step, _tokens: usize) {}
}

/// What carries information between tokens.
#[derive(Debug)]
pub enum Mixer {
    Attention(Box<Attention>),
    GatedDelta(Box<GatedDelta>),
    Latent(Box<LatentAttention>),
}

impl Mixer {
    pub fn forward(&self, step: &mut Step, x: Rows, block: Range<usize>) -> Rows {
        match self {
            Self::Attention(attention) => attention.forward(step, x, block),
            Self::GatedDelta(delta) => delta.forward(step, x, block),
            Self::Latent(attention) => attention.forward(step, x, block),
        }
    }

    pub fn accept(&self, step: &mut Step, tokens: usize) {
        if let Self::GatedDelta(delta) = self {
            delta.rule.accept(step, tokens);
        }
    }
}

/// What works on each token by itself.
#[derive(Debug)]
pub enum FeedForward {
    Dense(Mlp),
    Routed(Experts),
}

/// `x += scale * mixer(norm(x))`, then `x += scale * feed_forward(norm(x))`.
#[derive(Debug)]
pub struct PreNorm {
    mixer_norm: Norm,
    mixer: Mixer,
    feed_forward_norm: Norm,
    feed_forward: FeedForward,
    scale: f32,
}

impl PreNorm {
    pub fn load(
        loader: &mut Loader,
        mixer: Mixer,
        feed_forward_norm: Name,
        feed_forward: FeedForward,
    ) -> Result<Self> {
        let mixer_norm = loader.norm(MIXER_NORM, loader.width)?;
        let feed_forward_norm = loader.norm(feed_forward_norm, loader.width)?;
        Ok(Self { mixer_norm, mixer, feed_forward_norm, feed_forward, scale: 1.0 })
    }

    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }
}

impl Layer for PreNorm {
    fn mix_tokens(&self, step: &mut Step, x: Rows) {
        if let FeedForward::Routed(experts) = &self.feed_forward {
            experts.prefetch(step, x, Some(self.feed_forward_norm));
        }
        step.for_each_block(|step, block| {
            let x = x.slice(block.clone());
            let normed = step.rms_norm(x, self.mixer_norm);
            let mixed = self.mixer.forward(step, normed, block);
            step.ops.add_scaled(x, mixed, self.scale);
        });
    }

    fn feed_forward(&self, step: &mut Step, x: Rows) {
        let norm = self.feed_forward_norm;
        match &self.feed_forward {
            FeedForward::Dense(mlp) => step.for_each_block(|step, block| {
                let x = x.slice(block);
                let normed = step.rms_norm(x, norm);
                let y = mlp.forward(step, normed);
                step.ops.add_scaled(x, y, self.scale);
            }),
            FeedForward::Routed(experts) => {
                let normed = step.rows(x.count, x.width);
                experts.route(step, |step, block| {
                    step.rms_norm_into(normed.slice(block.clone()), x.slice(block.clone()), norm);
                    normed.slice(block)
                });
                experts.add_to(step, x, normed, self.scale);
            }
        }
    }

    fn accept(&self, step: &mut Step, tokens: usize) {
        self.mixer.accept(step, tokens);
    }
}
