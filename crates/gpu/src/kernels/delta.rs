//! Launches `delta.wgsl`.

use spillway_ops::{
    Activation, DeltaHeads, GatedDelta, HeadPairing, MOST_TENTATIVE_CALL, Rows, State, batches,
};

use super::bindings::delta::{Arguments, COLUMNS};
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

/// Drivers end a thread that runs too long; lavapipe does after 65,535 turns of its loops.
const MOST_SERIAL_TOKENS: usize = 1024;

impl Launcher<'_> {
    pub fn gated_delta(&mut self, out: Rows, delta: &GatedDelta) {
        let State::Delta(heads) = self.states.shape(delta.state) else {
            panic!("the delta rule needs a delta state");
        };
        let DeltaHeads { value_heads, value_width, taps, .. } = heads;
        let state = Some(&self.states.home(delta.sequence, delta.state, 0).group);
        let dense = &self.footprint.dense;
        let token_work = work::DELTA * heads.matrix_floats();
        let at_once = self.stream.at_once(token_work, MOST_TENTATIVE_CALL).min(MOST_SERIAL_TOKENS);
        for some in batches(out.count, at_once) {
            let tokens = some.len();
            let address =
                |rows: Rows, width| self.arena.address(rows.slice(some.clone()), tokens, width);
            let arguments = Arguments {
                out: address(out, value_heads * value_width),
                mixed: address(delta.mixed, heads.channels()),
                gate: address(delta.gate, value_heads * value_width),
                alpha: address(delta.alpha, heads.decays()),
                beta: address(delta.beta, value_heads),
                convolution: dense.vector(delta.convolution, heads.channels() * taps),
                decay_rate: dense.vector(delta.decay_rate, value_heads),
                decay_bias: dense.vector(delta.decay_bias, heads.decays()),
                decay_floor: delta.decay_floor,
                norm: dense.vector(delta.norm.weight, value_width),
                epsilon: delta.norm.epsilon,
                tokens: tokens as u32,
                kept: (tokens - delta.tentative) as u32,
                fresh: u32::from(delta.position + some.start == 0),
                tiled: u32::from(delta.pairing == HeadPairing::Tiled),
                silu: u32::from(delta.activation == Activation::Silu),
            };
            let around = work::FLOAT * heads.channels();
            for (shader, grid, work) in [
                (Shader::Recur(heads), [value_width.div_ceil(COLUMNS), value_heads, 1], token_work),
                (Shader::Finish(heads), [value_heads, tokens, 1], around),
            ] {
                self.stream.dispatch(shader, state, &arguments, grid, tokens * work);
            }
        }
    }
}
