//! A segment of a vector of rows, decoded, a row to a lane. The card adds a segment's runs in order,
//! and a decoder gives them in any.

use spillway_cpu::parts::{Blocks, Decoder, Header, Lanes, Scales, Shape, Shuffles};

use crate::form::Form;
use crate::input::RUN;

/// One run of a panel.
pub struct Piece<N: Lanes> {
    pub words: [N::I; RUN / 4],
    /// The second is that of the run's second half, if it has one, or else of the minimums.
    pub scales: [N::F; 2],
    pub offset: N::F,
    /// Those of the two halves.
    pub minimums: N::I,
}

/// Decodes the next `runs` runs, which are whole blocks.
#[inline(always)]
pub unsafe fn decode<N: Shuffles, B: Decoder>(
    panel: *mut Piece<N>,
    runs: usize,
    form: Form,
    (blocks, scales): (&mut Blocks, &mut Scales<N>),
) {
    let block_runs = B::Shape::WEIGHTS / RUN;
    let mut next = *blocks;
    for block in 0..runs / block_runs {
        let (pieces, header) = (panel.add(block * block_runs), B::header(&next, scales));
        B::quants::<N>(
            &next,
            #[inline(always)]
            |half, words| {
                for word in 0..4 {
                    (*pieces.add(half / 2)).words[half % 2 * 4 + word] = words[word];
                }
            },
        );
        let has_minimums = B::Shape::GROUPS == 16 && B::Shape::BITS == 4 && form == Form::Minimums;
        for run in 0..block_runs {
            if has_minimums {
                put_minimums::<N, B::Shape>(pieces.add(run), &header, run);
            } else {
                put_scales::<N, B::Shape>(pieces.add(run), &header, run, form);
            }
        }
        next.advance::<B>();
    }
    blocks.planes = next.planes;
    if B::Shape::GROUPS == 8 && matches!(form, Form::Doubled(_)) {
        for run in 0..runs {
            let piece = panel.add(run);
            for word in 0..RUN / 4 {
                (*piece).words[word] = N::shift_left((*piece).words[word], 1);
            }
            (*piece).scales[0] = N::mul((*piece).scales[0], N::splat(0.5));
        }
    }
}

/// One signed half of each lane.
#[inline(always)]
unsafe fn half_of<N: Lanes>(pairs: N::I, half: usize) -> N::I {
    N::pair_dot(N::splat_int(0), pairs, N::splat_int(1 << (16 * half)))
}

/// Every product here is exact.
#[inline(always)]
unsafe fn put_scales<N: Shuffles, B: Shape>(
    piece: *mut Piece<N>,
    header: &Header<N>,
    run: usize,
    form: Form,
) {
    if B::GROUPS == 1 {
        ((*piece).scales[0], (*piece).offset) = (header.scale, header.offset);
        return;
    }
    let groups = RUN / B::GROUP;
    for half in 0..groups {
        let multiplier = header.multiplier::<B>(groups * run + half);
        let multiplier = if B::FLOAT_ZERO.is_some() {
            // The decoder reads E4M3's NaN as the largest number, which alone overflows here.
            let large = N::mul(N::as_float(multiplier), N::splat(1.9e38));
            N::add(N::as_float(multiplier), N::mul(large, N::splat(0.0)))
        } else {
            N::to_float(half_of::<N>(multiplier, 0))
        };
        (*piece).scales[half] = N::mul(header.scale, multiplier);
    }
    if groups == 1 && form == Form::Offset {
        let minimum = half_of::<N>(header.minimums(run / 2), run % 2);
        (*piece).offset = N::mul(header.offset, N::to_float(minimum));
    }
}

#[inline(always)]
unsafe fn put_minimums<N: Shuffles, B: Shape>(
    piece: *mut Piece<N>,
    header: &Header<N>,
    run: usize,
) {
    ((*piece).scales, (*piece).minimums) = ([header.scale, header.offset], header.minimums(run));
    for word in 0..RUN / 4 {
        let (quants, multiplier) =
            ((*piece).words[word], header.multiplier::<B>(2 * run + word / 4));
        // Two bytes at a time, neither of which overflows.
        let high = N::pair_dot(N::splat_int(0), quants, N::and(multiplier, 0xffff_0000));
        (*piece).words[word] =
            N::pair_dot(N::shift_left(high, 16), quants, N::and(multiplier, 0xffff));
    }
}
