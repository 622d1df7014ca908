//! Attention of one token's query group over one span of one key/value head.
//!
//! A span is 128 positions of `f16`, in tiles 16 elements wide: first the keys as
//! `[positions / 16][element][position % 16]`, then the values as
//! `[elements / 16][position][element % 16]`. Scores and outputs are then the same small product,
//! a few heads of broadcast floats times one tile, with no sum across lanes. The span stays in the
//! processor's cache for the whole group, so decode reads it from memory once.

use super::elementwise::exp;
use super::simd::{Isa, Lanes, prefetch};

/// Spans are aligned to absolute positions and merged in order, in decode as in prefill.
pub const SPAN: usize = 128;
const TILE: usize = 16;

/// The most heads that share a pass over the span.
const MOST_HEADS: usize = 8;

/// Floats after a head's unnormalised output: its largest score, and its sum of weights.
pub const STATISTICS: usize = 2;

/// The 16-bit elements in a span of one head.
pub const fn span_elements(width: usize) -> usize {
    2 * SPAN * width
}

/// Where an element of a position's key lies in its span.
pub fn key_index(width: usize, position: usize, element: usize) -> usize {
    (position / TILE * width + element) * TILE + position % TILE
}

/// Where an element of a position's value lies in its span.
pub fn value_index(width: usize, position: usize, element: usize) -> usize {
    SPAN * width + (element / TILE * SPAN + position) * TILE + element % TILE
}

/// Stores a key and a value at a position within the span.
pub fn remember<S: Isa>(isa: S, span: &mut [u16], position: usize, key: &[f32], value: &[f32]) {
    #[inline(always)]
    unsafe fn to_f16<L: Lanes>(floats: &[f32; TILE]) -> [u16; TILE] {
        let mut halves = [0; TILE];
        for start in (0..TILE).step_by(L::COUNT) {
            L::store_f16(halves.as_mut_ptr().add(start), L::load(floats.as_ptr().add(start)));
        }
        halves
    }
    let width = key.len();
    isa.enter(
        #[inline(always)]
        || {
            for (tile, (key, value)) in
                key.as_chunks().0.iter().zip(value.as_chunks().0).enumerate()
            {
                // SAFETY: `isa` vouches for the instructions, and a tile is whole vectors.
                let (key, value) = unsafe { (to_f16::<S::Wide>(key), to_f16::<S::Wide>(value)) };
                for element in 0..TILE {
                    span[key_index(width, position, tile * TILE + element)] = key[element];
                }
                span[value_index(width, position, tile * TILE)..][..TILE].copy_from_slice(&value);
            }
        },
    );
}

/// Heads of one token, already scaled.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    pub floats: &'a [f32],
    pub heads: usize,
    pub width: usize,
    /// From head to head.
    pub stride: usize,
}

/// Attends over the first `positions` of a span. For each head, `out` gets the weighted sum of the
/// values and then the [`STATISTICS`].
pub fn attend_span<S: Isa>(
    isa: S,
    out: &mut [f32],
    queries: Queries,
    span: &[u16],
    positions: usize,
) {
    let Queries { floats, heads, width, stride } = queries;
    assert!(width.is_multiple_of(TILE) && span.len() == span_elements(width));
    assert!((1..=SPAN).contains(&positions) && out.len() == heads * (width + STATISTICS));
    assert!(floats.len() >= (heads - 1) * stride + width);
    isa.enter(
        #[inline(always)]
        || {
            let mut head = 0;
            while head < heads {
                let out = out[head * (width + STATISTICS)..].as_mut_ptr();
                let some = Queries { floats: &floats[head * stride..], ..queries };
                // SAFETY: `isa` vouches for the instructions, and the sizes were checked above.
                head += unsafe {
                    match heads - head {
                        8.. if S::Wide::COUNT == TILE => {
                            attend::<S::Wide, 8>(out, some, span, positions)
                        }
                        4.. => attend::<S::Wide, 4>(out, some, span, positions),
                        2.. => attend::<S::Wide, 2>(out, some, span, positions),
                        _ => attend::<S::Wide, 1>(out, some, span, positions),
                    }
                };
            }
        },
    );
}

/// Attends with the first `H` heads, and returns `H`.
#[inline(always)]
unsafe fn attend<L: Lanes, const H: usize>(
    out: *mut f32,
    queries: Queries,
    span: &[u16],
    positions: usize,
) -> usize {
    let (width, out_stride) = (queries.width, queries.width + STATISTICS);
    let mut scores = [[0.0; SPAN]; MOST_HEADS];
    let padded = positions.next_multiple_of(TILE);
    for start in (0..padded).step_by(TILE) {
        let keys = span.as_ptr().add(key_index(width, start, 0));
        let to = scores.as_mut_ptr().cast::<f32>().add(start);
        tile_product::<L, H>((to, SPAN), (queries.floats.as_ptr(), queries.stride), keys, width);
    }
    for head in 0..H {
        scores[head][positions..padded].fill(f32::NEG_INFINITY);
        let statistics = exponentiate::<L>(&mut scores[head][..padded]);
        out.add(head * out_stride + width).cast::<[f32; STATISTICS]>().write(statistics);
    }
    for start in (0..width).step_by(TILE) {
        let values = span.as_ptr().add(value_index(width, 0, start));
        let weights = (scores.as_ptr().cast(), SPAN);
        tile_product::<L, H>((out.add(start), out_stride), weights, values, positions);
    }
    H
}

/// `out[head][..16] = Σ left[head][step] * tile[step][..16]`. Each pointer has its stride.
#[inline(always)]
unsafe fn tile_product<L: Lanes, const H: usize>(
    (out, out_stride): (*mut f32, usize),
    (left, left_stride): (*const f32, usize),
    tile: *const u16,
    steps: usize,
) {
    /// The tiles lie in the order of their use, so the stream can be fetched this far ahead.
    const AHEAD_ELEMENTS: usize = 1024;
    let vectors = TILE / L::COUNT;
    let mut sums = [[L::splat(0.0); 2]; H];
    for step in 0..steps {
        prefetch(tile.wrapping_add(step * TILE + AHEAD_ELEMENTS).cast());
        let mut right = [L::splat(0.0); 2];
        for vector in 0..vectors {
            right[vector] = L::load_f16(tile.add(step * TILE + vector * L::COUNT));
        }
        for head in 0..H {
            let left = L::splat(*left.add(head * left_stride + step));
            for vector in 0..vectors {
                sums[head][vector] = L::fma(left, right[vector], sums[head][vector]);
            }
        }
    }
    for head in 0..H {
        for vector in 0..vectors {
            L::store(out.add(head * out_stride + vector * L::COUNT), sums[head][vector]);
        }
    }
}

/// Replaces each score with `exp(score - largest)`. Returns the largest score and the new sum.
#[inline(always)]
unsafe fn exponentiate<L: Lanes>(scores: &mut [f32]) -> [f32; STATISTICS] {
    let mut largest = L::splat(f32::MIN);
    for vector in scores.chunks_exact(L::COUNT) {
        largest = L::max(largest, L::load(vector.as_ptr()));
    }
    let (largest, mut sums) = (L::largest(largest), L::splat(0.0));
    for vector in scores.chunks_exact_mut(L::COUNT) {
        let weights = exp::<L>(L::sub(L::load(vector.as_ptr()), L::splat(largest)));
        L::store(vector.as_mut_ptr(), weights);
        sums = L::add(sums, weights);
    }
    [largest, L::sum(sums)]
}
