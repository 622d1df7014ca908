//! Qwen3.8-Flash-Next: Qwen3.6's blocks between several residual streams, with sparse attention,
//! and n-gram embeddings in one early layer.

use spillway_formats::Result;
use spillway_ops::{Activation, Rows, Rowwise};

use super::norms;
use super::qwen35::{Blocks, GATE, recurrent_layers};
use crate::blocks::{
    Connection, Decoder, DraftHead, Experts, IndexerConfig, Layer, Mixer, NgramBlock, Ngrams,
    Output, StreamsConfig,
};
use crate::loader::Loader;
use crate::settings::Setting::{Absent, Null, Text};
use crate::settings::{Name, Settings};
use crate::step::Step;

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    let recurrent =
        recurrent_layers(&settings, &["linear_attention", "full_attention", "indexed_attention"])?;
    // A GGUF does not name it.
    let gate = match if loader.is_gguf() { Text("sigmoid") } else { settings.get(GATE) } {
        Absent | Null | Text("silu" | "swish") => Activation::Silu,
        Text("sigmoid") => Activation::Sigmoid,
        _ => return Err(settings.invalid(GATE, "silu or sigmoid")),
    };
    let (mut blocks, rotary) = Blocks::read(loader, gate, 1.0)?;
    let indexer = IndexerConfig::read(&settings)?;
    blocks.attention = blocks.attention.with_indexer(&settings, indexer, rotary.width())?;
    let group_rotary = rotary.for_groups(indexer.group_positions);
    let (streams, ngram_layer) =
        (StreamsConfig::read(&settings)?, ngram_layer(&settings, recurrent.len())?);

    loader.norm_transform = norms::of_flash_next(loader, recurrent.len())?;
    let ngrams = ngram_layer.map(|layer| loader.in_layer(layer, Ngrams::load)).transpose()?;
    let layer = |loader: &mut Loader, is_recurrent: bool, ngrams: Option<&Ngrams>| {
        Ok(StreamsLayer {
            ngrams: ngrams
                .map(|ngrams| NgramBlock::load(loader, ngrams, streams.streams))
                .transpose()?,
            mixer_connection: streams.load(
                loader,
                Name("attn_hyper_connection.", "hc_attn_"),
                true,
            )?,
            mixer: blocks.mixer(loader, is_recurrent)?,
            experts_connection: streams.load(
                loader,
                Name("mlp_hyper_connection.", "hc_ffn_"),
                true,
            )?,
            experts: blocks.experts(loader)?,
        })
    };
    let output = |loader: &mut Loader, gguf_stem| {
        streams.load(loader, Name("hyper_connection_mixer.", gguf_stem), false).map(Output::Streams)
    };
    let mut decoder = Decoder::load_with(
        loader,
        vec![rotary, group_rotary],
        |loader, index| {
            layer(loader, recurrent[index], ngrams.as_ref().filter(|_| ngram_layer == Some(index)))
        },
        |loader| output(loader, "output_hc_"),
    )?;
    decoder.draft = DraftHead::load(
        loader,
        (recurrent.len(), streams.streams),
        |loader| layer(loader, false, None),
        |loader| output(loader, "nextn.hc_head_"),
    )?;
    decoder.ngrams = ngrams;
    Ok(decoder)
}

/// transformers counts it from one, and llama.cpp from zero.
fn ngram_layer(settings: &Settings, layers: usize) -> Result<Option<usize>> {
    let (name, first) = (Name("ple_layer_ids", "ple.layers"), i64::from(settings.gguf().is_none()));
    match settings.integers(name).unwrap_or_default()[..] {
        [] => Ok(None),
        [layer] if (first..first + layers as i64).contains(&layer) => {
            Ok(Some((layer - first) as usize))
        }
        _ => Err(settings.invalid(name, "one of the layers")),
    }
}

#[derive(Debug)]
struct StreamsLayer {
    ngrams: Option<NgramBlock>,
    mixer_connection: Connection,
    mixer: Mixer,
    experts_connection: Connection,
    experts: Experts,
}

/// Room for what a connection reads from the streams `x`: a block's input, and its write gates.
fn block_rows(step: &mut Step, x: Rows, connection: &Connection) -> [Rows; 2] {
    [x.width / connection.streams, connection.streams].map(|width| step.rows(x.count, width))
}

impl Layer for StreamsLayer {
    fn mix_tokens(&self, step: &mut Step, x: Rows) {
        if let Some(ngrams) = &self.ngrams {
            step.for_each_block(|step, block| ngrams.add_to(step, x.slice(block.clone()), block));
        }
        let [input, gates] = block_rows(step, x, &self.mixer_connection);
        step.for_each_block(|step, block| {
            let [x, input, gates] = [x, input, gates].map(|all| all.slice(block.clone()));
            self.mixer_connection.read(step, x, input, gates);
        });
        self.experts.prefetch(step, input, None);
        step.for_each_block(|step, block| {
            let [x, input, gates] = [x, input, gates].map(|all| all.slice(block.clone()));
            let mixed = self.mixer.forward(step, input, block);
            self.mixer_connection.write(step, x, mixed, gates);
        });
    }

    fn feed_forward(&self, step: &mut Step, x: Rows) {
        let [input, gates] = block_rows(step, x, &self.experts_connection);
        let sum = step.rows(input.count, input.width);
        step.ops.rowwise(sum, Rowwise::Fill(0.0));
        self.experts.route(step, |step, block| {
            let [x, input, gates] = [x, input, gates].map(|all| all.slice(block.clone()));
            self.experts_connection.read(step, x, input, gates);
            input
        });
        self.experts.add_to(step, sum, input, 1.0);
        self.experts_connection.write(step, x, sum, gates);
    }

    fn accept(&self, step: &mut Step, tokens: usize) {
        self.ngrams.iter().for_each(|ngrams| ngrams.accept(step, tokens));
        self.mixer.accept(step, tokens);
    }
}
