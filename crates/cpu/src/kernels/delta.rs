//! The convolution and the recurrence of a gated delta layer, one head at a time.
//!
//! A value head's matrix is stored as `[values / 16][key][value % 16]`. Its columns are
//! independent, so a strip of 16 stays in the first-level cache for a batch of tokens. In prefill
//! the recurrence is bound by the multipliers, and in decode by reading and writing the matrix.

use std::mem::MaybeUninit;

use super::elementwise::times_sigmoid;
use super::simd::{Isa, Lanes, prefetch};
use crate::grid::Grid;

const STRIP: usize = 16;

/// The widest head, and the longest convolution.
const MOST_WIDTH: usize = 256;
const MOST_TAPS: usize = 8;

/// Keys taken together, each with its own running sum, to cover the latency of the additions.
const CHAINS: usize = 4;

/// Replaces each token's channels with `silu(convolution)`. `weights` is `[channel][tap]`, and
/// `history` is `[earlier token][channel]`, the oldest first. The last `tentative` tokens stay out of it.
pub fn convolve<S: Isa>(
    isa: S,
    channels: &mut Grid,
    weights: &[f32],
    history: &mut [f32],
    tentative: usize,
) {
    #[inline(always)]
    unsafe fn token<L: Lanes>(row: &mut [f32], taps: &[[f32; MOST_WIDTH]], history: *mut f32) {
        let (width, earlier) = (row.len(), taps.len() - 1);
        for start in (0..width).step_by(L::COUNT) {
            let mut input = L::load(row.as_ptr().add(start));
            let mut sum = L::mul(input, L::load(taps[earlier].as_ptr().add(start)));
            for tap in (0..earlier).rev() {
                let kept = history.add(tap * width + start);
                let older = L::load(kept);
                L::store(kept, input);
                sum = L::fma(older, L::load(taps[tap].as_ptr().add(start)), sum);
                input = older;
            }
            L::store(row.as_mut_ptr().add(start), times_sigmoid::<L>(sum, sum));
        }
    }
    let (width, tap_count) = (channels.width(), weights.len() / channels.width());
    assert!(width.is_multiple_of(STRIP) && history.len() == (tap_count - 1) * width);
    let mut taps = [[0.0; MOST_WIDTH]; MOST_TAPS];
    let taps = &mut taps[..tap_count];
    for (channel, weights) in weights.chunks_exact(tap_count).enumerate() {
        taps.iter_mut().zip(weights).for_each(|(tap, &weight)| tap[channel] = weight);
    }
    isa.enter(
        #[inline(always)]
        || {
            let mut spare = [MaybeUninit::uninit(); (MOST_TAPS - 1) * MOST_WIDTH];
            let mut moving = history.as_mut_ptr();
            for row in 0..channels.rows() {
                if row + tentative == channels.rows() {
                    moving = spare[..history.len()].write_copy_of_slice(history).as_mut_ptr();
                }
                // SAFETY: `isa` vouches for the instructions. The width is whole vectors, and
                // indexing `taps` above showed that it fits.
                unsafe { token::<S::Wide>(channels.row(row), taps, moving) };
            }
        },
    );
}

/// What one token brings to one value head. The query and key are copied here because the rows of
/// different tokens are a power of two apart, and would evict each other from the cache.
///
/// `DECAYS` is zero, unless each element of the key has a decay of its own.
pub struct Step<const DECAYS: usize> {
    pub query: [f32; MOST_WIDTH],
    pub key: [f32; MOST_WIDTH],
    pub decay: f32,
    pub beta: f32,
    /// In place of `decay`, which is then one; and the key times those.
    pub decays: [f32; DECAYS],
    pub decayed_key: [f32; DECAYS],
}

impl<const DECAYS: usize> Step<DECAYS> {
    pub const BLANK: Self = Self {
        query: [0.0; MOST_WIDTH],
        key: [0.0; MOST_WIDTH],
        decay: 1.0,
        beta: 0.0,
        decays: [0.0; DECAYS],
        decayed_key: [0.0; DECAYS],
    };
}

