//! Launches the gated delta rule.

use spillway_ops::{Fused, GatedDelta, HeadPairing, Rows, State};

use super::Launcher;
use super::bindings::{Activation, CONVOLVED_TOKENS, Delta, OWN_TOKENS, STRIP, THREADS, WARPS};
use super::code::Kernel;

impl Launcher {
    pub fn gated_delta(&mut self, out: Rows, delta: &GatedDelta, batch: Fused) {
        let (State::Delta(heads), offset) = self.states.layer(delta.state) else {
            panic!("the delta rule needs a delta state");
        };
        let (tokens, call_count) = (out.count, batch.places().count());
        let cursors = self.point_cursors(batch.places(), tokens);
        let rows = |rows: Rows| self.rows(Rows { count: tokens * call_count, ..rows });
        let norm_blocks = (tokens * heads.value_heads).div_ceil(WARPS);
        let arguments = Delta {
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
            activation: Activation::from(delta.activation).0 as u16,
            epsilon: delta.norm.epsilon,
            norm_blocks: norm_blocks as u32,
            kept: (tokens - delta.tentative) as u32,
            decay_floor: delta.decay_floor,
        };
        let channel_blocks = heads.channels().div_ceil(THREADS);
        if tokens > OWN_TOKENS {
            let blocks = [channel_blocks, tokens.div_ceil(CONVOLVED_TOKENS), 1];
            self.launch(Kernel::CONVOLVE_DELTA, blocks, &arguments);
        }
        let kernel = match heads.key_width {
            _ if heads.decays_by_channel => Kernel::RECUR_BY_CHANNEL,
            ..=128 => Kernel::RECUR_128,
            _ => Kernel::RECUR_256,
        };
        self.launch(kernel, [heads.value_width / STRIP, heads.value_heads, call_count], &arguments);
        self.launch(
            Kernel::FINISH_DELTA,
            [norm_blocks + channel_blocks, 1, call_count],
            &arguments,
        );
    }
}
