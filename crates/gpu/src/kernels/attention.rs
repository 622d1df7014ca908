//! Launches `rotary.wgsl` and `attention.wgsl`.

use spillway_ops::{Attention, KeyValueBits, Norm, Picked, Rotation, Rows, Window, batches};

use super::bindings::attention::{Arguments, SPAN};
use super::bindings::rotary;
use super::product::FEW_TOKENS;
use super::{MOST_WORKGROUPS, NONE};
use crate::machine::Launcher;
use crate::shaders::{Shader, Team};
use crate::work;

/// The queries of this many of the widest heads fit in workgroup memory.
pub const MOST_TEAM_HEADS: usize = 8;

/// Working floats that one position costs, so that at least one team can run at a time.
pub fn position_floats(width: usize) -> usize {
    (MOST_TEAM_HEADS * partial_floats(width)).div_ceil(SPAN)
}

pub(super) fn partial_floats(width: usize) -> usize {
    width + 2
}

impl Launcher<'_> {
    pub fn attend(&mut self, out: Rows, attention: &Attention) {
        let shape = self.states.shape(attention.state);
        let rows_at_once = shape.window().rows_at_once();
        assert!(attention.causal || out.count <= rows_at_once);
        assert!(attention.picked.is_none() || (attention.causal && !shape.is_recurrent()));
        for some in batches(out.count, rows_at_once) {
            self.attend_at_once(out.slice(some.clone()), &attention.slice(some), shape.window());
        }
    }

    fn attend_at_once(&mut self, out: Rows, attention: &Attention, stored: Window) {
        let Window { heads: key_heads, head_width: width, positions: window, .. } = stored;
        assert!(attention.heads.is_multiple_of(key_heads));
        let (tokens, end) = (out.count, attention.position + out.count);
        let state = Some(&self.states.home(attention.sequence, attention.state, end).group);
        let rotary = self.rotary(attention, tokens, stored);
        let heads = attention.heads + key_heads;
        let work = work::FLOAT * tokens * heads * width;
        self.stream.dispatch(Shader::Rotary, state, &rotary, [heads, tokens, 1], work);

        let most_seen = match attention.picked {
            Some(Picked { groups, group_positions }) => (groups.width + 1) * group_positions - 1,
            None if attention.causal => window,
            None => window + tokens,
        };
        let spans = end.min(most_seen).div_ceil(SPAN);
        let group = attention.heads / key_heads;
        let teams = group.div_ceil(MOST_TEAM_HEADS);
        let team =
            Team { heads: group.div_ceil(teams), tokens: 1, width, in_bytes: rotary.in_bytes != 0 };
        let (picked, dense) = (attention.picked, &self.footprint.dense);
        let groups = |Picked { groups, .. }| self.arena.address(groups, tokens, groups.width);
        let (biases, rank) = (attention.biases, attention.biases.map_or(1, |biases| biases.rank()));
        let profile_floats = biases.map_or(0, |biases| dense.vector_floats(biases.profiles));
        let per_head = |rows, floats| self.arena.address(rows, tokens, attention.heads * floats);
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
            profiles: biases.map_or(NONE, |biases| dense.vector(biases.profiles, profile_floats)),
            profile_weights: biases.map_or(NONE, |biases| per_head(biases.weights, rank)),
            own_sinks: biases.map_or(NONE, |biases| per_head(biases.sinks, 1)),
            rank: rank as u32,
            extent: (profile_floats / rank) as u32,
            first_team: 0,
            count: 0,
            partials: self.arena.work.start as u32,
            spans: spans as u32,
            scale: attention.scale,
        };
        let batch = self.arena.work.len() / (spans * team.heads * partial_floats(width));
        let team_work = work::ATTENTION * 2 * spans * SPAN * team.heads * width;
        let batch = batch.min(MOST_WORKGROUPS).min(self.stream.at_once(team_work, 1));
        let (token_teams, has_matrices) =
            (key_heads * teams, self.stream.context.abilities.matrix_side.is_some());
        let see_alike = picked.is_none() && end <= window;
        let in_pairs = has_matrices && see_alike && tokens > FEW_TOKENS && batch >= 2 * token_teams;
        // So many teams are taken together, by so many workgroups.
        let (together, groups) = if in_pairs { (2 * token_teams, token_teams) } else { (1, 1) };
        let attend = Shader::Attend(Team { tokens: together / groups, ..team });
        for some in batches(tokens * token_teams, batch / together * together) {
            let count = some.len();
            (arguments.first_team, arguments.count) = (some.start as u32, count as u32);
            let grid = [count.div_ceil(together) * groups, spans, 1];
            self.stream.dispatch(attend, state, &arguments, grid, count * team_work);
            let grid = [(team.heads * width).div_ceil(SPAN), count, 1];
            let work = work::FLOAT * count * spans * team.heads * width;
            self.stream.dispatch(Shader::Merge(team), state, &arguments, grid, work);
        }
    }

    fn rotary(&self, attention: &Attention, tokens: usize, stored: Window) -> rotary::Arguments {
        let Window { heads: key_heads, head_width: width, .. } = stored;
        assert!(attention.angles.width <= width && width <= 512);
        let query_stride = if attention.gated { 2 * width } else { width };
        let weight = |norm: Norm| (self.footprint.dense.vector(norm.weight, width), norm.epsilon);
        let [(query_norm, query_epsilon), (key_norm, key_epsilon)] =
            [attention.query_norm, attention.key_norm].map(|norm| norm.map_or((NONE, 0.0), weight));
        rotary::Arguments {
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
            ring: stored.ring_positions() as u32,
            query_norm,
            key_norm,
            query_epsilon,
            key_epsilon,
            in_bytes: u32::from(self.states.bits == KeyValueBits::Eight),
            adjacent: u32::from(attention.rotation == Rotation::Adjacent),
        }
    }
}