/// Runs the steps over a head's matrix. Each row of `values` is replaced with that token's output.
/// The last `tentative` steps write to a spare strip, which never leaves the cache.
pub fn recur<S: Isa, const DECAYS: usize>(
    isa: S,
    matrix: &mut [f32],
    values: &mut Grid,
    steps: &[Step<DECAYS>],
    tentative: usize,
) {
    let key_width = matrix.len() / values.width();
    assert!(values.width().is_multiple_of(STRIP) && values.rows() == steps.len());
    assert!(key_width.is_multiple_of(CHAINS) && key_width <= MOST_WIDTH);
    assert!(DECAYS == 0 || key_width <= DECAYS);
    // The steps share the prefetching of the next strip, so that memory is busy during them all.
    let pace = size_of::<Line>().div_ceil(steps.len());
    let mut spare = MaybeUninit::<[Line; MOST_WIDTH]>::uninit();
    isa.enter(
        #[inline(always)]
        || {
            for (number, strip) in matrix.chunks_exact_mut(key_width * STRIP).enumerate() {
                let mut from = strip.as_mut_ptr();
                let mut ahead = strip.as_ptr_range().end.cast::<u8>();
                for (token, step) in steps.iter().enumerate() {
                    let values = values.row(token)[number * STRIP..][..STRIP].as_mut_ptr();
                    let is_kept = token + tentative < steps.len();
                    let to = if is_kept { from } else { spare.as_mut_ptr().cast() };
                    // SAFETY: `isa` vouches for the instructions, and the sizes were checked above.
                    // The spare strip is read only after a step has written it.
                    unsafe {
                        update::<S::Wide, DECAYS>(
                            [from, to],
                            key_width,
                            values,
                            step,
                            (ahead, pace),
                        )
                    };
                    (from, ahead) = (to, ahead.wrapping_add(key_width * pace));
                }
            }
        },
    );
}

/// One key's floats in a strip.
#[repr(align(64))]
struct Line(#[expect(dead_code)] [f32; STRIP]);

#[inline(always)]
unsafe fn update<L: Lanes, const DECAYS: usize>(
    [strip, to]: [*mut f32; 2],
    key_width: usize,
    values: *mut f32,
    step: &Step<DECAYS>,
    (ahead, pace): (*const u8, usize),
) {
    let (vectors, decay) = (STRIP / L::COUNT, L::splat(step.decay));
    let recalling = if DECAYS == 0 { &step.key[..] } else { &step.decayed_key };
    let mut sums = [[L::splat(0.0); CHAINS]; 2];
    for first in 0..key_width / CHAINS {
        for chain in 0..CHAINS {
            let element = first * CHAINS + chain;
            let key = L::splat(*recalling.get_unchecked(element));
            for vector in 0..vectors {
                let state = L::load(strip.add(element * STRIP + vector * L::COUNT));
                sums[vector][chain] = L::fma(state, key, sums[vector][chain]);
            }
        }
    }
    let mut corrections = [L::splat(0.0); 2];
    for vector in 0..vectors {
        let recalled = L::mul(fold::<L>(sums[vector]), decay);
        let error = L::sub(L::load(values.add(vector * L::COUNT)), recalled);
        corrections[vector] = L::mul(error, L::splat(step.beta));
    }

    let mut sums = [[L::splat(0.0); CHAINS]; 2];
    for first in 0..key_width / CHAINS {
        for chain in 0..CHAINS {
            let element = first * CHAINS + chain;
            prefetch(ahead.wrapping_add(element * pace));
            let key = L::splat(*step.key.get_unchecked(element));
            let query = L::splat(*step.query.get_unchecked(element));
            let decay =
                if DECAYS == 0 { decay } else { L::splat(*step.decays.get_unchecked(element)) };
            for vector in 0..vectors {
                let at = element * STRIP + vector * L::COUNT;
                let state = L::fma(key, corrections[vector], L::mul(L::load(strip.add(at)), decay));
                L::store(to.add(at), state);
                sums[vector][chain] = L::fma(state, query, sums[vector][chain]);
            }
        }
    }
    for vector in 0..vectors {
        L::store(values.add(vector * L::COUNT), fold::<L>(sums[vector]));
    }
}

#[inline(always)]
unsafe fn fold<L: Lanes>([a, b, c, d]: [L::F; CHAINS]) -> L::F {
    L::add(L::add(a, b), L::add(c, d))
}
