//! Launches the choice of the groups that sparse attention sees.

use spillway_ops::{Rows, Selection, batches};

use super::Launcher;
use super::bindings::{Indexer, SCORED_HEADS, THREADS};
use super::code::Kernel;

/// Room for the scores of at least 32 tokens: a group has two positions or more, and their number
/// is rounded up to less than twice itself.
pub const SCORE_BYTES_PER_POSITION: usize = 32 * 4;

impl Launcher {
    pub fn select(&mut self, out: Rows, selection: &Selection) {
        let Selection { queries, keys, position, group_positions, .. } = *selection;
        let heads = queries.width / keys.width;
        // Rounded, so that a decode's graph changes seldom.
        let stride = ((position + out.count) / group_positions).next_power_of_two();
        let score_blocks = stride.div_ceil(THREADS);
        let all = Indexer {
            queries: self.rows(queries),
            keys: self.rows(keys),
            angles: self.rows(selection.angles),
            group_angles: self.rows(selection.group_angles),
            query_norm: self.dense.vector(selection.query_norm.weight),
            key_norm: self.dense.vector(selection.key_norm.weight),
            scores: self.memory.at(self.work.partials),
            out: self.rows(out),
            cursor: self.point_cursors([(selection.sequence, position)], out.count),
            state_offset: self.states.layer(selection.state).1 as u64,
            position_bytes: self.states.position_bytes as u32,
            skipped: 0,
            tokens: out.count as u32,
            heads: heads as u32,
            width: keys.width as u32,
            angle_count: selection.angles.width as u32 / 2,
            group_positions: group_positions as u32,
            picks: out.width as u32,
            score_stride: stride as u32,
            score_blocks: score_blocks as u32,
            query_epsilon: selection.query_norm.epsilon,
            key_epsilon: selection.key_norm.epsilon,
        };
        self.launch(Kernel::INDEX_KEYS, [out.count, heads + 1, 1], &all);

        let at_once = (self.work.end - self.work.partials) / (4 * stride);
        for tokens in batches(out.count, at_once) {
            let some = Indexer {
                queries: self.rows(queries.slice(tokens.clone())),
                out: self.rows(out.slice(tokens.clone())),
                skipped: tokens.start as u32,
                tokens: tokens.len() as u32,
                ..all
            };
            if stride > out.width {
                let blocks = tokens.len().div_ceil(SCORED_HEADS / heads) * score_blocks;
                self.launch(Kernel::SCORE_GROUPS, [blocks, 1, 1], &some);
            }
            self.launch(Kernel::PICK_GROUPS, [tokens.len(), 1, 1], &some);
        }
    }
}
