//! Launches `convolution.wgsl`.

use spillway_ops::{Convolution, Ending, MOST_TENTATIVE_CALL, Rows, State, batches};

use super::bindings::convolution::Arguments;
use super::{MOST_WORKGROUPS, THREADS};
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

impl Launcher<'_> {
    pub fn convolve(&mut self, out: Rows, convolution: &Convolution) {
        let State::History { rows, width } = self.states.shape(convolution.state) else {
            panic!("a convolution needs a history");
        };
        let state = Some(&self.states.home(convolution.sequence, convolution.state, 0).group);
        let taps = rows / convolution.dilation + 1;
        let token_work = work::FLOAT * width * taps;
        let at_once = self.stream.at_once(token_work, MOST_TENTATIVE_CALL).min(MOST_WORKGROUPS);
        let (scale, adds) = match convolution.ending {
            Ending::Silu => (1.0, false),
            Ending::Residual { scale, adds } => (scale, adds),
        };
        for some in batches(out.count, at_once) {
            let tokens = some.len();
            let address = |rows: Rows| self.arena.address(rows.slice(some.clone()), tokens, width);
            let arguments = Arguments {
                out: address(out),
                input: address(convolution.input),
                width: width as u32,
                tokens: tokens as u32,
                kept: (tokens - convolution.tentative) as u32,
                weights: self.footprint.dense.vector(convolution.weights, width * taps),
                own_weights: self.arena.start(convolution.own_weights.slice(some.clone())),
                groups: (convolution.own_weights.width / taps) as u32,
                residual: u32::from(convolution.ending != Ending::Silu),
                adds: u32::from(adds),
                scale,
                one: 1.0,
                taps: taps as u32,
                dilation: convolution.dilation as u32,
                fresh: u32::from(convolution.position + some.start == 0),
            };
            let grid = [width.div_ceil(THREADS), tokens.div_ceil(rows), 1];
            self.stream.dispatch(Shader::Convolve, state, &arguments, grid, tokens * token_work);
        }
    }
}
