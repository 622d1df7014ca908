//! Launches `selection.wgsl`. The working floats hold the scores of as many tokens as fit.

use spillway_ops::{Rows, Selection, State, batches};

use super::THREADS;
use super::bindings::selection::Arguments;
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

impl Launcher<'_> {
    pub fn select(&mut self, out: Rows, selection: &Selection) {
        let State::Index { width } = self.states.shape(selection.state) else {
            panic!("a selection needs an index");
        };
        let (tokens, heads) = (out.count, selection.queries.width / width);
        let (end, angle_floats) = (selection.position + tokens, selection.angles.width);
        assert!(heads <= 16 && width <= 256 && angle_floats <= width && out.width > 0);
        let state = Some(&self.states.home(selection.sequence, selection.state, end).group);
        let groups = end / selection.group_positions;
        let mut arguments = Arguments {
            out: self.arena.address(out, tokens, out.width),
            picks: out.width as u32,
            queries: self.arena.address(selection.queries, tokens, heads * width),
            heads: heads as u32,
            keys: self.arena.address(selection.keys, tokens, width),
            width: width as u32,
            angles: self.arena.address(selection.angles, tokens, angle_floats),
            group_angles: self.arena.address(selection.group_angles, tokens, angle_floats),
            angle_count: (angle_floats / 2) as u32,
            position: selection.position as u32,
            group_positions: selection.group_positions as u32,
            query_norm: self.footprint.dense.vector(selection.query_norm.weight, width),
            key_norm: self.footprint.dense.vector(selection.key_norm.weight, width),
            query_epsilon: selection.query_norm.epsilon,
            key_epsilon: selection.key_norm.epsilon,
            first_token: 0,
            scores: self.arena.work.start as u32,
            score_stride: groups as u32,
        };
        let work = work::FLOAT * tokens * (heads + 1) * width;
        self.stream.dispatch(Shader::IndexHeads, state, &arguments, [heads + 1, tokens, 1], work);
        let [score_work, pick_work] =
            [work::ATTENTION * heads * width, work::FLOAT].map(|each| each * groups);
        let batch = self.stream.at_once(score_work.max(pick_work), 1);
        let batch = batch.min(self.arena.work.len() / groups.max(1));
        for some in batches(tokens, batch) {
            let count = some.len();
            arguments.first_token = some.start as u32;
            if groups > out.width {
                let grid = [groups.div_ceil(THREADS), count, 1];
                self.stream.dispatch(Shader::Score, state, &arguments, grid, count * score_work);
            }
            self.stream.dispatch(Shader::Pick, state, &arguments, [1, count, 1], count * pick_work);
        }
    }
}
