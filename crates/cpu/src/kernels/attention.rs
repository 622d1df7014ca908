//! Attention of one token's query group over one span of one key/value head.
//!
//! A span is 128 positions of `f16`, in tiles 16 elements wide: first the keys as
//! `[positions / 16][element][position % 16]`, then the values as
//! `[elements / 16][position][element % 16]`. Scores and outputs are then the same small product,
//! a few heads of broadcast floats times two vectors, with no sum across lanes. The span stays in the
//! processor's cache for the whole group, so decode reads it from memory once.
//!
//! At eight bits the elements are signed bytes. They are followed by an `f32` scale for each key, and
//! then one for each value, which multiply the scores and the weights.

use std::ops::Range;

use spillway_ops::KeyValueBits;

use super::elementwise::exp;
use super::simd::{Isa, Lanes, prefetch};

/// Spans are aligned to absolute positions and merged in order, in decode as in prefill.
pub const SPAN: usize = 128;
const TILE: usize = 16;

/// The most heads that share a pass over the span.
const MOST_HEADS: usize = 8;

/// Floats after a head's unnormalised output: its largest score, and its sum of weights.
pub const STATISTICS: usize = 2;

/// The 16-bit words in a span of one head.
pub const fn span_words(width: usize, bits: KeyValueBits) -> usize {
    match bits {
        KeyValueBits::Sixteen => 2 * SPAN * width,
        KeyValueBits::Eight => SPAN * (width + 4),
    }
}

/// The first byte of a position's key's scale, and of its value's.
pub fn scale_offsets(width: usize, position: usize) -> [usize; 2] {
    [position, SPAN + position].map(|number| 2 * SPAN * width + 4 * number)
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

/// The same at eight bits.
pub fn remember_bytes(span: &mut [u8], position: usize, key: &[f32], value: &[f32]) {
    let width = key.len();
    let mut put = |floats: &[f32], index: fn(usize, usize, usize) -> usize, offset: usize| {
        // A NaN has to reach the scale, since no byte can carry it.
        let larger =
            |largest: f32, x: &f32| if x.abs() > largest || x.is_nan() { x.abs() } else { largest };
        let scale = floats.iter().fold(0.0, larger) / 127.0;
        for (element, float) in floats.iter().enumerate() {
            span[index(width, position, element)] = ((float / scale).round() as i8).cast_unsigned();
        }
        span[offset..offset + 4].copy_from_slice(&scale.to_ne_bytes());
    };
    let offsets = scale_offsets(width, position);
    put(key, key_index, offsets[0]);
    put(value, value_index, offsets[1]);
}

/// Copies a run of `count` positions from one span to another. Both places are multiples of
/// `count`, which is a power of two from 2 to 16.
pub fn copy_positions(
    (to_span, to): (&mut [u16], usize),
    (from_span, from): (&[u16], usize),
    count: usize,
    (width, bits): (usize, KeyValueBits),
) {
    /// Every `stride`th run of `N` bytes, `runs` times.
    fn copy<const N: usize>(to: &mut [u8], from: &[u8], stride: usize, runs: usize) {
        (0..runs)
            .for_each(|run| to[run * stride..][..N].copy_from_slice(&from[run * stride..][..N]));
    }
    let (to_span, from_span): (&mut [u8], &[u8]) =
        (bytemuck::cast_slice_mut(to_span), bytemuck::cast_slice(from_span));
    let bytes = if bits == KeyValueBits::Eight { 1 } else { 2 };
    let copy_keys = [copy::<2>, copy::<4>, copy::<8>, copy::<16>, copy::<32>]
        [(count * bytes).ilog2() as usize - 1];
    let [to_keys, from_keys] = [to, from].map(|position| bytes * key_index(width, position, 0));
    copy_keys(&mut to_span[to_keys..], &from_span[from_keys..], bytes * TILE, width);
    let mut copy_run = |[to, from]: [usize; 2], length: usize| {
        to_span[to..][..length].copy_from_slice(&from_span[from..][..length]);
    };
    for element in (0..width).step_by(TILE) {
        copy_run(
            [to, from].map(|at| bytes * value_index(width, at, element)),
            bytes * count * TILE,
        );
    }
    if bits == KeyValueBits::Eight {
        (0..2).for_each(|kind| {
            copy_run([to, from].map(|at| scale_offsets(width, at)[kind]), 4 * count)
        });
    }
}

/// Heads of one token, already scaled.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    pub floats: &'a [f32],
    pub heads: usize,
    pub width: usize,
    /// From head to head.
    pub stride: usize,
    pub bias: Option<Bias<'a>>,
}

