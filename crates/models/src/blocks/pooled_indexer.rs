//! An indexer that keeps one key for each group of positions, pooled by learned gates. It picks the
//! groups that attention sees.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{Blocks, Picked, Picking, Rows, Rowwise, Transform, VectorId};

use super::{CompressedRows, Pooler, Projection};
use crate::loader::Loader;
use crate::settings::Setting::Flag;
use crate::settings::{Name, Settings};
use crate::step::Step;

const WIDTH_STEP: usize = 16;
const MAXIMUM_GROUP_POSITIONS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct PooledIndexerConfig {
    heads: usize,
    head_width: usize,
    groups: usize,
    group_positions: usize,
    epsilon: f32,
}

impl PooledIndexerConfig {
    pub fn read(settings: &Settings) -> Result<Self> {
        let tail = Name("index_kpool_always_select_tail", "attention.indexer.kpool_select_tail");
        settings.refuse("attention that skips the latest tokens", tail, &[Flag(true)])?;
        let width = Name("index_head_dim", "attention.indexer.key_length");
        let head_width = settings.count(width, WIDTH_STEP..=Picking::MOST_WIDTH)?;
        if !head_width.is_multiple_of(WIDTH_STEP) {
            return Err(settings.invalid(width, format_args!("a multiple of {WIDTH_STEP}")));
        }
        let pool = Name("index_kpool", "attention.indexer.kpool");
        let group_positions = settings.count(pool, 2..=MAXIMUM_GROUP_POSITIONS)?;
        if !group_positions.is_power_of_two() {
            return Err(settings.invalid(pool, "a power of two"));
        }
        let budget = Name("index_topk", "attention.indexer.top_k");
        let positions = settings.count(budget, 1..=Picking::MOST_PICKS * group_positions)?;
        if !positions.is_multiple_of(group_positions) {
            return Err(settings.invalid(budget, format_args!("a multiple of {group_positions}")));
        }
        let heads = Name("index_n_heads", "attention.indexer.head_count");
        Ok(Self {
            heads: settings.count(heads, 1..=Picking::MOST_HEADS)?,
            head_width,
            groups: positions / group_positions,
            group_positions,
            epsilon: settings.positive(Name("", "attention.layer_norm_epsilon"), 1e-6)?,
        })
    }

    /// Its queries are made from attention's own, where those are `query_rank` wide.
    pub fn load(self, loader: &mut Loader, query_rank: usize) -> Result<PooledIndexer> {
        let Self { heads, head_width, group_positions, .. } = self;
        let width = loader.width;
        loader.within(loader.full_name(Name("self_attn.indexer.", "indexer")), |loader| {
            let mut vector = |name, shape: &[usize]| loader.vector(name, shape, Transform::None);
            let key_weight = vector(Name("k_norm.weight", ".k_norm.weight"), &[head_width])?;
            let key_bias = vector(Name("k_norm.bias", ".k_norm.bias"), &[head_width])?;
            let places = Name("index_kpool_compress_ape", "_compressor_ape.weight");
            let places = vector(places, &[group_positions, head_width])?;
            let queries = Name("wq_b.weight", ".attn_q_b.weight");
            let gates = Name("index_kpool_compress_gate", "_compressor_gate.weight");
            let head_weights = Name("weights_proj.weight", ".proj.weight");
            Ok(PooledIndexer {
                config: self,
                queries: loader.projection(queries, heads * head_width, query_rank)?,
                keys: loader.projection(Name("wk.weight", ".attn_k.weight"), head_width, width)?,
                gates: loader.projection(gates, head_width, width)?,
                head_weights: loader.projection(head_weights, heads, width)?,
                key_weight,
                key_bias,
                pooler: Pooler::new(loader, head_width, group_positions, false, Some(places)),
                pooled: CompressedRows::new(loader, head_width, group_positions),
            })
        })
    }
}

#[derive(Debug)]
pub struct PooledIndexer {
    config: PooledIndexerConfig,
    queries: Projection,
    keys: Projection,
    gates: Projection,
    head_weights: Projection,
    /// Those of the keys' layer norm.
    key_weight: VectorId,
    key_bias: VectorId,
    pooler: Pooler,
    pooled: CompressedRows,
}

impl PooledIndexer {
    /// The scales that transformers gives the scores are left out, since they change no order.
    pub fn pick(&self, step: &mut Step, x: Rows, low_queries: Rows, block: Range<usize>) -> Picked {
        let PooledIndexerConfig { head_width: group, groups, group_positions, epsilon, .. } =
            self.config;
        let groups = step.rows(x.count, groups);
        step.scope(|step| {
            let [from, gates, head_weights] =
                [self.keys, self.gates, self.head_weights].map(|it| step.project(x, it));
            let (keys, weight) = (step.rows(x.count, group), Some(self.key_weight));
            step.ops
                .rowwise(keys, Rowwise::Normalize { from, group, centered: true, weight, epsilon });
            step.ops.rowwise(keys, Rowwise::AddVector(self.key_bias));
            let keys = self.pooler.pool(step, keys, gates, block.clone());
            self.pooled.store(step, keys, None, Rows::NONE, block.clone());
            let queries = step.project(low_queries, self.queries);
            self.pooled.pick(step, groups, queries, head_weights, Blocks::None, block);
        });
        Picked { groups, group_positions }
    }
}
