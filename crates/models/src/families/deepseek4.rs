//! DeepSeek V4: compressed attention and routed experts, between four residual streams.
//!
//! Every layer attends to a short window. Most also see a row for each 128 positions, or those that
//! an indexer picks among a row for each four. In the first layers, a table names a token's experts.

use std::fmt::Debug;
use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{Activation, Blocks, Gating, Rows, Score};

use crate::blocks::{
    AttentionInputs, CompressedAttention, CompressedConfig, CompressedRows, Compressor, Decoder,
    EXPERTS_PER_TOKEN, ExpertNames, ExpertTensors, ExpertsConfig, FINAL_NORM, FeedForward, Layer,
    Merge, Mlp, Output, Picker, Rotary, SharedExpert, Sinkhorn, SinkhornConfig, TokenRoutes,
    layer_count, swiglu_limit,
};
use crate::loader::Loader;
use crate::settings::Setting::{Flag, Null, Number};
use crate::settings::{Name, Settings};
use crate::step::Step;

const EXPERTS: ExpertNames = ExpertNames {
    inner_width: Name("moe_intermediate_size", "expert_feed_forward_length"),
    per_token: EXPERTS_PER_TOKEN,
    routers: &["ffn.gate.weight"],
    tensors: &[ExpertTensors::Numbered("ffn.experts")],
    scales: None,
};
const SHARED_EXPERT: [Name; 3] = [
    Name("ffn.shared_experts.w1.weight", "ffn_gate_shexp.weight"),
    Name("ffn.shared_experts.w3.weight", "ffn_up_shexp.weight"),
    Name("ffn.shared_experts.w2.weight", "ffn_down_shexp.weight"),
];
const SELECTION_BIAS: Name = Name("ffn.gate.bias", "exp_probs_b.bias");
const IMAGES_BIAS: Name = Name("ffn.gate.bias_vl", "exp_probs_b_vl.bias");
const NORMS: [Name; 2] =
    [Name("attn_norm.weight", "attn_norm.weight"), Name("ffn_norm.weight", "ffn_norm.weight")];
pub const COMPRESSOR: Name = Name("attn.compressor.", "attn_compressor_");
pub const HASHED_LAYERS: Name = Name("num_hash_layers", "hash_layer_count");

/// The positions of a group, in the layers that pick and in those that see every row.
const SPARSE: usize = 4;
const HEAVY: usize = 128;

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let parts = Parts::read(loader, Merge::Learned, &[SPARSE, HEAVY])?;
    let settings = loader.settings;
    settings.refuse("other router weights", Name("norm_topk_prob", ""), &[Flag(true)])?;
    let hashed_layers = settings.count(HASHED_LAYERS, 0..=parts.ratios.len())?;
    let mut decoder = parts.decoder(loader, |loader, layer| {
        let ratio = parts.ratios[layer];
        let sight = (ratio > 0).then(|| OwnRows::load(loader, &parts, ratio)).transpose()?;
        parts.layer(loader, layer, sight, layer < hashed_layers)
    })?;
    if hashed_layers > 0 {
        let tokens = decoder.embedding.rows;
        decoder.routes = Some(TokenRoutes::load(loader, hashed_layers, tokens, parts.experts)?);
    }
    Ok(decoder)
}

/// What V4 and V4.1 have in common.
pub struct Parts {
    pub attention: CompressedConfig,
    /// For each layer, the positions of a group; or zero if it has only its window.
    pub ratios: Vec<usize>,
    sizes: &'static [usize],
    experts: ExpertsConfig,
    limit: Option<f32>,
    streams: SinkhornConfig,
}

