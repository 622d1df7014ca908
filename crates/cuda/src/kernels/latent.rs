//! Launches attention to latents, and their storing.

use spillway_ops::{Fused, LatentAttention, LatentRows, Latents, Rows, State, StateId, batches};

use super::attention::{SPAN_STEP, affordable_rows};
use super::bindings::{self, LatentState, QUERY_ROWS, SPAN};
use super::code::Kernel;
use super::{FEW_TOKENS, Launcher};
use crate::driver::{Address, Launch};

/// The heads whose partial results have room: those of one token of the largest models.
const PLANNED_HEADS: usize = 64;

fn partial_bytes(heads: usize, value_width: usize) -> usize {
    heads * (value_width + 2) * size_of::<f32>()
}

/// The room for partial results that each position of a state adds.
pub fn partial_bytes_per_position(rows: LatentRows) -> usize {
    partial_bytes(PLANNED_HEADS, rows.width).div_ceil(SPAN * rows.group_positions)
}

/// The room that a short context has besides, so that its spans can come in steps.
pub fn fixed_partial_bytes(state: &State) -> usize {
    match *state {
        State::Latents { width, .. } | State::LatentWindow { width, .. } => {
            2 * SPAN_STEP * partial_bytes(PLANNED_HEADS, width)
        }
        _ => 0,
    }
}

impl Launcher {
    pub fn remember(&mut self, latents: &Latents) {
        let tokens = latents.rows.count;
        let cursors = self.point_cursors([(latents.sequence, latents.position)], tokens);
        self.launch(Kernel::REMEMBER, [tokens, 1, 1], &self.latents(latents, cursors, 1));
    }

    pub fn attend_latents(&mut self, out: Rows, whole: &LatentAttention, batch: Fused) {
        let shape = |state: StateId| self.states.layer(state).0.latents();
        let (own, compressed) = (shape(whole.latents.state), whole.compressed.map(shape));
        let (tokens, calls) = (out.count, batch.places().count());
        let last = batch.places().map(|place| place.1 + tokens - 1).fold(0, usize::max);
        let spans = |position| -> usize {
            whole.most_seen(position, own, compressed).iter().map(|it| it.div_ceil(SPAN)).sum()
        };
        // A decode's graph changes seldom, and never once a window and the picks are full.
        let stepped = spans(last).next_multiple_of(SPAN_STEP).min(spans(u32::MAX as usize));
        let token_bytes = calls * stepped * partial_bytes(whole.heads, out.width / whole.heads);
        let fitting = (self.work.end - self.work.partials) / token_bytes;
        let split_spans = if tokens <= FEW_TOKENS && fitting > 0 { stepped } else { 0 };
        let multiprocessors = self.queue.stream.card.multiprocessors;
        let affordable = affordable_rows(multiprocessors, spans(last), whole.heads * own.width);
        let at_once = own.rows_at_once().min(if split_spans > 0 { fitting } else { affordable });
        let cursors = self.point_cursors(batch.places(), tokens);
        for some in batches(tokens, at_once) {
            let attention = whole.slice(some.clone());
            let latents = self.latents(&attention.latents, cursors, calls);
            let arguments = bindings::LatentAttention {
                latents: bindings::Latents { skipped: some.start as u32, ..latents },
                split_spans: split_spans as u32,
                ..self.latent_attention(out.slice(some), &attention, calls)
            };
            self.launch_latents(&arguments, calls);
        }
    }

    fn launch_latents(&mut self, arguments: &bindings::LatentAttention, calls: usize) {
        let bindings::LatentAttention { latents, heads, value_width, split_spans, .. } = *arguments;
        let [tokens, width, heads, value_width, spans] =
            [latents.tokens, latents.width, heads, value_width, split_spans].map(|it| it as usize);
        self.launch(Kernel::REMEMBER, [tokens, 1, calls], &latents);
        let blocks = [tokens * heads.div_ceil(QUERY_ROWS), spans.max(1), calls];
        let (attend, shared_bytes) =
            (self.code.general(Kernel::ATTEND_LATENTS), QUERY_ROWS * (width + 16) * 2);
        self.queue.push(Launch { blocks, shared_bytes, ..attend }, arguments);
        if spans > 0 {
            let blocks = [value_width.div_ceil(64), tokens * heads, calls];
            self.launch(Kernel::MERGE_LATENTS, blocks, arguments);
        }
    }

    /// All but its latents, and how it is split.
    fn latent_attention(
        &self,
        out: Rows,
        attention: &LatentAttention,
        calls: usize,
    ) -> bindings::LatentAttention {
        let LatentAttention { heads, picked, .. } = *attention;
        let compressed = attention.compressed.map(|state| self.latent_state(state));
        let picked_shift = picked.map_or(0, |picked| picked.group_positions.ilog2());
        bindings::LatentAttention {
            compressed: compressed.unwrap_or_default(),
            queries: self.rows_of_calls(attention.queries, calls),
            query_tails: self.rows_of_calls(attention.query_tails, calls),
            sinks: self.dense.optional(attention.sinks),
            groups: picked.map_or(0, |picked| self.rows_of_calls(picked.groups, calls)),
            out: self.rows_of_calls(out, calls),
            partials: self.memory.at(self.work.partials),
            heads: heads as u32,
            value_width: (out.width / heads) as u32,
            tail_stride: (attention.query_tails.width / heads) as u32,
            window: self.states.layer(attention.latents.state).0.latents().window as u32,
            group_count: picked.map_or(u32::MAX, |picked| picked.groups.width as u32),
            group_shift: compressed.map_or(picked_shift, |state| state.group_shift),
            scale: attention.scale,
            ..Default::default()
        }
    }

    fn latents(&self, latents: &Latents, cursors: Address, calls: usize) -> bindings::Latents {
        let Latents { rows, norm, angles, state, .. } = *latents;
        assert_eq!(rows.width, self.states.layer(state).0.latents().width);
        bindings::Latents {
            rows: self.rows_of_calls(rows, calls),
            norm: self.dense.optional(norm.map(|norm| norm.weight)),
            angles: self.rows_of_calls(angles, calls),
            cursors,
            state: self.latent_state(state),
            tokens: rows.count as u32,
            width: rows.width as u32,
            normed_width: norm.map_or(0, |norm| self.dense.vector_floats(norm.weight) as u32),
            angle_count: angles.width as u32 / 2,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            skipped: 0,
        }
    }

    pub(super) fn latent_state(&self, state: StateId) -> LatentState {
        let (state, offset) = self.states.layer(state);
        let rows = state.latents();
        LatentState {
            offset: offset as u64,
            position_bytes: self.states.stride_bytes(state) as u32,
            position_halves: rows.position_halves() as u32,
            group_shift: rows.group_positions.ilog2(),
            ring: rows.ring_rows as u32,
        }
    }

    /// The rows of each call follow those of the last.
    fn rows_of_calls(&self, rows: Rows, calls: usize) -> Address {
        self.rows(Rows { count: rows.count * calls, ..rows })
    }
}
