//! Launches the gated delta rule.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Fused, GatedDelta, HeadPairing, Rows, State};

use super::code::Kernel;
use super::mirrors::Activation;
use super::{Launcher, THREADS, WARPS};
use crate::driver::{Address, Launch};

pub const STRIP: usize = 16;
pub const CONVOLVED_TOKENS: usize = 8;
pub const OWN_TOKENS: usize = 5;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    mixed: Address,
    gate: Address,
    alpha: Address,
    beta: Address,
    convolution: Address,
    decay_rate: Address,
    decay_bias: Address,
    norm: Address,
    convolved: Address,
    out: Address,
    cursors: Address,
    state_offset: u64,
    tokens: u32,
    key_heads: u32,
    value_heads: u32,
    key_width: u32,
    value_width: u32,
    taps: u32,
    channels: u32,
    tiled: u16,
    activation: u16,
    epsilon: f32,
    norm_blocks: u32,
    kept: u64,
}

impl Launcher {
    pub fn gated_delta(&mut self, out: Rows, delta: &GatedDelta, batch: Fused) {
        let (State::Delta(heads), offset) = self.states.layer(delta.state) else {
            panic!("the delta rule needs a delta state");
        };
        let (tokens, call_count) = (out.count, batch.places().count());
        let cursors = self.point_cursors(batch.places(), tokens);
        let rows = |rows: Rows| self.rows(Rows { count: tokens * call_count, ..rows });
        let norm_blocks = (tokens * heads.value_heads).div_ceil(WARPS);
        let arguments = Arguments {
            mixed: rows(delta.mixed),
            gate: rows(delta.gate),
            alpha: rows(delta.alpha),
            beta: rows(delta.beta),
            convolution: self.dense.vector(delta.convolution),
            decay_rate: self.dense.vector(delta.decay_rate),
            decay_bias: self.dense.vector(delta.decay_bias),
            norm: self.dense.vector(delta.norm.weight),
            convolved: self.memory.at(self.work.buffers),
            out: rows(out),
            cursors,
            state_offset: offset as u64,
            tokens: tokens as u32,
            key_heads: heads.key_heads as u32,
            value_heads: heads.value_heads as u32,
            key_width: heads.key_width as u32,
            value_width: heads.value_width as u32,
            taps: heads.taps as u32,
            channels: heads.channels() as u32,
            tiled: (delta.pairing == HeadPairing::Tiled).into(),
            activation: Activation::from(delta.activation) as u16,
            epsilon: delta.norm.epsilon,
            norm_blocks: norm_blocks as u32,
            kept: (tokens - delta.tentative) as u64,
        };
        let channel_blocks = heads.channels().div_ceil(THREADS);
        if tokens > OWN_TOKENS {
            self.launch(
                Kernel::ConvolveDelta,
                [channel_blocks, tokens.div_ceil(CONVOLVED_TOKENS), 1],
                &arguments,
            );
        }
        let kernel = if heads.key_width <= 128 { Kernel::Recur128 } else { Kernel::Recur256 };
        let recur = self.shape(kernel, [heads.value_width / STRIP, heads.value_heads, call_count]);
        self.queue.push(Launch { threads: 8 * STRIP, ..recur }, &arguments);
        self.launch(Kernel::FinishDelta, [norm_blocks + channel_blocks, 1, call_count], &arguments);
    }
}