impl Parts {
    /// A group may have any of these `sizes`.
    pub fn read(loader: &mut Loader, merge: Merge, sizes: &'static [usize]) -> Result<Self> {
        loader.synonyms = &[("embed_tokens.", "embed.")];
        // Some GGUFs name a draft layer, and neither have it nor count it.
        if !loader.catalog.names().any(|name| name.contains(".nextn.")) {
            loader.settings.counts_draft_layers = false;
        }
        let settings = loader.settings;
        refuse_other_spellings(&settings)?;
        let streams = Number((spillway_ops::MIXED_STREAMS * loader.width) as f64);
        settings.refuse("another output", Name("", "embedding_length_out"), &[streams])?;
        let shared = Name("n_shared_experts", "expert_shared_count");
        settings.refuse("other than one shared expert", shared, &[Number(1.0)])?;
        let limit = swiglu_limit(&settings, 10.0)?;
        let experts = ExpertsConfig {
            gating: limit.map_or(Gating::Silu, |limit| Gating::ClampedSilu { limit }),
            ..ExpertsConfig::read_biased(&settings, &EXPERTS, Score::SqrtSoftplus)?
        };
        Ok(Self {
            attention: CompressedConfig::read(&settings, merge == Merge::Learned)?,
            ratios: ratios(&settings, sizes)?,
            sizes,
            experts,
            limit,
            streams: SinkhornConfig::read(&settings, merge)?,
        })
    }

    /// The first rotation is for layers with only a window, and the second for the others' tokens.
    /// A group's row turns as its first token does, so each size has one more.
    pub fn decoder<L: Layer + 'static>(
        &self,
        loader: &mut Loader,
        layer: impl FnMut(&mut Loader, usize) -> Result<L>,
    ) -> Result<Decoder> {
        let (settings, width) = (loader.settings, self.attention.rotated_width);
        let base = settings.positive(Name("rope_theta", "rope.freq_base"), 10_000.0)?;
        let far_base = Name("compress_rope_theta", "attention.compress_rope_freq_base");
        let far = Rotary::with_base(&settings, width, settings.positive(far_base, 160_000.0)?)?;
        let of_groups = self.sizes.iter().map(|&size| far.for_groups(size));
        let rotaries =
            [Rotary::new(width, base), far.clone()].into_iter().chain(of_groups).collect();
        let output =
            |loader: &mut Loader| self.streams.load_output(loader, FINAL_NORM).map(Output::Merged);
        Decoder::load_with(loader, rotaries, layer, output)
    }

    pub fn group_rotary(&self, ratio: usize) -> usize {
        2 + self.sizes.iter().take_while(|&&size| size != ratio).count()
    }

    pub fn layer<S>(
        &self,
        loader: &mut Loader,
        layer: usize,
        sight: Option<S>,
        is_hashed: bool,
    ) -> Result<CompressedLayer<S>> {
        let attention = self.attention.load(loader, usize::from(self.ratios[layer] > 0))?;
        let shared = Mlp::load(loader, SHARED_EXPERT, self.experts.inner_width, Activation::Silu)?;
        let shared = Some(SharedExpert::plain(shared.clamped(self.limit)));
        loader.pass_over(IMAGES_BIAS);
        let experts = if is_hashed {
            loader.pass_over(SELECTION_BIAS);
            ExpertsConfig { selection_bias: None, ..self.experts }.load(loader, shared)?.masked()
        } else {
            let selection_bias = Some(SELECTION_BIAS);
            ExpertsConfig { selection_bias, ..self.experts }.load(loader, shared)?
        };
        let connections = self.streams.load_pair(loader, NORMS)?;
        Ok(CompressedLayer { connections, attention, sight, experts: FeedForward::Routed(experts) })
    }
}

/// transformers also takes these, and writes them when it saves the model under its own names.
fn refuse_other_spellings(settings: &Settings) -> Result<()> {
    let keys = [
        "layer_types",
        "mlp_layer_types",
        "compress_rates",
        "compress_rate_csa",
        "compress_rate_hca",
    ];
    keys.into_iter().try_for_each(|key| {
        settings.refuse("transformers' own form of the settings", Name(key, ""), &[Null])
    })
}

