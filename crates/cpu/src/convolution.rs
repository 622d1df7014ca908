//! A short convolution of each channel by itself. The compiler makes vectors of its loops.

use spillway_ops::{Activation, Convolution, Ending};

use crate::grid::Grid;
use crate::kernels::elementwise::{PIECE, activate};
use crate::kernels::simd::Isa;
use crate::pool::Pool;

/// `history` is `[earlier token][channel]`, the oldest first.
pub fn convolve<S: Isa>(
    (isa, pool): (S, &mut Pool),
    operation: &Convolution,
    (weights, history): (&[f32], &mut [f32]),
    (out, input, own_weights): (&mut [f32], &[f32], &[f32]),
) {
    if operation.position == 0 {
        history.fill(0.0);
    }
    let (width, taps) = (operation.input.width, weights.len() / operation.input.width);
    let groups = (operation.own_weights.width / taps).max(1);
    // The sums of a piece of a group's channels, from `first` on.
    let finish_piece = |token: usize, first: usize, out: &mut [f32]| {
        let sums = &mut [0.0; PIECE][..out.len()];
        let own = own_weights.chunks_exact(taps).nth(token * groups + first / (width / groups));
        isa.enter(
            #[inline(always)]
            || {
                for tap in 0..taps {
                    let start = (token + tap * operation.dilation) * width + first;
                    let row = match start.checked_sub(history.len()) {
                        Some(start) => &input[start..],
                        None => &history[start..],
                    };
                    let own = own.map_or(0.0, |own| own[taps - 1 - tap]);
                    let terms = row.iter().zip(&weights[tap * width + first..]);
                    for (sum, (input, weight)) in sums.iter_mut().zip(terms) {
                        *sum += input * (weight + own);
                    }
                }
                let Ending::Residual { scale, adds } = operation.ending else {
                    out.copy_from_slice(sums);
                    return activate(isa, out, Activation::Silu, 1.0);
                };
                let terms = sums.iter().zip(&input[token * width + first..]);
                for (out, (sum, input)) in out.iter_mut().zip(terms) {
                    *out = scale * (sum + input) + if adds { *out } else { 0.0 };
                }
            },
        );
    };
    pool.for_each_row(Grid::new(out, width), taps * width, |token, out| {
        let mut first = 0;
        for piece in out.chunks_mut(width / groups).flat_map(|group| group.chunks_mut(PIECE)) {
            finish_piece(token, first, piece);
            first += piece.len();
        }
    });
    let input = &input[..input.len() - operation.tentative * width];
    let (new, kept) = (input.len().min(history.len()), history.len().saturating_sub(input.len()));
    history.copy_within(new.., 0);
    history[kept..].copy_from_slice(&input[input.len() - new..]);
}
