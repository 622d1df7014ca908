//! GLM-5.3-Flash: Kimi delta attention, with sparse latent attention in every fourth layer and no
//! rotation anywhere. The first layers have a dense MLP, and the others a shared expert beside routed
//! ones. Sinkhorn mixing joins the blocks to four residual streams.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{Activation, Gating, Rows, Score};

use super::{dense_layers, layers_of_kind, qwen3};
use crate::blocks::{
    ChannelDelta, ChannelDeltaConfig, Decoder, ExpertsConfig, FEED_FORWARD_NORM, FINAL_NORM,
    FeedForward, LatentAttention, LatentConfig, Layer, MIXER_NORM, MLP, Merge, Mlp, Output,
    PooledIndexer, PooledIndexerConfig, SharedExpert, Sinkhorn, SinkhornConfig, layer_count,
    swiglu_limit,
};
use crate::loader::{EPSILON, Loader};
use crate::settings::Setting::{Flag, Null, Number};
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::Step;

/// The published configuration has the second, and transformers saves the third.
const LAYER_TYPES: [&str; 4] =
    ["linear_attention", "deepseek_sparse_attention", "indexed_attention", "full_attention"];

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    refuse_variants(&settings)?;
    loader.epsilon = settings.positive(EPSILON, 1e-5)?;
    loader.has_dense_layers = true;
    let (is_recurrent, is_dense) = (recurrent_layers(&settings)?, dense_layers(&settings, 3)?);
    let streams = SinkhornConfig::read(&settings, Merge::Mean)?;
    let delta = ChannelDeltaConfig::read(&settings)?;
    let (attention, indexer) = (LatentConfig::read(loader)?, PooledIndexerConfig::read(&settings)?);
    let limit = swiglu_limit(&settings, 10.0)?;
    let experts = ExpertsConfig {
        gating: limit.map_or(Gating::Silu, |limit| Gating::ClampedSilu { limit }),
        ..ExpertsConfig::read_biased(&settings, &qwen3::EXPERTS, Score::Sigmoid)?
    };

    let layer = |loader: &mut Loader, index: usize| {
        let [around_mixer, around_feed_forward] =
            streams.load_pair(loader, [MIXER_NORM, FEED_FORWARD_NORM])?;
        let mixer = if is_recurrent[index] {
            Mixer::Delta(delta.load(loader)?)
        } else {
            Mixer::Sparse(attention.load(loader)?, indexer.load(loader, attention.query_rank)?)
        };
        let feed_forward = if is_dense[index] {
            let inner_width = Name("intermediate_size", "feed_forward_length");
            let inner_width = settings.count(inner_width, 1..=MAXIMUM_WIDTH)?;
            FeedForward::Dense(
                Mlp::load(loader, MLP, inner_width, Activation::Silu)?.clamped(limit),
            )
        } else {
            let shared = SharedExpert::plain(experts.load_shared(loader)?.clamped(limit));
            FeedForward::Routed(experts.load(loader, Some(shared))?)
        };
        Ok(GlmLayer { around_mixer, mixer, around_feed_forward, feed_forward })
    };
    let output = |loader: &mut Loader| streams.load_output(loader, FINAL_NORM).map(Output::Merged);
    Decoder::load_with(loader, Vec::new(), layer, output)
}

fn refuse_variants(settings: &Settings) -> Result<()> {
    let rotated = Name("qk_rope_head_dim", "rope.dimension_count");
    settings.refuse("rotation", rotated, &[Number(0.0)])?;
    settings.refuse("rotation", Name("mla_use_nope", ""), &[Flag(true)])?;
    settings.refuse("a single residual stream", Name("mhc", ""), &[Flag(true)])?;
    settings.refuse("keys that are not pooled", Name("index_kpool_compress", ""), &[Flag(true)])?;
    // This one is only about the draft head.
    settings.flag(Name("", "attention.indexer.index_share_mtp"), false)?;

    let (shared, kinds) =
        ("layers that share an indexer", Name("indexer_types", "attention.indexer.types"));
    let are_all_own = match settings.json(kinds.0).as_array() {
        Some(kinds) => kinds.iter().all(|kind| kind == "full"),
        None => settings.integers(kinds).is_some_and(|flags| !flags.contains(&0)),
    };
    if !are_all_own {
        settings.refuse(shared, kinds, &[Null])?;
        settings.refuse(shared, Name("index_topk_pattern", ""), &[Null])?;
        settings.refuse(shared, Name("index_topk_freq", ""), &[Number(1.0)])?;
    }
    Ok(())
}

/// For each layer, whether it has the delta rule. A GGUF gives those layers no key heads.
fn recurrent_layers(settings: &Settings) -> Result<Vec<bool>> {
    let heads = Name("", "attention.head_count_kv");
    match (layers_of_kind(settings, &LAYER_TYPES, heads)?, settings.gguf()) {
        (Some(has_heads), Some(_)) => Ok(has_heads.iter().map(|has_heads| !has_heads).collect()),
        (None, Some(_)) => Err(settings.invalid(heads, "a list with a count for each layer")),
        (Some(listed), None) => Ok(listed),
        (None, None) => Ok((0..layer_count(settings)?).map(|layer| layer % 4 != 3).collect()),
    }
}

#[derive(Debug)]
enum Mixer {
    Delta(ChannelDelta),
    Sparse(LatentAttention, PooledIndexer),
}

impl Mixer {
    fn forward(&self, step: &mut Step, x: Rows, block: Range<usize>) -> Rows {
        match self {
            Self::Delta(delta) => delta.forward(step, x, block),
            Self::Sparse(attention, indexer) => {
                attention.forward_picking(step, x, block.clone(), |step, low_queries| {
                    Some(indexer.pick(step, x, low_queries, block))
                })
            }
        }
    }
}

#[derive(Debug)]
struct GlmLayer {
    around_mixer: Sinkhorn,
    mixer: Mixer,
    around_feed_forward: Sinkhorn,
    feed_forward: FeedForward,
}

impl Layer for GlmLayer {
    fn mix_tokens(&self, step: &mut Step, x: Rows) {
        let mixer = |step: &mut Step, x, block| self.mixer.forward(step, x, block);
        self.around_mixer.mix_tokens(step, x, &self.feed_forward, mixer);
    }

    fn feed_forward(&self, step: &mut Step, x: Rows) {
        self.around_feed_forward.feed_forward(step, x, &self.feed_forward);
    }

    fn accept(&self, step: &mut Step, tokens: usize) {
        if let Mixer::Delta(delta) = &self.mixer {
            delta.rule.accept(step, tokens);
        }
    }
}
