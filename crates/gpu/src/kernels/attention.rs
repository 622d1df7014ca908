//! Launches `rotary.wgsl` and `attention.wgsl`.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Attention, Norm, Rotation, Rows, State};

use super::{MOST_WORKGROUPS, NONE};
use crate::backend::Launcher;
use crate::shaders::{Shader, Team};
use crate::state::States;

/// Positions for one workgroup, which has a thread for each. It is part of the rounding.
pub const SPAN: usize = 128;

/// The queries of this many of the widest heads fit in workgroup memory.
pub const MOST_TEAM_HEADS: usize = 8;

/// Working floats that one position costs, so that at least one team can run at a time.
pub fn position_floats(width: usize) -> usize {
    (MOST_TEAM_HEADS * partial_floats(width)).div_ceil(SPAN)
}

fn partial_floats(width: usize) -> usize {
    width + 2
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RotaryArguments {
    queries: u32,
    keys: u32,
    values: u32,
    angles: u32,
    angle_count: u32,
    query_heads: u32,
    query_stride: u32,
    key_heads: u32,
    width: u32,
    position: u32,
    norms: [u32; 2],
    epsilons: [f32; 2],
    adjacent: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    out: u32,
    queries: u32,
    query_heads: u32,
    query_stride: u32,
    key_heads: u32,
    teams: u32,
    position: u32,
    first_team: u32,
    partials: u32,
    spans: u32,
    scale: f32,
}

impl Launcher<'_> {
    pub fn attend(&mut self, out: Rows, attention: &Attention, states: &States) {
        let State::KeyValues { heads: key_heads, head_width: width } =
            states.shape(attention.state)
        else {
            panic!("attention needs keys and values");
        };
        assert!(attention.heads.is_multiple_of(key_heads));
        let tokens = out.count;
        let state = Some(
            &states.home(attention.sequence, attention.state, attention.position + tokens).group,
        );
        let rotary = self.rotary_arguments(attention, tokens, key_heads, width);
        self.stream.dispatch(
            Shader::Rotary,
            state,
            &rotary,
            [attention.heads + key_heads, tokens, 1],
        );

        let group = attention.heads / key_heads;
        let teams = group.div_ceil(MOST_TEAM_HEADS);
        let team = Team { heads: group.div_ceil(teams), width };
        let spans = (attention.position + tokens).div_ceil(SPAN).max(1);
        let mut arguments = Arguments {
            out: self.arena.address(out, tokens, attention.heads * width),
            queries: rotary.queries,
            query_heads: rotary.query_heads,
            query_stride: rotary.query_stride,
            key_heads: rotary.key_heads,
            teams: teams as u32,
            position: rotary.position,
            first_team: 0,
            partials: self.arena.work.start as u32,
            spans: spans as u32,
            scale: attention.scale,
        };
        let all_teams = tokens * key_heads * teams;
        let batch = self.arena.work.len() / (spans * team.heads * partial_floats(width));
        let batch = batch.min(MOST_WORKGROUPS);
        for first in (0..all_teams).step_by(batch) {
            let count = batch.min(all_teams - first);
            arguments.first_team = first as u32;
            self.stream.dispatch(Shader::Attend(team), state, &arguments, [spans, count, 1]);
            let grid = [(team.heads * width).div_ceil(SPAN), count, 1];
            self.stream.dispatch(Shader::Merge(team), state, &arguments, grid);
        }
    }

    fn rotary_arguments(
        &self,
        attention: &Attention,
        tokens: usize,
        key_heads: usize,
        width: usize,
    ) -> RotaryArguments {
        assert!(attention.angles.width <= width && width <= 512);
        let query_stride = if attention.gated { 2 * width } else { width };
        let norms = [attention.query_norm, attention.key_norm];
        let weight = |norm: Norm| self.footprint.dense.vector(norm.weight, width);
        RotaryArguments {
            queries: self.arena.address(attention.queries, tokens, attention.heads * query_stride),
            keys: self.arena.address(attention.keys, tokens, key_heads * width),
            values: self.arena.address(attention.values, tokens, key_heads * width),
            angles: self.arena.address(attention.angles, tokens, attention.angles.width),
            angle_count: (attention.angles.width / 2) as u32,
            query_heads: attention.heads as u32,
            query_stride: query_stride as u32,
            key_heads: key_heads as u32,
            width: width as u32,
            position: attention.position as u32,
            norms: norms.map(|norm| norm.map_or(NONE, weight)),
            epsilons: norms.map(|norm| norm.map_or(0.0, |norm| norm.epsilon)),
            adjacent: u32::from(attention.rotation == Rotation::Adjacent),
        }
    }
}
