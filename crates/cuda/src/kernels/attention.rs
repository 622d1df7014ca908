//! Launches attention.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Attention, Norm, Rotation, Rows, State};

use super::Launcher;
use super::code::Kernel;
use crate::driver::{Address, Launch};
use crate::fusion::Calls;

pub const SPAN: usize = 128;
const QUERY_ROWS: usize = 32;
const BLOCK_WIDTH: usize = 256;
/// A decode's blocks come in steps of this many spans, so that its graph changes seldom.
const SPAN_STEP: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    queries: Address,
    keys: Address,
    values: Address,
    angles: Address,
    query_norm: Address,
    key_norm: Address,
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
}

impl Launcher {
    pub fn attend(&mut self, out: Rows, attention: &Attention, calls: &Calls) {
        let (State::KeyValues { heads: key_heads, head_width: width }, offset) =
            self.states.layer(attention.state)
        else {
            panic!("attention needs keys and values");
        };
        let (tokens, heads, call_count) = (out.count, attention.heads, calls.places().len());
        let spans = calls.places().iter().map(|place| place.1 / SPAN + 1);
        let partial_bytes = spans.clone().sum::<usize>() * heads * (width + 2) * 4;
        let split = tokens == 1 && partial_bytes <= self.work.end - self.work.partials;
        let cursors = self.point_cursors(calls, tokens);
        let rows = |rows: Rows| self.rows(Rows { count: tokens * call_count, ..rows });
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
            out: rows(out),
            cursors,
            partials: self.memory.at(self.work.partials),
            state_offset: offset as u64,
            position_bytes: self.states.position_bytes as u32,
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
            split: split.into(),
        };
        let rotate = self.shape(Kernel::Rotate, [tokens, heads + 2 * key_heads, call_count]);
        self.queue.push(Launch { threads: 128, ..rotate }, &arguments);

        let span_blocks =
            if split { spans.fold(1, usize::max).next_multiple_of(SPAN_STEP) } else { 1 };
        let tiles = (tokens * heads / key_heads).div_ceil(QUERY_ROWS);
        let attend = self.shape(
            Kernel::Attend,
            [tiles * span_blocks, key_heads * width.div_ceil(BLOCK_WIDTH), call_count],
        );
        self.queue
            .push(Launch { shared_bytes: QUERY_ROWS * (width + 16) * 2, ..attend }, &arguments);
        if split {
            let merge = self.shape(Kernel::Merge, [width.div_ceil(64), heads, call_count]);
            self.queue.push(Launch { threads: 64, ..merge }, &arguments);
        }
    }
}
