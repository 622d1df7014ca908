//! Launches the dilated convolution.

use spillway_ops::{Convolution, Rows, State};

use super::Launcher;
use super::bindings::{self, THREADS};
use super::code::Kernel;

impl Launcher {
    pub fn convolve(&mut self, out: Rows, convolution: &Convolution) {
        let Convolution { input, weights, dilation, state, sequence, position, tentative } =
            *convolution;
        let (State::History { rows, width }, offset) = self.states.layer(state) else {
            panic!("a convolution needs a history");
        };
        assert_eq!((input.count, input.width, out.width), (out.count, width, width));
        let arguments = bindings::Convolution {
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
        self.launch(Kernel::CONVOLVE, [out.floats().len().div_ceil(THREADS), 1, 1], &arguments);
        self.launch(Kernel::MOVE_HISTORY, [width.div_ceil(THREADS), 1, 1], &arguments);
    }
}
