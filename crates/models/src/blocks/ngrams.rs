//! Embeddings of the last few tokens together, hashed into a table that stays in the file.

use std::ops::Range;

use spillway_formats::{Matrix, Result};
use spillway_ops::{
    Convolution, Ending, Norm, Operation, Rows, Rowwise, State, Transform, VectorId,
};

use super::Projection;
use super::recurrence::{Recurrence, Target};
use super::token_classes::TokenClasses;
use crate::loader::Loader;
use crate::settings::{MAXIMUM_WIDTH, Name, Settings, Synonyms, spelling};
use crate::step::Step;

pub(super) const MAXIMUM_ORDER: usize = 8;
pub(super) const MAXIMUM_HEADS: usize = 64;

/// The multipliers of the tokens, and each head's first row and count of rows.
const CONSTANTS: [Name; 3] = [
    Name("ple.ple_embedding.layer_multipliers", "ple.layer_multipliers"),
    Name("ple.ple_embedding.ngram_heads_offsets", "ple.head_offsets"),
    Name("ple.ple_embedding.ngram_heads_vocab_sizes", "ple.head_vocab_sizes"),
];
/// As mlx-vlm and mlx-lm name the table's pieces.
const SHARDS: Synonyms = &[("shard_", "shards."), ("shard_", "")];

/// What an n-gram is made of.
#[derive(Debug)]
pub(super) enum Reading {
    /// Tokens. No n-gram reaches across this one, and it stands for those that are missing.
    UpTo(u32),
    /// The classes of tokens. That of the token `padding` stands for those that are missing.
    ByClass { classes: TokenClasses, padding: u32 },
}

/// Which rows of the table a token has.
#[derive(Debug)]
pub struct Ngrams {
    /// The table's rows, in pieces of one encoding.
    pub shards: Vec<Matrix>,
    /// Those that use the table. Each has multipliers and heads of its own.
    pub(super) layers: usize,
    /// The longest n-gram. Those of each length from two on have as many heads.
    order: usize,
    heads_per_order: usize,
    reading: Reading,
    constants: [Vec<i64>; 3],
}

impl Ngrams {
    /// The loader is in the layer that uses them.
    pub(crate) fn load(loader: &mut Loader) -> Result<Self> {
        let settings = loader.settings;
        let order = settings.count(Name("ngram_size", "ple.ngram_size"), 2..=MAXIMUM_ORDER)?;
        let heads_per_order = Name("heads_per_ngram", "ple.heads_per_ngram");
        let heads_per_order = settings.count(heads_per_order, 1..=MAXIMUM_HEADS / (order - 1))?;
        let end = Name("eos_token_id", "ple.eos_token_id");
        let end_token = match settings.integers(end).as_deref() {
            Some([first, ..]) => *first as u32,
            _ => settings.count(end, 0..=u32::MAX as usize)? as u32,
        };
        let heads = (order - 1) * heads_per_order;
        let all = Name("ple_embed_dim", "");
        let all =
            settings.is_set(all).then(|| settings.count(all, 1..=MAXIMUM_WIDTH)).transpose()?;
        let width = settings.optional_count(
            Name("", "embedding_length_per_layer_input"),
            1..=MAXIMUM_WIDTH / heads,
        )?;
        let shards =
            Self::shards(loader, width.unwrap_or(all.unwrap_or(loader.width).div_ceil(heads)))?;
        let mut constants = CONSTANTS.map(|name| settings.integers(name).unwrap_or_default());
        if !loader.is_gguf() && !loader.has(CONSTANTS[0]) && shards.len() == heads {
            // mlx-lm leaves them out, and has a piece of the table for each head.
            let counts = Vec::from_iter(shards.iter().map(|shard| shard.rows as i64));
            let starts = (0..heads).map(|head| counts[..head].iter().sum()).collect();
            constants = [multipliers(&settings, order)?, starts, counts];
        } else if !loader.is_gguf() {
            for (index, count) in [order, heads, heads].into_iter().enumerate() {
                constants[index] = loader.integers(CONSTANTS[index], count)?;
            }
        }
        Self::new(
            &settings,
            shards,
            [1, order, heads_per_order],
            Reading::UpTo(end_token),
            constants,
        )
    }

