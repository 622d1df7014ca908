//! Launches `rotary.wgsl` and `attention.wgsl`.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Attention, Norm, Picked, Rotation, Rows, State};
use wgpu::BindGroup;

use super::{MOST_WORKGROUPS, NONE};
use crate::machine::Launcher;
use crate::shaders::{Shader, Team};
use crate::work;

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
    ring: u32,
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
    window: u32,
    ring: u32,
    mutual_end: u32,
    groups: u32,
    picks: u32,
    group_positions: u32,
    sinks: u32,
    first_team: u32,
    partials: u32,
    spans: u32,
    scale: f32,
}

/// The shape of a layer's keys and values.
#[derive(Clone, Copy)]
struct Stored {
    key_heads: usize,
    width: usize,
    window: usize,
    ring: usize,
}

impl Launcher<'_> {
    pub fn attend(&mut self, out: Rows, attention: &Attention) {
        let endless = NONE as usize;
        let (stored, rows_at_once) = match self.states.shape(attention.state) {
            State::KeyValues { heads: key_heads, head_width: width } => {
                (Stored { key_heads, width, window: endless, ring: endless }, endless)
            }
            State::Window(shape) => {
                let (window, ring) = (shape.positions, shape.ring_positions());
                let (key_heads, width) = (shape.heads, shape.head_width);
                (Stored { key_heads, width, window, ring }, shape.rows_at_once())
            }
            _ => panic!("attention needs keys and values"),
        };
        assert!(attention.causal || out.count <= rows_at_once);
        assert!(attention.picked.is_none() || (attention.causal && stored.ring == endless));
        let end = attention.position + out.count;
        let state = &self.states.home(attention.sequence, attention.state, end).group;
        for first in (0..out.count).step_by(rows_at_once) {
            let slice = |rows: Rows| rows.slice(first..out.count.min(first + rows_at_once));
            let piece = Attention {
                queries: slice(attention.queries),
                keys: slice(attention.keys),
                values: slice(attention.values),
                angles: slice(attention.angles),
                position: attention.position + first,
                ..*attention
            };
            self.attend_at_once(slice(out), &piece, stored, state);
        }
    }

    fn attend_at_once(
        &mut self,
        out: Rows,
        attention: &Attention,
        stored: Stored,
        state: &BindGroup,
    ) {
        let Stored { key_heads, width, window, .. } = stored;
        assert!(attention.heads.is_multiple_of(key_heads));
        let (tokens, end, state) = (out.count, attention.position + out.count, Some(state));
        let rotary = self.rotary_arguments(attention, tokens, stored);
        self.stream.dispatch(
            Shader::Rotary,
            state,
            &rotary,
            [attention.heads + key_heads, tokens, 1],
            work::FLOAT * tokens * (attention.heads + key_heads) * width,
        );

        let group = attention.heads / key_heads;
        let teams = group.div_ceil(MOST_TEAM_HEADS);
        let team = Team { heads: group.div_ceil(teams), width };
        let most_seen = match attention.picked {
            Some(Picked { groups, group_positions }) => (groups.width + 1) * group_positions - 1,
            None if attention.causal => window,
            None => window + tokens,
        };
        let spans = end.min(most_seen).div_ceil(SPAN);
        let (picked, dense) = (attention.picked, &self.footprint.dense);
        let groups = |Picked { groups, .. }| self.arena.address(groups, tokens, groups.width);
        let mut arguments = Arguments {
            out: self.arena.address(out, tokens, attention.heads * width),
            queries: rotary.queries,
            query_heads: rotary.query_heads,
            query_stride: rotary.query_stride,
            key_heads: rotary.key_heads,
            teams: teams as u32,
            position: rotary.position,
            window: window as u32,
            ring: rotary.ring,
            mutual_end: if attention.causal { 0 } else { end as u32 },
            groups: picked.map_or(NONE, groups),
            picks: picked.map_or(0, |picked| picked.groups.width as u32),
            group_positions: picked.map_or(1, |picked| picked.group_positions as u32),
            sinks: attention.sinks.map_or(NONE, |sinks| dense.vector(sinks, attention.heads)),
            first_team: 0,
            partials: self.arena.work.start as u32,
            spans: spans as u32,
            scale: attention.scale,
        };
        let all_teams = tokens * key_heads * teams;
        let batch = self.arena.work.len() / (spans * team.heads * partial_floats(width));
        let team_work = work::ATTENTION * 2 * spans * SPAN * team.heads * width;
        let batch = batch.min(MOST_WORKGROUPS).min(self.stream.at_once(team_work, 1));
        for first in (0..all_teams).step_by(batch) {
            let count = batch.min(all_teams - first);
            arguments.first_team = first as u32;
            let work = count * team_work;
            self.stream.dispatch(Shader::Attend(team), state, &arguments, [spans, count, 1], work);
            let grid = [(team.heads * width).div_ceil(SPAN), count, 1];
            let work = work::FLOAT * count * spans * team.heads * width;
            self.stream.dispatch(Shader::Merge(team), state, &arguments, grid, work);
        }
    }

    fn rotary_arguments(
        &self,
        attention: &Attention,
        tokens: usize,
        stored: Stored,
    ) -> RotaryArguments {
        let Stored { key_heads, width, ring, .. } = stored;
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
            ring: ring as u32,
            norms: norms.map(|norm| norm.map_or(NONE, weight)),
            epsilons: norms.map(|norm| norm.map_or(0.0, |norm| norm.epsilon)),
            adjacent: u32::from(attention.rotation == Rotation::Adjacent),
        }
    }
}
