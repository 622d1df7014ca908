//! Compressed attention: every head attends to the latents of a short window, and to one row for
//! each earlier group of positions. An indexer may pick among those rows.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{
    Blocks, LatentAttention, Latents, MOST_LATENT_HEADS, MOST_LATENT_VALUES, Norm, Operation,
    Picked, Picking, Rows, Rowwise, State, StateId, Transform, VectorId,
};

use super::{CompressedRows, Pooler, Projection};
use crate::loader::Loader;
use crate::settings::Setting::{Flag, Null, Number};
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::{Run, Step};

/// The longest that a [`State::LatentWindow`] can be.
const MAXIMUM_WINDOW: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct CompressedConfig {
    heads: usize,
    /// Of a latent, which is each head's key and its value.
    pub width: usize,
    pub rotated_width: usize,
    query_rank: usize,
    output_groups: usize,
    output_rank: usize,
    window: usize,
    /// Whether each head's query has a norm without weights.
    norms_queries: bool,
    index_heads: usize,
    pub index_width: usize,
    pub picks: usize,
}

impl CompressedConfig {
    pub fn read(settings: &Settings, norms_queries: bool) -> Result<Self> {
        let count = |folder, gguf, most| settings.count(Name(folder, gguf), 1..=most);
        let multiple = |name, step: usize, most| {
            let count = settings.count(name, step..=most)?;
            let invalid = || settings.invalid(name, format_args!("a multiple of {step}"));
            count.is_multiple_of(step).then_some(count).ok_or_else(invalid)
        };
        settings.refuse("biases", Name("attention_bias", ""), &[Null, Flag(false)])?;
        let key_heads = Name("num_key_value_heads", "attention.head_count_kv");
        settings.refuse("several latents for a position", key_heads, &[Number(1.0)])?;
        let heads = count("num_attention_heads", "attention.head_count", MOST_LATENT_HEADS)?;
        let groups = Name("o_groups", "attention.output_group_count");
        let output_groups = settings.count(groups, 1..=heads)?;
        if !heads.is_multiple_of(output_groups) {
            return Err(settings.invalid(groups, format_args!("a divisor of {heads}")));
        }
        let width = multiple(Name("head_dim", "attention.key_length"), 16, MOST_LATENT_VALUES)?;
        let index_width = Name("index_head_dim", "attention.indexer.key_length");
        let index_width = multiple(index_width, 16, Picking::MOST_WIDTH)?;
        let rotated = Name("qk_rope_head_dim", "rope.dimension_count");
        let (most_rank, most_heads) = (MAXIMUM_WIDTH / output_groups, Picking::MOST_HEADS);
        Ok(Self {
            heads,
            width,
            rotated_width: multiple(rotated, 2, width.min(index_width))?,
            query_rank: count("q_lora_rank", "attention.q_lora_rank", MAXIMUM_WIDTH)?,
            output_groups,
            output_rank: count("o_lora_rank", "attention.output_lora_rank", most_rank)?,
            window: count("sliding_window", "attention.sliding_window", MAXIMUM_WINDOW)?,
            norms_queries,
            index_heads: count("index_n_heads", "attention.indexer.head_count", most_heads)?,
            index_width,
            picks: count("index_topk", "attention.indexer.top_k", Picking::MOST_PICKS)?,
        })
    }

    /// `rotary` says which of the decoder's rotations the layer has.
    pub fn load(self, loader: &mut Loader, rotary: usize) -> Result<CompressedAttention> {
        let Self { heads, width, query_rank, output_groups, window, .. } = self;
        let (stream, ranks) = (loader.width, output_groups * self.output_rank);
        loader.within(loader.full_name(Name("attn.", "attn_")), |loader| {
            let by_groups = loader.full_name(Name("wo_a.weight", "output_a.weight"));
            let by_groups = loader.find(by_groups, &[ranks, heads / output_groups * width])?;
            let queries = Name("wq_b.weight", "q_b.weight");
            Ok(CompressedAttention {
                config: self,
                rotary,
                low: loader.projection(Name("wq_a.weight", "q_a.weight"), query_rank, stream)?,
                latents: loader.projection(Name("wkv.weight", "kv.weight"), width, stream)?,
                low_norm: loader.norm(Name("q_norm.weight", "q_a_norm.weight"), query_rank)?,
                queries: loader.projection(queries, heads * width, query_rank)?,
                norm: loader.norm(Name("kv_norm.weight", "kv_a_norm.weight"), width)?,
                sinks: loader.vector(
                    Name("attn_sink", "sinks.weight"),
                    &[heads],
                    Transform::None,
                )?,
                by_groups: loader.keep_grouped(by_groups, output_groups),
                output: loader.projection(Name("wo_b.weight", "output_b.weight"), stream, ranks)?,
                window: loader.state(State::LatentWindow { width, positions: window }),
            })
        })
    }

    pub fn load_picker(self, loader: &mut Loader) -> Result<Picker> {
        let Self { index_heads: heads, index_width: width, query_rank, .. } = self;
        let queries = Name("attn.indexer.wq_b.weight", "indexer.attn_q_b.weight");
        let weights = Name("attn.indexer.weights_proj.weight", "indexer.proj.weight");
        Ok(Picker {
            queries: loader.projection(queries, heads * width, query_rank)?,
            weights: loader.projection(weights, heads, loader.width)?,
        })
    }
}