    pub(super) fn new(
        settings: &Settings,
        shards: Vec<Matrix>,
        [layers, order, heads_per_order]: [usize; 3],
        reading: Reading,
        constants: [Vec<i64>; 3],
    ) -> Result<Self> {
        if shards.iter().any(|shard| shard.encoding != shards[0].encoding) {
            return Err(settings.beyond_limits("the n-gram table must have one encoding"));
        }
        Ok(Self { shards, layers, order, heads_per_order, reading, constants })
    }

    fn shards(loader: &mut Loader, width: usize) -> Result<Vec<Matrix>> {
        let stem = loader.full_name(Name("ple.ple_embedding.ngram_embedding", ""));
        let parts = (0..).map(|number| format!("{stem}.shard_{number}.weight"));
        let parts = parts.map(|name| spelling(loader.catalog, name, SHARDS));
        let mut names = Vec::from_iter(parts.take_while(|name| loader.catalog.contains(name)));
        if names.is_empty() {
            names.push(if loader.is_gguf() {
                "per_layer_token_embd.weight".into()
            } else {
                stem + ".weight"
            });
        }
        let mut shards: Vec<Matrix> = Vec::new();
        for name in names {
            let rows = loader.rows_of(&name);
            shards.push(loader.find_table(name, &[rows, width])?);
        }
        Ok(shards)
    }

    /// It is not part of loading, so that a model can be planned from its headers alone.
    pub(crate) fn check_constants(&self) -> Result<(), String> {
        let [multipliers, starts, counts] = &self.constants;
        let rows =
            self.shards.iter().map(|shard| shard.rows as i64).sum::<i64>().min(u32::MAX.into());
        let fits = |(&start, &count): (&i64, &i64)| {
            (0..rows).contains(&start) && (1..=rows - start).contains(&count)
        };
        let heads = starts.iter().zip(counts).filter(|&head| fits(head)).count();
        if [multipliers.len(), starts.len(), counts.len(), heads]
            != [self.layers * self.order, self.heads(), heads, self.heads()]
        {
            return Err("has n-gram constants that do not fit its n-gram table".into());
        }
        Ok(())
    }

    pub(crate) fn classes(&self) -> Option<&TokenClasses> {
        if let Reading::ByClass { classes, .. } = &self.reading { Some(classes) } else { None }
    }

    /// Rows for each token.
    pub fn heads(&self) -> usize {
        self.layers * (self.order - 1) * self.heads_per_order
    }

    pub(crate) fn width(&self) -> usize {
        self.heads() * self.shards[0].columns
    }

    /// Fills `rows` for the first of `tokens`, which go back from it to the start of the sequence.
    pub fn rows(&self, mut tokens: impl Iterator<Item = u32>, rows: &mut [u32]) {
        let [multipliers, starts, counts] = &self.constants;
        let own = tokens.next().expect("there is a token");
        let (end, padding) = match self.reading {
            Reading::UpTo(end) => (Some(end), end),
            Reading::ByClass { padding, .. } => (None, padding),
        };
        let mut earlier = tokens.take_while(|&token| Some(token) != end).fuse();
        let mut gram = [own; MAXIMUM_ORDER];
        gram[1..self.order].fill_with(|| earlier.next().unwrap_or(padding));
        let gram = gram.map(|token| i64::from(self.classes().map_or(token, |it| it.of(token))));
        let (layer_heads, mut hash) = (self.heads() / self.layers, 0);
        for (head, row) in rows.iter_mut().enumerate() {
            let term = |at: usize| {
                gram[at].wrapping_mul(multipliers[head / layer_heads * self.order + at])
            };
            if head.is_multiple_of(layer_heads) {
                hash = term(0);
            }
            if head.is_multiple_of(self.heads_per_order) {
                hash ^= term(1 + head % layer_heads / self.heads_per_order);
            }
            *row = (starts[head] + hash.rem_euclid(counts[head])) as u32;
        }
    }
}

