//! Launches the choice of the groups that sparse attention sees.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Rows, Selection};

use super::code::Kernel;
use super::{Launcher, THREADS};
use crate::driver::{Address, Launch};

pub const SCORED_HEADS: usize = 16;

/// Room for the scores of at least 32 tokens: a group has two positions or more, and their number
/// is rounded up to less than twice itself.
pub const SCORE_BYTES_PER_POSITION: usize = 32 * 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    queries: Address,
    keys: Address,
    angles: Address,
    group_angles: Address,
    query_norm: Address,
    key_norm: Address,
    scores: Address,
    out: Address,
    cursor: Address,
    state_offset: u64,
    position_bytes: u32,
    skipped: u32,
    tokens: u32,
    heads: u32,
    width: u32,
    angle_count: u32,
    group_positions: u32,
    picks: u32,
    score_stride: u32,
    score_blocks: u32,
    query_epsilon: f32,
    key_epsilon: f32,
}

impl Launcher {
    pub fn select(&mut self, out: Rows, selection: &Selection) {
        let Selection { queries, keys, position, group_positions, .. } = *selection;
        let heads = queries.width / keys.width;
        // Rounded, so that a decode's graph changes seldom.
        let stride = ((position + out.count) / group_positions).next_power_of_two();
        let score_blocks = stride.div_ceil(THREADS);
        let all = Arguments {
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
        let index = self.shape(Kernel::IndexKeys, [out.count, heads + 1, 1]);
        self.queue.push(Launch { threads: 128, ..index }, &all);

        let at_once = (self.work.end - self.work.partials) / (4 * stride);
        for first in (0..out.count).step_by(at_once) {
            let tokens = first..out.count.min(first + at_once);
            let some = Arguments {
                queries: self.rows(queries.slice(tokens.clone())),
                out: self.rows(out.slice(tokens.clone())),
                skipped: first as u32,
                tokens: tokens.len() as u32,
                ..all
            };
            if stride > out.width {
                let blocks = tokens.len().div_ceil(SCORED_HEADS / heads) * score_blocks;
                self.launch(Kernel::ScoreGroups, [blocks, 1, 1], &some);
            }
            self.launch(Kernel::PickGroups, [tokens.len(), 1, 1], &some);
        }
    }
}
