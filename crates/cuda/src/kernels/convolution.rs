//! Launches the dilated convolution.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Convolution, Rows, State};

use super::code::Kernel;
use super::{Launcher, THREADS};
use crate::driver::Address;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    input: Address,
    weights: Address,
    out: Address,
    cursor: Address,
    state_offset: u64,
    tokens: u32,
    channels: u32,
    taps: u32,
    dilation: u32,
    kept: u64,
}

impl Launcher {
    pub fn convolve(&mut self, out: Rows, convolution: &Convolution) {
        let Convolution { input, weights, dilation, state, sequence, position, tentative } =
            *convolution;
        let (State::History { rows, width }, offset) = self.states.layer(state) else {
            panic!("a convolution needs a history");
        };
        assert_eq!((input.count, input.width, out.width), (out.count, width, width));
        let arguments = Arguments {
            input: self.rows(input),
            weights: self.dense.vector(weights),
            out: self.rows(out),
            cursor: self.point_cursors([(sequence, position)], out.count),
            state_offset: offset as u64,
            tokens: out.count as u32,
            channels: width as u32,
            taps: (rows / dilation + 1) as u32,
            dilation: dilation as u32,
            kept: (out.count - tentative) as u64,
        };
        self.launch(Kernel::Convolve, [out.floats().len().div_ceil(THREADS), 1, 1], &arguments);
        self.launch(Kernel::MoveHistory, [width.div_ceil(THREADS), 1, 1], &arguments);
    }
}
