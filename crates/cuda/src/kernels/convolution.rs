//! Launches the short convolution.

use spillway_ops::{Convolution, Ending, Fused, Rows, State};

use super::Launcher;
use super::bindings::{self, THREADS};
use super::code::Kernel;

impl Launcher {
    pub fn convolve(&mut self, out: Rows, convolution: &Convolution, batch: Fused) {
        let Convolution { input, own_weights, ending, dilation, tentative, .. } = *convolution;
        let (State::History { rows, width }, offset) = self.states.layer(convolution.state) else {
            panic!("a convolution needs a history");
        };
        assert_eq!((input.count, input.width, out.width), (out.count, width, width));
        let (tokens, calls, taps) = (out.count, batch.places().count(), rows / dilation + 1);
        let (scale, adds) = match ending {
            Ending::Silu => (1.0, false),
            Ending::Residual { scale, adds } => (scale, adds),
        };
        let [input, own_weights_start, out] =
            [input, own_weights, out].map(|rows| self.rows(Rows { count: tokens * calls, ..rows }));
        let arguments = bindings::Convolution {
            input,
            weights: self.dense.vector(convolution.weights),
            own_weights: own_weights_start,
            out,
            cursors: self.point_cursors(batch.places(), tokens),
            state_offset: offset as u64,
            tokens: tokens as u32,
            channels: width as u32,
            taps: taps as u32,
            dilation: dilation as u32,
            groups: (own_weights.width / taps) as u32,
            unused: 0,
            kept: (tokens - tentative) as u32,
            residual: (ending != Ending::Silu).into(),
            adds: adds.into(),
            scale,
        };
        let blocks = [width.div_ceil(THREADS), tokens.div_ceil(rows), calls];
        self.launch(Kernel::CONVOLVE, blocks, &arguments);
    }
}
