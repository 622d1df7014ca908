//! Launches `convolution.wgsl`.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Convolution, MOST_TENTATIVE_CALL, Rows, State};

use super::THREADS;
use super::delta::MOST_SERIAL_TOKENS;
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    out: u32,
    input: u32,
    width: u32,
    tokens: u32,
    kept: u32,
    weights: u32,
    taps: u32,
    dilation: u32,
    fresh: u32,
}

impl Launcher<'_> {
    pub fn convolve(&mut self, out: Rows, convolution: &Convolution) {
        let State::History { rows, width } = self.states.shape(convolution.state) else {
            panic!("a convolution needs a history");
        };
        let state = Some(&self.states.home(convolution.sequence, convolution.state, 0).group);
        let taps = rows / convolution.dilation + 1;
        let token_work = work::FLOAT * width * taps;
        let at_once = self.stream.at_once(token_work, MOST_TENTATIVE_CALL).min(MOST_SERIAL_TOKENS);
        for first in (0..out.count).step_by(at_once) {
            let tokens = at_once.min(out.count - first);
            let address =
                |rows: Rows| self.arena.address(rows.slice(first..first + tokens), tokens, width);
            let arguments = Arguments {
                out: address(out),
                input: address(convolution.input),
                width: width as u32,
                tokens: tokens as u32,
                kept: (tokens - convolution.tentative) as u32,
                weights: self.footprint.dense.vector(convolution.weights, width * taps),
                taps: taps as u32,
                dilation: convolution.dilation as u32,
                fresh: u32::from(convolution.position + first == 0),
            };
            let grid = [width.div_ceil(THREADS), 1, 1];
            self.stream.dispatch(Shader::Convolve, state, &arguments, grid, tokens * token_work);
        }
    }
}