/// The list goes on through the draft layers.
fn ratios(settings: &Settings, sizes: &[usize]) -> Result<Vec<usize>> {
    let (name, layers) =
        (Name("compress_ratios", "attention.compress_ratios"), layer_count(settings)?);
    let ratio =
        |&ratio: &i64| usize::try_from(ratio).ok().filter(|it| *it == 0 || sizes.contains(it));
    let listed = settings.integers(name).unwrap_or_default();
    listed.get(..layers).and_then(|listed| listed.iter().map(ratio).collect()).ok_or_else(|| {
        settings.invalid(name, format_args!("0 or one of {sizes:?} for each of {layers} layers"))
    })
}

/// What a layer sees beyond its window.
pub trait Sight: Debug + Send + Sync {
    /// Takes in a block's tokens `x`. Gives the rows that they attend to, and any picks among them.
    fn look(
        &self,
        step: &mut Step,
        x: Rows,
        inputs: AttentionInputs,
        block: Range<usize>,
    ) -> (CompressedRows, Option<Rows>);
}

#[derive(Debug)]
pub struct CompressedLayer<S> {
    connections: [Sinkhorn; 2],
    attention: CompressedAttention,
    sight: Option<S>,
    experts: FeedForward,
}

impl<S: Sight> Layer for CompressedLayer<S> {
    fn mix_tokens(&self, step: &mut Step, x: Rows) {
        self.connections[0].mix_tokens(step, x, &self.experts, |step, x, block| {
            let inputs = self.attention.inputs(step, x, block.clone());
            let seen = self.sight.as_ref().map(|sight| sight.look(step, x, inputs, block.clone()));
            let (rows, picks) = seen.unzip();
            self.attention.forward(step, inputs, (rows, picks.flatten()), block)
        });
    }

    fn feed_forward(&self, step: &mut Step, x: Rows) {
        self.connections[1].feed_forward(step, x, &self.experts);
    }
}

/// Each layer compresses its own rows, and its indexer its own keys.
#[derive(Debug)]
struct OwnRows {
    rotary: usize,
    latents: (Compressor, CompressedRows),
    indexer: Option<((Compressor, CompressedRows), Picker)>,
    picks: usize,
}

impl OwnRows {
    fn load(loader: &mut Loader, parts: &Parts, ratio: usize) -> Result<Self> {
        let (config, is_sparse) = (parts.attention, ratio == SPARSE);
        let mut compressed = |stem, width| -> Result<_> {
            let compressor = Compressor::load(loader, stem, [width, ratio], (is_sparse, true))?;
            Ok((compressor, CompressedRows::new(loader, width, ratio)))
        };
        let (latents, mut indexer) = (compressed(COMPRESSOR, config.width)?, None);
        if is_sparse {
            let stem = Name("attn.indexer.compressor.", "indexer_compressor_");
            indexer = Some((compressed(stem, config.index_width)?, config.load_picker(loader)?));
        }
        Ok(Self { rotary: parts.group_rotary(ratio), latents, indexer, picks: config.picks })
    }
}

impl Sight for OwnRows {
    fn look(
        &self,
        step: &mut Step,
        x: Rows,
        inputs: AttentionInputs,
        block: Range<usize>,
    ) -> (CompressedRows, Option<Rows>) {
        let angles = step.angles[self.rotary].slice(block.clone());
        let keys = self.indexer.as_ref().map(|(keys, _)| keys);
        for (compressor, stored) in std::iter::once(&self.latents).chain(keys) {
            step.scope(|step| {
                let rows = compressor.compress(step, x, block.clone());
                stored.store(step, rows, Some(compressor.norm), angles, block.clone());
            });
        }
        let picks = self.indexer.as_ref().map(|((_, keys), picker)| {
            let picks = step.rows(x.count, self.picks);
            picker.pick(step, inputs, *keys, &[(picks, Blocks::None)], block);
            picks
        });
        (self.latents.1, picks)
    }
}
