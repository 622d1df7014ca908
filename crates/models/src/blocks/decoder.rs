//! The stack of pre-norm layers between the embedding and the head.

use std::ops::ControlFlow;

use spillway_formats::{Matrix, Result};
use spillway_ops::{Norm, Rows};

use super::attention::Attention;
use super::experts::Experts;
use super::{GatedDelta, Projection, Rotary};
use crate::loader::{EMBEDDING, Loader};
use crate::settings::Setting::{Flag, Number};
use crate::settings::{Name, Settings};
use crate::step::Step;

/// The deepest real models have about a hundred.
const MAXIMUM_LAYERS: usize = 256;
/// The largest real vocabularies have about 260,000 tokens.
const MAXIMUM_VOCABULARY: usize = 1 << 21;
/// Beyond this, `f32` cannot tell positions apart.
const MAXIMUM_CONTEXT: usize = 1 << 24;

pub const EXPERTS_NORM: Name = Name("post_attention_layernorm.weight", "ffn_norm.weight");

/// The decoder's layers. A GGUF counts its draft layers among them, at the end.
pub fn layer_count(settings: &Settings) -> Result<usize> {
    let all = settings.count(Name("num_hidden_layers", "block_count"), 1..=MAXIMUM_LAYERS)?;
    Ok(all - settings.optional_count(Name("", "nextn_predict_layers"), 0..=all - 1)?.unwrap_or(0))
}

/// What carries information between tokens.
#[derive(Debug)]
pub enum Mixer {
    Attention(Attention),
    GatedDelta(GatedDelta),
}

#[derive(Debug)]
pub struct Layer {
    mixer_norm: Norm,
    mixer: Mixer,
    experts_norm: Norm,
    experts: Experts,
}

impl Layer {
    pub fn load(
        loader: &mut Loader,
        mixer: Mixer,
        experts_norm: Name,
        experts: Experts,
    ) -> Result<Self> {
        let mixer_norm = Name("input_layernorm.weight", "attn_norm.weight");
        let mixer_norm = loader.norm(mixer_norm, loader.width)?;
        let experts_norm = loader.norm(experts_norm, loader.width)?;
        Ok(Self { mixer_norm, mixer, experts_norm, experts })
    }

    /// `x += scale * mixer(norm(x))`, then `x += scale * experts(norm(x))`.
    fn forward(
        &self,
        step: &mut Step,
        x: Rows,
        angles: Rows,
        scale: f32,
    ) -> spillway_ops::Result<()> {
        self.experts.anticipate(step, x, self.experts_norm);
        step.for_each_block(|step, block| {
            let (x, angles) = (x.slice(block.clone()), angles.slice(block.clone()));
            let normed = step.rms_norm(x, self.mixer_norm);
            let mixed = match &self.mixer {
                Mixer::Attention(attention) => attention.forward(step, normed, block, angles),
                Mixer::GatedDelta(delta) => delta.forward(step, normed, block),
            };
            step.ops.add_scaled(x, mixed, scale);
        });
        step.scope(|step| self.experts.add_to(step, x, self.experts_norm, scale))
    }
}

#[derive(Debug)]
pub struct Decoder {
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub head: Projection,
    pub maximum_context: usize,
    pub embedding_scale: f32,
    /// Multiplies what each block adds to the residual stream.
    pub residual_scale: f32,
    pub logit_divisor: f32,
    rotary: Rotary,
    norm: Norm,
}

impl Decoder {
    /// Loads a decoder with all scales at one. `layer` is given each layer's number in turn.
    pub fn load(
        loader: &mut Loader,
        rotary: Rotary,
        mut layer: impl FnMut(&mut Loader, usize) -> Result<Layer>,
    ) -> Result<Self> {
        let settings = loader.settings;
        let cap = Name("final_logit_softcapping", "final_logit_softcapping");
        settings.refuse("a cap on the logits", cap, &[Number(0.0)])?;
        let context = Name("max_position_embeddings", "context_length");
        let maximum_context = settings.count(context, 1..=MAXIMUM_CONTEXT)?;

        let embedding = Self::embedding(loader)?;
        let layers = (0..layer_count(&settings)?)
            .map(|index| loader.in_layer(index, |loader| layer(loader, index)))
            .collect::<Result<_>>()?;
        let norm = loader.norm(Name("norm.weight", "output_norm.weight"), loader.width)?;
        // A GGUF says that its head is the embedding only by having no other.
        let tied = loader.is_gguf() || settings.get(Name("tie_word_embeddings", "")) == Flag(true);
        let head = match loader.head_name() {
            None if tied => embedding,
            name => {
                let name = name.unwrap_or_else(|| "lm_head.weight".to_owned());
                loader.find(name, &[embedding.rows, loader.width])?
            }
        };
        Ok(Self {
            embedding,
            layers,
            head: loader.keep(head),
            maximum_context,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_divisor: 1.0,
            rotary,
            norm,
        })
    }

    /// Most GGUFs give the vocabulary's size only as this tensor's rows.
    fn embedding(loader: &mut Loader) -> Result<Matrix> {
        let name = loader.full_name(EMBEDDING);
        let rows = *loader.catalog.shape(&name).and_then(<[_]>::first).unwrap_or(&1);
        if !(1..=MAXIMUM_VOCABULARY).contains(&rows) {
            return Err(loader.settings.beyond_limits(format_args!(
                "tensor `{name}` must have 1 to {MAXIMUM_VOCABULARY} rows, but has {rows}"
            )));
        }
        loader.find(name, &[rows, loader.width])
    }

    pub fn forward(
        &self,
        step: &mut Step,
        x: Rows,
        after_layer: &mut dyn FnMut(usize) -> ControlFlow<()>,
    ) -> spillway_ops::Result<ControlFlow<()>> {
        if self.embedding_scale != 1.0 {
            step.for_each_block(|step, block| step.scale(x.slice(block), self.embedding_scale));
        }
        let angles = self.rotary.angles(step);
        for (index, layer) in self.layers.iter().enumerate() {
            layer.forward(step, x, angles, self.residual_scale)?;
            if after_layer(index + 1).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    pub fn unscaled_logits(&self, step: &mut Step, x: Rows) -> Rows {
        let normed = step.rms_norm(x, self.norm);
        step.project(normed, self.head)
    }

    pub fn logits(&self, step: &mut Step, x: Rows, out: &mut [f32]) -> spillway_ops::Result<()> {
        let logits = self.unscaled_logits(step, x);
        step.ops.read(logits, out)?;
        if self.logit_divisor != 1.0 {
            out.iter_mut().for_each(|logit| *logit /= self.logit_divisor);
        }
        Ok(())
    }
}