/// As transformers draws them: odd numbers from SplitMix64, too small to overflow with any token.
fn multipliers(settings: &Settings, order: usize) -> Result<Vec<i64>> {
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
    let seed = settings.optional_count(Name("seed", ""), 0..=u32::MAX as usize)?.unwrap_or(1234);
    let tokens = settings.count(Name("vocab_size", ""), 1..=u32::MAX as usize)?;
    let bound = i64::MAX as u64 / tokens as u64 / 2;
    let draw = |number: u64| {
        let mut bits = STEP.wrapping_mul(number + 2).wrapping_add(seed as u64);
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (2 * ((bits ^ bits >> 31) % bound) + 1) as i64
    };
    Ok((0..order as u64).map(draw).collect())
}

/// Adds a token's n-gram embeddings to each residual stream, as far as they match it.
#[derive(Debug)]
pub struct NgramBlock {
    keys: Projection,
    value: Projection,
    key_norm: Norm,
    query_norm: Norm,
    convolution_norm: Norm,
    convolution: VectorId,
    dilation: usize,
    history: Recurrence<1>,
}

impl NgramBlock {
    pub fn load(loader: &mut Loader, ngrams: &Ngrams, streams: usize) -> Result<Self> {
        let (width, dilation) = (streams * loader.width, ngrams.order);
        let taps = loader.settings.count(Name("ple_conv_kernel_size", "ple.conv_kernel"), 2..=8)?;
        loader.within(loader.full_name(Name("ple.", "ple_")), |loader| {
            let mut norm = |name| loader.norm(Name(name, name), width);
            Ok(Self {
                key_norm: norm("norm_key.weight")?,
                query_norm: norm("norm_query.weight")?,
                convolution_norm: norm("norm_conv.weight")?,
                keys: loader.projection(
                    Name("key_proj.weight", "key.weight"),
                    width,
                    ngrams.width(),
                )?,
                value: loader.projection(
                    Name("value_proj.weight", "value.weight"),
                    loader.width,
                    ngrams.width(),
                )?,
                convolution: loader.vector(
                    Name("conv1d.weight", "conv1d.weight"),
                    &[width, taps],
                    Transform::Transposed,
                )?,
                dilation,
                history: Recurrence::new(
                    loader,
                    State::History { rows: (taps - 1) * dilation, width },
                    [width],
                ),
            })
        })
    }

    pub fn add_to(&self, step: &mut Step, x: Rows, block: Range<usize>) {
        let embedded = step.frame.ngrams.slice(block.clone());
        let [keys, value] =
            [self.keys, self.value].map(|projection| step.project(embedded, projection));
        let normed_keys = step.norm_groups(keys, value.width, self.key_norm);
        let queries = step.norm_groups(x, value.width, self.query_norm);
        let gates = step.rows(x.count, x.width / value.width);
        step.ops.rowwise(gates, Rowwise::MatchStreams { keys: normed_keys, queries });

        let (gated, convolved) = (keys, queries);
        step.ops.rowwise(gated, Rowwise::Fill(0.0));
        step.ops.rowwise(
            gated,
            Rowwise::AddToStreams { from: value, gates, gate_scale: 1.0, scale: 1.0 },
        );
        let [input] = self.history.inputs(step, x.count);
        step.norm_groups_into(input, gated, value.width, self.convolution_norm);
        for (target, rows) in self.history.targets(step, block) {
            self.convolve(step, target, convolved.slice(rows.clone()), input.slice(rows));
        }
        step.ops.add_scaled(x, gated, 1.0);
        step.ops.add_scaled(x, convolved, 1.0);
    }

    pub fn accept(&self, step: &mut Step, tokens: usize) {
        let (target, [input]) = self.history.accepted(step, tokens);
        let out = step.rows(tokens, input.width);
        self.convolve(step, target, out, input);
    }

    fn convolve(&self, step: &mut Step, target: Target, out: Rows, input: Rows) {
        let (Target { state, sequence, position, tentative }, weights, dilation) =
            (target, self.convolution, self.dilation);
        let (own_weights, ending) = (Rows::empty(input.count), Ending::Silu);
        let convolution = Convolution {
            input,
            weights,
            own_weights,
            ending,
            dilation,
            state,
            sequence,
            position,
            tentative,
        };
        step.ops.run(Operation::Convolve(out, convolution));
    }
}
