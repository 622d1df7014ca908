//! Launches attention.

use spillway_ops::{Attention, Fused, KeyValueBits, Norm, Rotation, Rows, Window, batches};

use super::bindings::{self, BLOCK_WIDTH, QUERY_ROWS, SPAN};
use super::code::Kernel;
use super::{FEW_TOKENS, Launcher};
use crate::driver::{Address, Launch};
use crate::state::head_bytes;

/// A decode's blocks come in steps of this many spans, so that its graph changes seldom.
pub(super) const SPAN_STEP: usize = 16;
/// Windows stops a kernel after two seconds, and so may a Linux desktop. A multiprocessor of a GTX
/// 1650 has a peak of 100 billion multiply-adds a second, so this many take it some tenths of one.
const MULTIPROCESSOR_WORK: usize = 1 << 34;

/// Some of a call's tokens, which attend together.
#[derive(Clone, Copy)]
struct Turn {
    cursors: Address,
    calls: usize,
    skipped: usize,
    /// If each span has a block of its own, the most that a call may have.
    spans: Option<usize>,
}

impl Launcher {
    pub fn attend(&mut self, out: Rows, attention: &Attention, batch: Fused) {
        let stored = self.states.layer(attention.state).0.window();
        let (tokens, calls, width) = (out.count, batch.places().count(), stored.head_width);
        let most_spans = match attention.picked {
            Some(picked) => ((picked.groups.width + 1) * picked.group_positions).div_ceil(SPAN),
            None => (stored.positions + tokens - 1).div_ceil(SPAN) + 1,
        };
        let spans = batch.places().map(|place| (place.1 + tokens).div_ceil(SPAN));
        let longest = spans.clone().fold(1, usize::max).min(most_spans);
        // The cursors of a batch leave room for all of each sequence's spans.
        let held_spans = if calls == 1 { longest } else { spans.sum() };
        let token_bytes = held_spans * attention.heads * (width + 2) * 4;
        let fitting = (self.work.end - self.work.partials) / token_bytes;
        let split = tokens <= FEW_TOKENS && fitting >= if attention.causal { 1 } else { tokens };
        let at_once = stored.rows_at_once().min(if split { fitting } else { usize::MAX });
        assert!(attention.causal || tokens <= at_once, "too many rows see each other");
        let multiprocessors = self.queue.stream.card.multiprocessors;
        let affordable = affordable_rows(multiprocessors, longest, attention.heads * width);
        let at_once = if attention.causal { at_once.min(affordable) } else { at_once };
        let turn = Turn {
            cursors: self.point_cursors(batch.places(), tokens),
            calls,
            skipped: 0,
            spans: split.then_some(longest.next_multiple_of(SPAN_STEP).min(most_spans)),
        };
        for some in batches(tokens, at_once) {
            let turn = Turn { skipped: some.start, ..turn };
            self.attend_in_turn(out.slice(some.clone()), &attention.slice(some), turn);
        }
    }

    fn attend_in_turn(&mut self, out: Rows, attention: &Attention, turn: Turn) {
        let (state, offset) = self.states.layer(attention.state);
        let stored @ Window { heads: key_heads, head_width: width, .. } = state.window();
        let (position_bytes, bits) = (self.states.stride_bytes(state), self.footprint.bits);
        let (tokens, heads, picked) = (out.count, attention.heads, attention.picked);
        let rows = |rows: Rows| self.rows(Rows { count: tokens * turn.calls, ..rows });
        let norm = |norm: Option<Norm>| {
            norm.map_or((0, 0.0), |norm| (self.dense.vector(norm.weight), norm.epsilon))
        };
        let ((query_norm, query_epsilon), (key_norm, key_epsilon)) =
            (norm(attention.query_norm), norm(attention.key_norm));
        let biases = attention.biases;
        let arguments = bindings::Attention {
            queries: rows(attention.queries),
            keys: rows(attention.keys),
            values: rows(attention.values),
            angles: rows(attention.angles),
            query_norm,
            key_norm,
            sinks: self.dense.optional(attention.sinks),
            groups: picked.map_or(0, |picked| rows(picked.groups)),
            profiles: self.dense.optional(biases.map(|biases| biases.profiles)),
            profile_weights: biases.map_or(0, |biases| rows(biases.weights)),
            own_sinks: biases.map_or(0, |biases| rows(biases.sinks)),
            rank: biases.map_or(0, |biases| biases.rank() as u32),
            extent: biases.map_or(0, |it| self.dense.vector_floats(it.profiles) / it.rank()) as u32,
            out: rows(out),
            cursors: turn.cursors,
            partials: self.memory.at(self.work.partials),
            state_offset: offset as u64,
            position_bytes: position_bytes as u32,
            tokens: tokens as u32,
            heads: heads as u32,
            key_heads: key_heads as u32,
            width: width as u32,
            gated: attention.gated.into(),
            angle_count: attention.angles.width as u32 / 2,
            adjacent: (attention.rotation == Rotation::Adjacent).into(),
            query_epsilon,
            key_epsilon,
            scale: attention.scale,
            split: turn.spans.is_some().into(),
            ring: stored.ring_positions() as u32,
            window: stored.positions as u32,
            causal: attention.causal.into(),
            group_count: picked.map_or(0, |picked| picked.groups.width as u32),
            group_shift: picked.map_or(0, |picked| picked.group_positions.ilog2()),
            skipped: turn.skipped as u32,
            eight_bits: (bits == KeyValueBits::Eight).into(),
            head_bytes: head_bytes(width, bits) as u32,
        };
        self.launch(Kernel::ROTATE, [tokens, heads + 2 * key_heads, turn.calls], &arguments);

        let tiles = match picked {
            Some(_) => tokens * (heads / key_heads).div_ceil(QUERY_ROWS),
            None => (tokens * heads / key_heads).div_ceil(QUERY_ROWS),
        };
        let blocks =
            [tiles * turn.spans.unwrap_or(1), key_heads * width.div_ceil(BLOCK_WIDTH), turn.calls];
        let (attend, shared_bytes) =
            (self.code.general(Kernel::ATTEND), QUERY_ROWS * (width + 16) * 2);
        self.queue.push(Launch { blocks, shared_bytes, ..attend }, &arguments);
        if turn.spans.is_some() {
            let blocks = [width.div_ceil(64), tokens * heads, turn.calls];
            self.launch(Kernel::MERGE, blocks, &arguments);
        }
    }
}

/// The most rows of queries, of so many floats each, that one launch takes through `spans`.
pub(super) fn affordable_rows(multiprocessors: usize, spans: usize, query_floats: usize) -> usize {
    let row_work = 2 * spans * SPAN * query_floats;
    (multiprocessors * MULTIPROCESSOR_WORK / row_work / QUERY_ROWS).max(1) * QUERY_ROWS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_context_on_a_small_card_takes_several_launches_and_a_short_one_does_not() {
        // Qwen3.6's 16 heads of 256, on a GTX 1650 and on an H100.
        let rows =
            |multiprocessors, positions| affordable_rows(multiprocessors, positions / SPAN, 4096);
        assert_eq!(rows(14, 262_144), 96);
        assert!(rows(14, 16_384) >= 1024 && rows(132, 262_144) >= 1024);
    }
}
