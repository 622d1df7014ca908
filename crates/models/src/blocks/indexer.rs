//! The small attention that picks which groups of positions the real one sees.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{Norm, Picked, Selection, State, StateId};
use spillway_ops::{Operation, Rows};

use super::Projection;
use crate::loader::Loader;
use crate::settings::{Name, Settings};
use crate::step::Step;

const MAXIMUM_HEADS: usize = 16;
const MAXIMUM_GROUPS: usize = 1024;
/// Of its own heads, and of those that it picks for.
pub const MAXIMUM_HEAD_WIDTH: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct IndexerConfig {
    heads: usize,
    pub head_width: usize,
    groups: usize,
    pub group_positions: usize,
}

impl IndexerConfig {
    pub fn read(settings: &Settings) -> Result<Self> {
        let width = Name("indexer_head_dim", "attention.indexer.key_length");
        let head_width = settings.count(width, 16..=MAXIMUM_HEAD_WIDTH)?;
        if !head_width.is_multiple_of(16) {
            return Err(settings.invalid(width, "a multiple of 16"));
        }
        // A GGUF lists it for every layer, with zero where there is no attention.
        let ratio = Name("indexer_compress_ratio", "attention.compress_ratios");
        let group_positions = match settings.integers(ratio) {
            Some(mut ratios) => {
                ratios.retain(|&ratio| ratio != 0);
                ratios.dedup();
                if let [ratio] = ratios[..] { ratio as usize } else { 0 }
            }
            None => settings.count(ratio, 2..=16)?,
        };
        if ![2, 4, 8, 16].contains(&group_positions) {
            return Err(settings.invalid(ratio, "2, 4, 8 or 16, the same in every layer"));
        }
        let budget = Name("indexer_budget", "attention.indexer.top_k");
        let positions =
            settings.count(budget, group_positions..=MAXIMUM_GROUPS * group_positions)?;
        if !positions.is_multiple_of(group_positions) {
            return Err(settings.invalid(budget, format_args!("a multiple of {group_positions}")));
        }
        let heads = settings
            .count(Name("indexer_n_heads", "attention.indexer.head_count"), 1..=MAXIMUM_HEADS)?;
        Ok(Self { heads, head_width, groups: positions / group_positions, group_positions })
    }

    pub fn load(self, loader: &mut Loader) -> Result<Indexer> {
        let Self { heads, head_width, .. } = self;
        loader.within(loader.full_name(Name("self_attn.indexer.", "indexer.")), |loader| {
            let parts = [
                (Name("", "q_proj.weight"), heads * head_width),
                (Name("", "k_proj.weight"), head_width),
            ];
            let [queries, keys] =
                loader.projections(Name("index_qk_proj.weight", ""), parts, loader.width)?;
            Ok(Indexer {
                config: self,
                queries,
                keys,
                query_norm: loader.norm(Name("q_layernorm.weight", "q_norm.weight"), head_width)?,
                key_norm: loader.norm(Name("k_layernorm.weight", "k_norm.weight"), head_width)?,
                state: loader.state(State::Index { width: head_width }),
            })
        })
    }
}

#[derive(Debug)]
pub struct Indexer {
    config: IndexerConfig,
    queries: Projection,
    keys: Projection,
    query_norm: Norm,
    key_norm: Norm,
    state: StateId,
}

impl Indexer {
    /// The decoder's second rotation gives the angles of the groups.
    pub fn pick(&self, step: &mut Step, x: Rows, block: Range<usize>) -> Picked {
        let IndexerConfig { groups, group_positions, .. } = self.config;
        let [queries, keys] =
            [self.queries, self.keys].map(|projection| step.project(x, projection));
        let [angles, group_angles] = [0, 1].map(|rotary| step.angles[rotary].slice(block.clone()));
        let groups = step.rows(x.count, groups);
        for (run, rows) in step.pass.runs_in(block) {
            let [out, queries, keys, angles, group_angles] =
                [groups, queries, keys, angles, group_angles].map(|all| all.slice(rows.clone()));
            let selection = Selection {
                queries,
                keys,
                angles,
                group_angles,
                state: self.state,
                sequence: run.sequence,
                position: run.position,
                query_norm: self.query_norm,
                key_norm: self.key_norm,
                group_positions,
            };
            step.ops.run(Operation::Select(out, selection));
        }
        Picked { groups, group_positions }
    }
}