/// A block's rows that attention and its indexer both start from.
#[derive(Clone, Copy)]
pub struct AttentionInputs {
    x: Rows,
    low_queries: Rows,
    latents: Rows,
    angles: Rows,
}

#[derive(Debug)]
pub struct CompressedAttention {
    config: CompressedConfig,
    rotary: usize,
    low: Projection,
    low_norm: Norm,
    queries: Projection,
    latents: Projection,
    norm: Norm,
    sinks: VectorId,
    by_groups: Projection,
    output: Projection,
    window: StateId,
}

impl CompressedAttention {
    pub fn inputs(&self, step: &mut Step, x: Rows, block: Range<usize>) -> AttentionInputs {
        let [low, latents] = [self.low, self.latents].map(|projection| step.project(x, projection));
        let (low_queries, angles) = (step.rms_norm(low, self.low_norm), step.angles[self.rotary]);
        AttentionInputs { x, low_queries, latents, angles: angles.slice(block) }
    }

    /// Attends to the window and to any `compressed` rows: all of them, or the block's `picks`.
    pub fn forward(
        &self,
        step: &mut Step,
        AttentionInputs { low_queries, latents, angles, .. }: AttentionInputs,
        (compressed, picks): (Option<CompressedRows>, Option<Rows>),
        block: Range<usize>,
    ) -> Rows {
        let CompressedConfig { heads, width, norms_queries, .. } = self.config;
        let mut queries = step.project(low_queries, self.queries);
        let mut out = step.rows(queries.count, queries.width);
        if norms_queries {
            let (from, epsilon) = (queries, self.norm.epsilon);
            let norm =
                Rowwise::Normalize { from, group: width, centered: false, weight: None, epsilon };
            step.ops.rowwise(out, norm);
            std::mem::swap(&mut queries, &mut out);
        }
        let picked = picks
            .zip(compressed)
            .map(|(groups, rows)| Picked { groups, group_positions: rows.group_positions });
        for (Run { sequence, position, .. }, tokens) in step.pass.runs_in(block) {
            let (norm, state) = (Some(self.norm), self.window);
            let whole = LatentAttention {
                latents: Latents { rows: latents, norm, angles, state, sequence, position },
                queries,
                query_tails: Rows::NONE,
                heads,
                scale: (width as f32).sqrt().recip(),
                sinks: Some(self.sinks),
                compressed: compressed.map(|rows| rows.state),
                picked,
            };
            let mut run = whole.slice(tokens.clone());
            run.latents.position = position;
            step.ops.run(Operation::AttendLatents(out.slice(tokens), run));
        }
        let low = step.project_groups(out, self.by_groups);
        step.project(low, self.output)
    }
}

/// Makes one row of each group of positions.
#[derive(Debug)]
pub struct Compressor {
    values: Projection,
    /// A group of one position needs none.
    pooling: Option<(Projection, Pooler)>,
    pub norm: Norm,
}

impl Compressor {
    /// Its tensors start with `stem`. Any bias is for a position's place in its group.
    pub fn load(
        loader: &mut Loader,
        stem: Name,
        [width, group_positions]: [usize; 2],
        (overlaps, has_bias): (bool, bool),
    ) -> Result<Self> {
        let (inputs, stream) = (width * (1 + usize::from(overlaps)), loader.width);
        loader.within(loader.full_name(stem), |loader| {
            let values = loader.projection(Name("wkv.weight", "kv.weight"), inputs, stream)?;
            let mut pooling = None;
            if group_positions > 1 {
                let gates =
                    loader.projection(Name("wgate.weight", "gate.weight"), inputs, stream)?;
                let (name, shape) = (Name("ape", "ape.weight"), [group_positions, inputs]);
                let bias = has_bias.then(|| loader.vector(name, &shape, Transform::None));
                let pooler =
                    Pooler::new(loader, width, group_positions, overlaps, bias.transpose()?);
                pooling = Some((gates, pooler));
            }
            let norm = loader.norm(Name("norm.weight", "norm.weight"), width)?;
            Ok(Self { values, pooling, norm })
        })
    }

    /// For each token that ends a group, the group's row before its norm.
    pub fn compress(&self, step: &mut Step, x: Rows, block: Range<usize>) -> Rows {
        let values = step.project(x, self.values);
        let Some((gates, pooler)) = &self.pooling else { return values };
        let gates = step.project(x, *gates);
        pooler.pool(step, values, gates, block)
    }
}

/// The queries by which a layer picks among compressed rows.
#[derive(Debug)]
pub struct Picker {
    queries: Projection,
    weights: Projection,
}

impl Picker {
    /// Makes each of the `choices` among the `keys` in turn, into its rows.
    pub fn pick(
        &self,
        step: &mut Step,
        AttentionInputs { x, low_queries, angles, .. }: AttentionInputs,
        keys: CompressedRows,
        choices: &[(Rows, Blocks)],
        block: Range<usize>,
    ) {
        step.scope(|step| {
            let queries = step.project(low_queries, self.queries);
            let weights = step.project(x, self.weights);
            let head_width = queries.width / weights.width;
            step.ops.rowwise(queries, Rowwise::Rotate { angles, head_width });
            for &(out, blocks) in choices {
                keys.pick(step, out, queries, weights, blocks, block.clone());
            }
        });
    }
}
