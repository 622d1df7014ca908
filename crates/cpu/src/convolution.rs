//! A dilated convolution. One layer of one family has it, so it is plain code.

use spillway_ops::Convolution;

use crate::grid::Grid;
use crate::kernels::elementwise::activate;
use crate::kernels::simd::Isa;
use crate::pool::Pool;

/// `history` is `[earlier token][channel]`, the oldest first.
pub fn convolve<S: Isa>(
    (isa, pool): (S, &mut Pool),
    operation: &Convolution,
    (weights, history): (&[f32], &mut [f32]),
    (out, input): (&mut [f32], &[f32]),
) {
    if operation.position == 0 {
        history.fill(0.0);
    }
    let (width, taps) = (operation.input.width, weights.len() / operation.input.width);
    pool.for_each_row(Grid::new(out, width), taps * width, |token, out| {
        out.fill(0.0);
        for tap in 0..taps {
            let start = (token + tap * operation.dilation) * width;
            let row = start
                .checked_sub(history.len())
                .map_or_else(|| &history[start..], |at| &input[at..]);
            for ((out, input), weights) in out.iter_mut().zip(row).zip(weights.chunks_exact(taps)) {
                *out += input * weights[tap];
            }
        }
        activate(isa, out, spillway_ops::Activation::Silu, 1.0);
    });
    let input = &input[..input.len() - operation.tentative * width];
    let (new, kept) = (input.len().min(history.len()), history.len().saturating_sub(input.len()));
    history.copy_within(new.., 0);
    history[kept..].copy_from_slice(&input[input.len() - new..]);
}
