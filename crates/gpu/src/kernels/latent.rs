//! Launches `remember.wgsl` and `latent.wgsl`.

use spillway_ops::{LatentAttention, LatentRows, Latents, Picked, Rows, StateId, batches};

use super::attention::{MOST_TEAM_HEADS, partial_floats};
use super::bindings::latent::{Arguments, SPAN};
use super::bindings::remember;
use super::{MOST_WORKGROUPS, NONE};
use crate::machine::Launcher;
use crate::shaders::{LatentTeam, Shader};
use crate::work;

/// The halves in one load of a row.
const CHUNK_HALVES: usize = 8;

impl Launcher<'_> {
    pub fn remember(&mut self, all: &Latents) {
        let stored = self.states.shape(all.state).latents();
        let (tokens, size) = (all.rows.count, stored.group_positions);
        let first = size - 1 - all.position % size;
        if first >= tokens {
            return;
        }
        let Latents { rows, angles, norm, position, .. } = all.slice(first..tokens);
        let dense = &self.footprint.dense;
        let normed_width = norm.map_or(0, |norm| dense.vector_floats(norm.weight));
        let arguments = remember::Arguments {
            rows: self.arena.address(rows, rows.count, stored.width),
            angles: self.arena.start(angles),
            group_positions: size as u32,
            width: stored.width as u32,
            angle_count: angles.width as u32 / 2,
            norm: norm.map_or(NONE, |norm| dense.vector(norm.weight, normed_width)),
            normed_width: normed_width as u32,
            epsilon: norm.map_or(1.0, |norm| norm.epsilon),
            first_row: (position / size) as u32,
            ring: stored.ring_rows as u32,
            row_words: stored.row_halves() as u32 / 2,
        };
        let state = Some(&self.states.home(all.sequence, all.state, all.position + tokens).group);
        let grid = [rows.count.div_ceil(size), 1, 1];
        self.stream.dispatch(Shader::Remember, state, &arguments, grid, work::rows(rows) / size);
    }

    pub fn attend_latents(&mut self, out: Rows, attention: &LatentAttention) {
        let own = self.states.shape(attention.latents.state).latents();
        for some in batches(out.count, own.rows_at_once()) {
            let (out, attention) = (out.slice(some.clone()), attention.slice(some));
            self.remember(&attention.latents);
            self.attend_stored(out, &attention, own);
        }
    }

    fn attend_stored(&mut self, out: Rows, attention: &LatentAttention, own: LatentRows) {
        let LatentAttention { latents, heads, .. } = *attention;
        let shape = |state: StateId| self.states.shape(state).latents();
        let (end, compressed) = (latents.position + out.count, attention.compressed.map(shape));
        let spans = attention.most_seen(end - 1, own, compressed).map(|rows| rows.div_ceil(SPAN));
        let (teams, width) = (heads.div_ceil(MOST_TEAM_HEADS), own.width);
        let team = LatentTeam { heads: heads.div_ceil(teams), width, values: out.width / heads };
        let all_spans = spans[0] + spans[1];
        let mut arguments = Arguments {
            teams: teams as u32,
            window: own.window as u32,
            spans: all_spans as u32,
            own_spans: spans[0] as u32,
            ..self.latent_arguments(out, attention, compressed)
        };
        let span_work = work::ATTENTION * 2 * SPAN * team.heads * width;
        let fitting = self.arena.work.len() / (all_spans * team.heads * partial_floats(width));
        let batch = fitting.min(MOST_WORKGROUPS).min(self.stream.at_once(all_spans * span_work, 1));
        let home = |state| Some(&self.states.home(latents.sequence, state, end).group);
        for some in batches(out.count * teams, batch) {
            arguments.first_team = some.start as u32;
            let states = [Some(latents.state), attention.compressed].into_iter().flatten();
            for (number, state) in states.enumerate() {
                arguments.is_compressed = number as u32;
                arguments.ring = shape(state).ring_rows as u32;
                arguments.row_chunks = (shape(state).row_halves() / CHUNK_HALVES) as u32;
                let (shader, grid) = (Shader::AttendLatents(team), [some.len(), spans[number], 1]);
                let work = some.len() * spans[number] * span_work;
                self.stream.dispatch(shader, home(state), &arguments, grid, work);
            }
            let grid = [(team.heads * team.values / 2).div_ceil(SPAN), some.len(), 1];
            let work = work::FLOAT * some.len() * all_spans * team.heads * team.values;
            self.stream.dispatch(Shader::MergeLatents(team), None, &arguments, grid, work);
        }
    }

    /// Those that do not depend on how the work is divided.
    fn latent_arguments(
        &self,
        out: Rows,
        attention: &LatentAttention,
        compressed: Option<LatentRows>,
    ) -> Arguments {
        let LatentAttention { latents, queries, query_tails, heads, picked, .. } = *attention;
        let groups = |Picked { groups, .. }| self.arena.address(groups, out.count, groups.width);
        let picked_positions = picked.map_or(1, |picked| picked.group_positions);
        Arguments {
            out: self.arena.address(out, queries.count, queries.width),
            queries: self.arena.start(queries),
            query_tails: self.arena.start(query_tails),
            tail_stride: (query_tails.width / heads) as u32,
            angles: self.arena.start(latents.angles),
            angle_count: latents.angles.width as u32 / 2,
            heads: heads as u32,
            position: latents.position as u32,
            has_compressed: compressed.is_some().into(),
            groups: picked.map_or(NONE, groups),
            picks: picked.map_or(u32::MAX, |picked| picked.groups.width as u32),
            group_positions: compressed.map_or(picked_positions, |it| it.group_positions) as u32,
            sinks: attention.sinks.map_or(NONE, |it| self.footprint.dense.vector(it, heads)),
            partials: self.arena.work.start as u32,
            scale: attention.scale,
            ..Arguments::default()
        }
    }
}