/// The [`spillway_ops::Biases`] of those heads.
#[derive(Clone, Copy)]
pub struct Bias<'a> {
    pub weights: &'a [f32],
    pub profiles: &'a [f32],
    pub rank: usize,
    /// How far back the span's first position lies.
    pub farthest: usize,
}

impl Bias<'_> {
    /// Adds to a head's scores for some `positions` of the span. Vectors run along the distances.
    #[inline(always)]
    unsafe fn add_to<L: Lanes>(
        self,
        scores: &mut [f32; SPAN],
        head: usize,
        positions: Range<usize>,
    ) {
        let extent = self.profiles.len() / self.rank;
        let nearest = self.farthest + 1 - positions.end;
        let count = positions.len().min(extent.saturating_sub(nearest));
        let weights = &self.weights[head * self.rank..][..self.rank];
        let (mut sums, whole) = ([0.0; SPAN], count - count % (2 * L::COUNT));
        for start in (0..whole).step_by(2 * L::COUNT) {
            let mut two = [L::splat(0.0); 2];
            for (profile, &weight) in weights.iter().enumerate() {
                let from = self.profiles.as_ptr().add(profile * extent + nearest + start);
                two[0] = L::fma(L::splat(weight), L::load(from), two[0]);
                two[1] = L::fma(L::splat(weight), L::load(from.add(L::COUNT)), two[1]);
            }
            L::store(sums.as_mut_ptr().add(start), two[0]);
            L::store(sums.as_mut_ptr().add(start + L::COUNT), two[1]);
        }
        if whole < count {
            for (profile, weight) in self.profiles.chunks_exact(extent).zip(weights) {
                for (sum, value) in sums[whole..count].iter_mut().zip(&profile[nearest + whole..]) {
                    *sum = weight.mul_add(*value, *sum);
                }
            }
        }
        for (score, sum) in scores[positions].iter_mut().rev().zip(&sums[..count]) {
            *score += sum;
        }
    }
}

/// Attends over some `positions` of a span. For each head, `out` gets the weighted sum of the
/// values and then the [`STATISTICS`].
pub fn attend_span<S: Isa, const BYTES: bool>(
    isa: S,
    out: &mut [f32],
    queries: Queries,
    span: &[u16],
    positions: Range<usize>,
) {
    let Queries { floats, heads, width, stride, bias } = queries;
    let bits = if BYTES { KeyValueBits::Eight } else { KeyValueBits::Sixteen };
    assert!(width.is_multiple_of(TILE) && span.len() == span_words(width, bits));
    assert!(
        !positions.is_empty() && positions.end <= SPAN && out.len() == heads * (width + STATISTICS)
    );
    assert!(floats.len() >= (heads - 1) * stride + width);
    isa.enter(
        #[inline(always)]
        || {
            let mut head = 0;
            while head < heads {
                let out = out[head * (width + STATISTICS)..].as_mut_ptr();
                let bias = bias.map(|it| Bias { weights: &it.weights[head * it.rank..], ..it });
                let some = Queries { floats: &floats[head * stride..], bias, ..queries };
                let positions = positions.clone();
                // SAFETY: `isa` vouches for the instructions, and the sizes were checked above.
                head += unsafe {
                    match heads - head {
                        8.. if S::Wide::COUNT == TILE => {
                            attend::<S::Wide, BYTES, 8, 1>(out, some, span, positions)
                        }
                        8.. => attend::<S::Wide, BYTES, 4, 2>(out, some, span, positions),
                        4.. => attend::<S::Wide, BYTES, 4, 1>(out, some, span, positions),
                        3 => attend::<S::Wide, BYTES, 3, 1>(out, some, span, positions),
                        2 => attend::<S::Wide, BYTES, 2, 1>(out, some, span, positions),
                        _ => attend::<S::Wide, BYTES, 1, 1>(out, some, span, positions),
                    }
                };
            }
        },
    );
}

