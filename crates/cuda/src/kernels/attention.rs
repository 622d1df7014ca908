//! Launches attention.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Attention, Fused, Norm, Rotation, Rows, State};

use super::code::Kernel;
use super::{FEW_TOKENS, Launcher};
use crate::driver::{Address, Launch};

pub const SPAN: usize = 128;
pub const QUERY_ROWS: usize = 32;
pub const BLOCK_WIDTH: usize = 256;
/// A decode's blocks come in steps of this many spans, so that its graph changes seldom.
const SPAN_STEP: usize = 16;
/// Windows stops a kernel after two seconds, and so may a Linux desktop. A multiprocessor of a GTX
/// 1650 has a peak of 100 billion multiply-adds a second, so this many take it some tenths of one.
const MULTIPROCESSOR_WORK: usize = 1 << 34;
/// More positions than any context has.
const UNLIMITED: usize = 1 << 30;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    queries: Address,
    keys: Address,
    values: Address,
    angles: Address,
    query_norm: Address,
    key_norm: Address,
    sinks: Address,
    groups: Address,
    out: Address,
    cursors: Address,
    partials: Address,
    state_offset: u64,
    position_bytes: u32,
    tokens: u32,
    heads: u32,
    key_heads: u32,
    width: u32,
    gated: u32,
    angle_count: u32,
    adjacent: u32,
    query_epsilon: f32,
    key_epsilon: f32,
    scale: f32,
    split: u32,
    ring: u32,
    window: u32,
    causal: u32,
    group_count: u32,
    group_shift: u32,
    skipped: u32,
}

/// Where a layer has its keys and values, and how many of them a token sees.
#[derive(Clone, Copy)]
struct Stored {
    heads: usize,
    width: usize,
    offset: usize,
    position_bytes: usize,
    ring: usize,
    window: usize,
    /// How many rows can be stored before the first of them has attended.
    rows_at_once: usize,
}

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
        let (stored, tokens, calls) = (self.stored(attention), out.count, batch.places().count());
        let most_spans = match attention.picked {
            Some(picked) => ((picked.groups.width + 1) * picked.group_positions).div_ceil(SPAN),
            None => (stored.window + tokens - 1).div_ceil(SPAN) + 1,
        };
        let spans = batch.places().map(|place| (place.1 + tokens).div_ceil(SPAN));
        let longest = spans.clone().fold(1, usize::max).min(most_spans);
        // The cursors of a batch leave room for all of each sequence's spans.
        let held_spans = if calls == 1 { longest } else { spans.sum() };
        let token_bytes = held_spans * attention.heads * (stored.width + 2) * 4;
        let fitting = (self.work.end - self.work.partials) / token_bytes;
        let split = tokens <= FEW_TOKENS && fitting >= if attention.causal { 1 } else { tokens };
        let at_once = if split { fitting.min(stored.rows_at_once) } else { stored.rows_at_once };
        assert!(attention.causal || tokens <= at_once, "too many rows see each other");
        let multiprocessors = self.queue.stream.card.multiprocessors;
        let affordable = affordable_rows(multiprocessors, longest, attention.heads * stored.width);
        let at_once = if attention.causal { at_once.min(affordable) } else { at_once };
        let turn = Turn {
            cursors: self.point_cursors(batch.places(), tokens),
            calls,
            skipped: 0,
            spans: split.then_some(longest.next_multiple_of(SPAN_STEP).min(most_spans)),
        };
        for skipped in (0..tokens).step_by(at_once) {
            let some = skipped..tokens.min(skipped + at_once);
            let (out, attention) = (out.slice(some.clone()), attention.slice(some));
            self.attend_in_turn(out, &attention, stored, Turn { skipped, ..turn });
        }
    }

    fn stored(&self, attention: &Attention) -> Stored {
        let (state, offset) = self.states.layer(attention.state);
        match state {
            State::KeyValues { heads, head_width } => Stored {
                heads,
                width: head_width,
                offset,
                position_bytes: self.states.position_bytes,
                ring: UNLIMITED,
                window: UNLIMITED,
                rows_at_once: UNLIMITED,
            },
            State::Window(window) => Stored {
                heads: window.heads,
                width: window.head_width,
                offset,
                position_bytes: state.bytes(0) / window.ring_positions(),
                ring: window.ring_positions(),
                window: window.positions,
                rows_at_once: window.rows_at_once(),
            },
            _ => panic!("attention needs keys and values"),
        }
    }

    fn attend_in_turn(&mut self, out: Rows, attention: &Attention, stored: Stored, turn: Turn) {
        let Stored { heads: key_heads, width, .. } = stored;
        let (tokens, heads, picked) = (out.count, attention.heads, attention.picked);
        let rows = |rows: Rows| self.rows(Rows { count: tokens * turn.calls, ..rows });
        let norm = |norm: Option<Norm>| {
            norm.map_or((0, 0.0), |norm| (self.dense.vector(norm.weight), norm.epsilon))
        };
        let ((query_norm, query_epsilon), (key_norm, key_epsilon)) =
            (norm(attention.query_norm), norm(attention.key_norm));
        let arguments = Arguments {
            queries: rows(attention.queries),
            keys: rows(attention.keys),
            values: rows(attention.values),
            angles: rows(attention.angles),
            query_norm,
            key_norm,
            sinks: attention.sinks.map_or(0, |sinks| self.dense.vector(sinks)),
            groups: picked.map_or(0, |picked| rows(picked.groups)),
            out: rows(out),
            cursors: turn.cursors,
            partials: self.memory.at(self.work.partials),
            state_offset: stored.offset as u64,
            position_bytes: stored.position_bytes as u32,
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
            ring: stored.ring as u32,
            window: stored.window as u32,
            causal: attention.causal.into(),
            group_count: picked.map_or(0, |picked| picked.groups.width as u32),
            group_shift: picked.map_or(0, |picked| picked.group_positions.ilog2()),
            skipped: turn.skipped as u32,
        };
        let rotate = self.shape(Kernel::Rotate, [tokens, heads + 2 * key_heads, turn.calls]);
        self.queue.push(Launch { threads: 128, ..rotate }, &arguments);

        let tiles = match picked {
            Some(_) => tokens * (heads / key_heads).div_ceil(QUERY_ROWS),
            None => (tokens * heads / key_heads).div_ceil(QUERY_ROWS),
        };
        let blocks =
            [tiles * turn.spans.unwrap_or(1), key_heads * width.div_ceil(BLOCK_WIDTH), turn.calls];
        let attend = self.shape(Kernel::Attend, blocks);
        self.queue
            .push(Launch { shared_bytes: QUERY_ROWS * (width + 16) * 2, ..attend }, &arguments);
        if turn.spans.is_some() {
            let merge = self.shape(Kernel::Merge, [width.div_ceil(64), tokens * heads, turn.calls]);
            self.queue.push(Launch { threads: 64, ..merge }, &arguments);
        }
    }
}

/// The most rows of queries, of so many floats each, that one launch takes through `spans`.
fn affordable_rows(multiprocessors: usize, spans: usize, query_floats: usize) -> usize {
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
