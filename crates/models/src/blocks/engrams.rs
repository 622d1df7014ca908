//! Engram: n-gram embeddings in several layers. Each layer has a table and a hash of its own, and
//! tokens that differ only in case, accents or spaces count as one.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{MIXED_STREAMS, Rows, Rowwise, Transform, VectorId};

use super::ngrams::{MAXIMUM_HEADS, MAXIMUM_ORDER, Reading};
use super::token_classes::TokenClasses;
use super::{Ngrams, Projection};
use crate::loader::Loader;
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::Step;

/// The published heads have 16 million. Finding primes above this would take long.
const MAXIMUM_HEAD_ROWS: usize = 1 << 27;

/// The tables of these `layers`, for a vocabulary of so many `tokens`.
pub fn load_engrams(loader: &mut Loader, layers: &[usize], tokens: usize) -> Result<Ngrams> {
    let settings = loader.settings;
    let order =
        settings.count(Name("engram_max_ngram_size", "ple.ngram_size"), 2..=MAXIMUM_ORDER)?;
    let orders = layers.len() * (order - 1);
    let heads_per_order = settings
        .count(Name("engram_n_heads", "ple.heads_per_ngram"), 1..=MAXIMUM_HEADS / orders)?;
    let heads = orders * heads_per_order;
    let width = Name("engram_head_dim", "embedding_length_per_layer_input");
    let width = settings.count(width, 1..=MAXIMUM_WIDTH / heads)?;
    let padding =
        settings.count(Name("engram_pad_token_id", "engram.pad_token_id"), 0..=tokens - 1)?;
    let classes = TokenClasses::read(&settings, tokens)?;
    let (shards, constants) = if loader.is_gguf() {
        let name = "per_layer_token_embd.weight";
        let table = loader.find_table(name.into(), &[loader.rows_of(name), width])?;
        let lists = ["ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes"];
        (vec![table], lists.map(|key| settings.integers(Name("", key)).unwrap_or_default()))
    } else {
        let counts = head_rows(&settings, heads)?;
        let starts = (0..heads).map(|head| counts[..head].iter().sum()).collect();
        let multipliers =
            layers.iter().flat_map(|&layer| multipliers(layer, classes.count).take(order));
        let table = |(&layer, counts): (&usize, &[i64])| {
            let name = loader.in_layer(layer, |it| it.full_name(Name("engram.embed.weight", "")));
            loader.find_table(name, &[counts.iter().sum::<i64>() as usize, width])
        };
        let tables = layers.iter().zip(counts.chunks(heads / layers.len())).map(table);
        (tables.collect::<Result<_>>()?, [multipliers.collect(), starts, counts])
    };
    let reading = Reading::ByClass { classes, padding: padding as u32 };
    Ngrams::new(&settings, shards, [layers.len(), order, heads_per_order], reading, constants)
}

/// Each head has the next prime number of rows.
fn head_rows(settings: &Settings, heads: usize) -> Result<Vec<i64>> {
    let least = settings.count(Name("engram_vocab_size", ""), 2..=MAXIMUM_HEAD_ROWS)? as i64;
    let is_prime = |&count: &i64| (2..=count.isqrt()).all(|divisor| count % divisor != 0);
    Ok((least..).filter(is_prime).take(heads).collect())
}

/// A layer's odd multipliers, too small to overflow with any of so many `classes`. The model was
/// trained with those that NumPy's `default_rng` draws, by Lemire's method.
fn multipliers(layer: usize, classes: usize) -> impl Iterator<Item = i64> {
    let bound = i64::MAX as u64 / classes as u64 / 2;
    let scaled = pcg64(10_007 * layer as u32).map(move |bits| u128::from(bits) * u128::from(bound));
    let unbiased = scaled.filter(move |&scaled| scaled as u64 >= bound.wrapping_neg() % bound);
    unbiased.map(|scaled| 2 * (scaled >> 64) as i64 + 1)
}

