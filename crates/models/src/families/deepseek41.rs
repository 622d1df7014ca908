//! DeepSeek V4.1: V4's layers, of which only a few compress rows and a few more pick among them.
//! The layers after those share the rows and the picks.
//!
//! One indexer also picks blocks of rows, and later ones look only there. Some layers start by
//! adding n-gram embeddings, from tables that stay on the disk.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{Blocks, Norm, Picking, Rows};

use super::deepseek4::{COMPRESSOR, CompressedLayer, HASHED_LAYERS, Parts, Sight};
use crate::blocks::{
    AttentionInputs, CompressedConfig, CompressedRows, Compressor, Decoder, EXPERTS_PER_TOKEN,
    EngramBlock, Layer, Merge, Picker, Projection, load_engrams,
};
use crate::loader::Loader;
use crate::settings::Setting::{Absent, Number};
use crate::settings::{Name, Settings};
use crate::step::Step;

const KEY_SOURCES: Name = Name("kv_source_layer_ids", "attention.kv_source_layers");
const PICK_SOURCES: Name = Name("index_source_layer_ids", "attention.indexer.source_layers");
const BLOCK_SOURCE: Name =
    Name("candidate_source_layer_id", "attention.indexer.candidate_source_layer");
/// The published blocks have 8 rows.
const MAXIMUM_BLOCK: usize = 64;

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let parts = Parts::read(loader, Merge::Lagged, &[1, 2])?;
    let (settings, layers) = (loader.settings, parts.ratios.len());
    settings.refuse("hash routing", HASHED_LAYERS, &[Number(0.0)])?;
    settings.refuse("a temperature in the router", Name("gate_temp", ""), &[Number(1.0)])?;
    // With one pick, DeepSeek's code does not normalize its weight.
    settings.count(EXPERTS_PER_TOKEN, 2..=spillway_ops::MOST_PICKS)?;
    let sharing = Sharing::read(&settings, &parts)?;
    let engram_layers = layer_list(&settings, Name("engram_layer_ids", "ple.layers"), layers)?;
    let tokens = Decoder::embedding(loader)?.rows;
    let ngrams = (!engram_layers.is_empty()).then(|| load_engrams(loader, &engram_layers, tokens));
    let ngrams = ngrams.transpose()?;

    let mut latest = None;
    let mut decoder = parts.decoder(loader, |loader, layer| {
        let tables = ngrams.as_ref().zip(engram_layers.iter().position(|&it| it == layer));
        let engram = tables.map(|(ngrams, number)| EngramBlock::load(loader, ngrams, number));
        let sight = sharing.load(loader, &parts, layer, &mut latest)?;
        Ok(EngramLayer {
            engram: engram.transpose()?,
            rest: parts.layer(loader, layer, sight, false)?,
        })
    })?;
    decoder.ngrams = ngrams;
    decoder.shared_picks = [parts.attention.picks, sharing.blocks.map_or(0, |it| it.count)];
    Ok(decoder)
}

/// A list of layers in ascending order, which may be left out.
fn layer_list(settings: &Settings, name: Name, layers: usize) -> Result<Vec<usize>> {
    let listed =
        if settings.is_set(name) { settings.list(name)? } else { None }.unwrap_or_default();
    if !listed.is_sorted_by(|a, b| a < b)
        || listed.iter().any(|it| !(0..layers as i64).contains(it))
    {
        return Err(
            settings.invalid(name, format_args!("layers under {layers}, in ascending order"))
        );
    }
    Ok(listed.into_iter().map(|layer| layer as usize).collect())
}

/// The layers that make what others use.
struct Sharing {
    key_sources: Vec<usize>,
    pick_sources: Vec<usize>,
    blocks: Option<CandidateBlocks>,
}

#[derive(Clone, Copy, Debug)]
struct CandidateBlocks {
    source: usize,
    count: usize,
    groups: usize,
}

impl Sharing {
    fn read(settings: &Settings, Parts { ratios, attention, .. }: &Parts) -> Result<Self> {
        let key_sources = layer_list(settings, KEY_SOURCES, ratios.len())?;
        let pick_sources = layer_list(settings, PICK_SOURCES, ratios.len())?;
        let source_of = |layer: usize| key_sources.iter().rfind(|&&source| source <= layer);
        let has_rows = |(layer, &ratio): (usize, &usize)| match ratio {
            0 => !key_sources.contains(&layer) && !pick_sources.contains(&layer),
            _ => source_of(layer).is_some_and(|&source| ratios[source] == ratio),
        };
        if !ratios.iter().enumerate().all(has_rows) {
            let expected =
                "the first of each run of layers with one ratio above zero, and perhaps more";
            return Err(settings.invalid(KEY_SOURCES, expected));
        }
        if !key_sources.iter().all(|source| pick_sources.contains(source)) {
            return Err(settings.invalid(PICK_SOURCES, "a list with every source of keys"));
        }
        let mut blocks = None;
        if ![Absent, Number(-1.0)].contains(&settings.get(BLOCK_SOURCE)) {
            let source = settings.count(BLOCK_SOURCE, 0..=ratios.len() - 1)?;
            let mut later = pick_sources.iter().filter(|&&layer| layer > source);
            if !pick_sources.contains(&source)
                || later.any(|&layer| ratios[layer] != ratios[source])
            {
                let expected = "a layer that picks, with the ratio of all later ones that do";
                return Err(settings.invalid(BLOCK_SOURCE, expected));
            }
            let size = Name("candidate_block_size", "attention.indexer.candidate_block_size");
            let groups = settings.count(size, 1..=MAXIMUM_BLOCK)?;
            // The newest block may have only one row, and the blocks must have all the picks.
            let fewest = (attention.picks - 1).div_ceil(groups) + 1;
            let count = Name("candidate_topk_blocks", "attention.indexer.candidate_top_k_blocks");
            let count = settings.count(count, fewest..=Picking::MOST_PICKS)?;
            blocks = Some(CandidateBlocks { source, count, groups });
        }
        Ok(Self { key_sources, pick_sources, blocks })
    }