/// Attends with the first `TURNS` times `H` heads, and returns that number.
#[inline(always)]
unsafe fn attend<L: Lanes, const BYTES: bool, const H: usize, const TURNS: usize>(
    out: *mut f32,
    queries: Queries,
    span: &[u16],
    positions: Range<usize>,
) -> usize {
    let (width, out_stride) = (queries.width, queries.width + STATISTICS);
    let (span, element_bytes) = (span.as_ptr().cast::<u8>(), if BYTES { 1 } else { 2 });
    let [key_scales, value_scales] = scale_offsets(width, 0);
    let mut scores = [[0.0; SPAN]; MOST_HEADS];
    let padded = positions.start / TILE * TILE..positions.end.next_multiple_of(TILE);
    for start in padded.clone().step_by(2 * L::COUNT) {
        let starts = two_vectors::<L>(start, padded.end);
        tile_product::<L, BYTES, H, TURNS>(
            (scores.as_mut_ptr().cast(), SPAN, starts),
            (queries.floats.as_ptr(), queries.stride),
            starts.map(|start| span.wrapping_add(element_bytes * key_index(width, start, 0))),
            width,
        );
    }
    for head in 0..TURNS * H {
        if BYTES {
            let scales = span.add(key_scales + 4 * padded.start).cast();
            multiply::<L>(&mut scores[head][padded.clone()], scales);
        }
        if let Some(bias) = queries.bias {
            bias.add_to::<L>(&mut scores[head], head, positions.clone());
        }
        let scores = &mut scores[head][padded.clone()];
        scores[..positions.start - padded.start].fill(f32::NEG_INFINITY);
        scores[positions.end - padded.start..].fill(f32::NEG_INFINITY);
        let statistics = exponentiate::<L>(scores);
        if BYTES {
            multiply::<L>(scores, span.add(value_scales + 4 * padded.start).cast());
        }
        out.add(head * out_stride + width).cast::<[f32; STATISTICS]>().write(statistics);
    }
    for start in (0..width).step_by(2 * L::COUNT) {
        let starts = two_vectors::<L>(start, width);
        let offset = |start| element_bytes * value_index(width, positions.start, start);
        tile_product::<L, BYTES, H, TURNS>(
            (out, out_stride, starts),
            (scores.as_ptr().cast::<f32>().add(positions.start), SPAN),
            starts.map(|start| span.wrapping_add(offset(start))),
            positions.len(),
        );
    }
    TURNS * H
}

/// Where two vectors from `start` on begin. If there is room for only one, it is taken twice.
#[inline(always)]
fn two_vectors<L: Lanes>(start: usize, end: usize) -> [usize; 2] {
    [start, (start + L::COUNT).min(end - L::COUNT)]
}