/// PCG XSL RR 128/64, from a seed that has gone through NumPy's `SeedSequence`.
fn pcg64(seed: u32) -> impl Iterator<Item = u64> {
    let hasher = |mut key: u32, factor: u32| {
        move |word: u32| {
            let keyed = word ^ key;
            key = key.wrapping_mul(factor);
            let hashed = keyed.wrapping_mul(key);
            hashed ^ hashed >> 16
        }
    };
    let mut hash = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed, 0, 0, 0].map(&mut hash);
    for (from, to) in (0..16).map(|pair| (pair / 4, pair % 4)).filter(|(from, to)| from != to) {
        let added = hash(pool[from]).wrapping_mul(0x4973_f715);
        let mixed = pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(added);
        pool[to] = mixed ^ mixed >> 16;
    }
    let mut hash = hasher(0x8b51_f9dd, 0x58f3_8ded);
    let [start, stream] = [(); 2].map(|()| {
        let [a, b, c, d] = pool.map(&mut hash).map(u128::from);
        b << 96 | a << 64 | d << 32 | c
    });
    let increment = stream << 1 | 1;
    let step = move |state: &u128| {
        Some(state.wrapping_mul(0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645).wrapping_add(increment))
    };
    let states = std::iter::successors(Some(start.wrapping_add(increment)), step).skip(2);
    states.map(|state| ((state >> 64 ^ state) as u64).rotate_right((state >> 122) as u32))
}

/// Adds a token's n-gram embeddings to each residual stream, as far as they match it.
#[derive(Debug)]
pub struct EngramBlock {
    /// This layer's among those of [`crate::Frame::ngrams`].
    columns: Range<usize>,
    keys: Projection,
    value: Projection,
    /// For the keys and for the streams. A GGUF has their product.
    weights: [Option<VectorId>; 2],
    epsilon: f32,
}

impl EngramBlock {
    /// That of the tables' layer `number`.
    pub fn load(loader: &mut Loader, ngrams: &Ngrams, number: usize) -> Result<Self> {
        let (inputs, width) = (ngrams.width() / ngrams.layers, loader.width);
        let both = loader.full_name(Name("engram.wkv.weight", "engram_kv.weight"));
        let all = MIXED_STREAMS * width;
        let both = loader.find(both, &[all + width, inputs])?;
        let is_product = loader.is_gguf();
        let mut weights = |name| loader.vector(name, &[MIXED_STREAMS, width], Transform::None);
        let for_keys = (!is_product).then(|| weights(Name("engram.k_weight", ""))).transpose()?;
        Ok(Self {
            columns: number * inputs..(number + 1) * inputs,
            weights: [for_keys, Some(weights(Name("engram.q_weight", "engram_gate.weight"))?)],
            keys: loader.keep(both.slice(0..all)),
            value: loader.keep(both.slice(all..all + width)),
            epsilon: loader.epsilon,
        })
    }

    pub fn add_to(&self, step: &mut Step, x: Rows, block: Range<usize>) {
        let embedded = step.rows(x.count, self.columns.len());
        let all = (step.frame.ngrams.slice(block), self.columns.start);
        step.copy_columns((embedded, 0), all, embedded.width);
        let [keys, value] = [self.keys, self.value].map(|it| step.project(embedded, it));
        let (group, epsilon) = (value.width, self.epsilon);
        let [keys, queries] =
            [(keys, self.weights[0]), (x, self.weights[1])].map(|(from, weight)| {
                let out = step.rows(x.count, x.width);
                step.ops.rowwise(
                    out,
                    Rowwise::Normalize { from, group, centered: false, weight, epsilon },
                );
                out
            });
        let gates = step.rows(x.count, MIXED_STREAMS);
        step.ops.rowwise(gates, Rowwise::MatchStreams { keys, queries });
        step.ops
            .rowwise(x, Rowwise::AddToStreams { from: value, gates, gate_scale: 1.0, scale: 1.0 });
    }
}
