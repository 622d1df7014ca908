//! Launches `selection.wgsl`. The working floats hold the scores of as many tokens as fit.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Rows, Selection, State};

use super::THREADS;
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    out: u32,
    picks: u32,
    queries: u32,
    heads: u32,
    keys: u32,
    width: u32,
    angles: u32,
    group_angles: u32,
    angle_count: u32,
    position: u32,
    group_positions: u32,
    norms: [u32; 2],
    epsilons: [f32; 2],
    first_token: u32,
    scores: u32,
    score_stride: u32,
}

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
        let norms = [selection.query_norm, selection.key_norm];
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
            norms: norms.map(|norm| self.footprint.dense.vector(norm.weight, width)),
            epsilons: norms.map(|norm| norm.epsilon),
            first_token: 0,
            scores: self.arena.work.start as u32,
            score_stride: groups as u32,
        };
        let work = work::FLOAT * tokens * (heads + 1) * width;
        self.stream.dispatch(Shader::Index, state, &arguments, [heads + 1, tokens, 1], work);
        let [score_work, pick_work] =
            [work::ATTENTION * heads * width, work::FLOAT].map(|each| each * groups);
        let batch = self.stream.at_once(score_work.max(pick_work), 1);
        let batch = batch.min(self.arena.work.len() / groups.max(1));
        for first in (0..tokens).step_by(batch) {
            let count = batch.min(tokens - first);
            arguments.first_token = first as u32;
            if groups > out.width {
                let grid = [groups.div_ceil(THREADS), count, 1];
                self.stream.dispatch(Shader::Score, state, &arguments, grid, count * score_work);
            }
            self.stream.dispatch(Shader::Pick, state, &arguments, [1, count, 1], count * pick_work);
        }
    }
}