    /// `latest` has the latents and the keys of the last source.
    fn load(
        &self,
        loader: &mut Loader,
        parts: &Parts,
        layer: usize,
        latest: &mut Option<[CompressedRows; 2]>,
    ) -> Result<Option<SharedRows>> {
        let (config, ratio, mut source) = (parts.attention, parts.ratios[layer], None);
        if self.key_sources.contains(&layer) {
            source = Some(Source::load(loader, config, ratio, parts.group_rotary(ratio))?);
            let widths = [config.width, config.index_width];
            *latest = Some(widths.map(|width| CompressedRows::new(loader, width, ratio)));
        }
        let Some([latents, keys]) = latest.filter(|_| ratio > 0) else { return Ok(None) };
        let picker = self.pick_sources.contains(&layer).then(|| config.load_picker(loader));
        let blocks = self.blocks.filter(|blocks| blocks.source <= layer);
        Ok(Some(SharedRows { layer, latents, keys, source, picker: picker.transpose()?, blocks }))
    }
}

/// What makes a group's latent, and of that its key for the indexers.
#[derive(Debug)]
struct Source {
    compressor: Compressor,
    key: Projection,
    key_norm: Norm,
    rotary: usize,
}

impl Source {
    fn load(
        loader: &mut Loader,
        config: CompressedConfig,
        ratio: usize,
        rotary: usize,
    ) -> Result<Self> {
        let CompressedConfig { width, index_width, .. } = config;
        let key = Name("attn.indexer.wk.weight", "indexer.attn_k.weight");
        let key_norm = Name("attn.indexer.k_norm.weight", "indexer.k_norm.weight");
        Ok(Self {
            compressor: Compressor::load(loader, COMPRESSOR, [width, ratio], (false, false))?,
            key: loader.projection(key, index_width, width)?,
            key_norm: loader.norm(key_norm, index_width)?,
            rotary,
        })
    }
}

#[derive(Debug)]
struct SharedRows {
    layer: usize,
    latents: CompressedRows,
    keys: CompressedRows,
    source: Option<Source>,
    picker: Option<Picker>,
    blocks: Option<CandidateBlocks>,
}

impl Sight for SharedRows {
    fn look(
        &self,
        step: &mut Step,
        x: Rows,
        inputs: AttentionInputs,
        block: Range<usize>,
    ) -> (CompressedRows, Option<Rows>) {
        if let Some(source) = &self.source {
            step.scope(|step| {
                let angles = step.angles[source.rotary].slice(block.clone());
                let pooled = source.compressor.compress(step, x, block.clone());
                let latents = step.rms_norm(pooled, source.compressor.norm);
                let keys = step.project(latents, source.key);
                self.latents.store(step, latents, None, angles, block.clone());
                self.keys.store(step, keys, Some(source.key_norm), angles, block.clone());
            });
        }
        let [all_picks, all_blocks] = step.frame.picks;
        let picks = all_picks.slice(block.clone());
        if let Some(picker) = &self.picker {
            let picked = || all_blocks.slice(block.clone());
            let choices: &[_] = match self.blocks {
                None => &[(picks, Blocks::None)],
                Some(CandidateBlocks { source, groups, .. }) if source == self.layer => {
                    &[(picks, Blocks::None), (picked(), Blocks::Pick { groups })]
                }
                Some(CandidateBlocks { groups, .. }) => {
                    &[(picks, Blocks::Within { groups, picked: picked() })]
                }
            };
            picker.pick(step, inputs, self.keys, choices, block);
        }
        (self.latents, Some(picks))
    }
}

#[derive(Debug)]
struct EngramLayer {
    engram: Option<EngramBlock>,
    rest: CompressedLayer<SharedRows>,
}

impl Layer for EngramLayer {
    fn mix_tokens(&self, step: &mut Step, x: Rows) {
        if let Some(engram) = &self.engram {
            step.for_each_block(|step, block| engram.add_to(step, x.slice(block.clone()), block));
        }
        self.rest.mix_tokens(step, x);
    }

    fn feed_forward(&self, step: &mut Step, x: Rows) {
        self.rest.feed_forward(step, x);
    }
}