/// `out[head][start..] = Σ left[head][step] * tile[step]` for two vectors, each with its start and
/// its place in a tile. Each turn takes `H` heads, as many as the registers hold.
#[inline(always)]
unsafe fn tile_product<L: Lanes, const BYTES: bool, const H: usize, const TURNS: usize>(
    (out, out_stride, starts): (*mut f32, usize, [usize; 2]),
    (left, left_stride): (*const f32, usize),
    tiles: [*const u8; 2],
    steps: usize,
) {
    let element_bytes = if BYTES { 1 } else { 2 };
    // The tiles lie in the order of their use. The next call's are fetched through all the turns,
    // so that memory is never idle.
    let step_bytes = element_bytes * 2 * L::COUNT;
    let mut ahead = tiles[0].wrapping_add(steps * step_bytes);
    for first in (0..TURNS * H).step_by(H) {
        let mut sums = [[L::splat(0.0); 2]; H];
        for step in 0..steps {
            prefetch(ahead);
            ahead = ahead.wrapping_add(step_bytes / TURNS);
            let mut right = [L::splat(0.0); 2];
            for vector in 0..2 {
                let from = tiles[vector].add(step * element_bytes * TILE);
                right[vector] =
                    if BYTES { L::load_i8(from.cast()) } else { L::load_f16(from.cast()) };
            }
            for head in 0..H {
                let left = L::splat(*left.add((first + head) * left_stride + step));
                for vector in 0..2 {
                    sums[head][vector] = L::fma(left, right[vector], sums[head][vector]);
                }
            }
        }
        for head in 0..H {
            for vector in 0..2 {
                L::store(out.add((first + head) * out_stride + starts[vector]), sums[head][vector]);
            }
        }
    }
}

#[inline(always)]
unsafe fn multiply<L: Lanes>(scores: &mut [f32], scales: *const f32) {
    for start in (0..scores.len()).step_by(L::COUNT) {
        let at = scores.as_mut_ptr().add(start);
        L::store(at, L::mul(L::load(at), L::load(scales.add(start))));
    }
}

/// Replaces each score with `exp(score - largest)`. Returns the largest score and the new sum.
#[inline(always)]
pub(super) unsafe fn exponentiate<L: Lanes>(scores: &mut [f32]) -> [f32; STATISTICS] {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::simd;

    /// Whole numbers up to 127 are exact in both forms.
    fn bytes_give_what_halves_give<S: Isa>() {
        let isa = S::detect(false).expect("this processor lacks the instructions");
        let (width, heads, positions) = (48, 3, 37);
        let head = |seed: usize| -> Vec<f32> {
            let element = |at| if at == seed % width { 254 } else { (seed * 31 + at * 7) % 255 };
            (0..width).map(|at| (element(at) as f32 - 127.0) / (1 << (seed % 5)) as f32).collect()
        };
        let [mut halves, mut bytes] = [KeyValueBits::Sixteen, KeyValueBits::Eight]
            .map(|bits| vec![0; span_words(width, bits)]);
        for position in 0..positions {
            let (key, value) = (head(position), head(position + 101));
            remember(isa, &mut halves, position, &key, &value);
            remember_bytes(bytemuck::cast_slice_mut(&mut bytes), position, &key, &value);
        }
        let floats: Vec<_> = (0..heads * width).map(|at| (at % 11) as f32 / 2e3).collect();
        let queries = Queries { floats: &floats, heads, width, stride: width, bias: None };
        let [mut expected, mut found] = [(); 2].map(|()| vec![0.0; heads * (width + STATISTICS)]);
        attend_span::<S, false>(isa, &mut expected, queries, &halves, 19..positions);
        attend_span::<S, true>(isa, &mut found, queries, &bytes, 19..positions);
        assert_eq!(found, expected);
    }

    macro_rules! instruction_set {
        ($module:ident, $name:literal, $set:ident) => {
            mod $module {
                #[test]
                #[cfg(not(lacks = $name))]
                fn eight_bits_lose_nothing_of_what_they_can_hold() {
                    super::bytes_give_what_halves_give::<super::simd::$set>();
                }

                #[test]
                #[cfg(lacks = $name)]
                #[ignore = "needs a processor with these instructions"]
                fn lacking() {
                    super::bytes_give_what_halves_give::<super::simd::$set>();
                }
            }
        };
    }

    #[cfg(target_arch = "x86_64")]
    instruction_set!(avx2, "avx2", Avx2);
    #[cfg(target_arch = "x86_64")]
    instruction_set!(avx512, "avx512", Avx512);
    #[cfg(target_arch = "aarch64")]
    instruction_set!(neon, "neon", Neon);
}
