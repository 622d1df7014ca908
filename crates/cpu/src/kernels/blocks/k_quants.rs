//! GGUF's blocks of 256 evenly spaced weights.
//!
//! They are laid out in pieces of 32 weights, each a field of the same 32 bytes. So a piece is two
//! runs, one on each `side` of those bytes.

use spillway_formats::Encoding;

use super::bits::{field, nibbles, xor};
use super::{Blocks, CENTRED_TOPS, Decoder, Header, PerDecoder, RUN, Scales, Sizes, Words};
use crate::kernels::simd::Shuffles;

pub fn find<T: PerDecoder>(encoding: Encoding) -> Option<T> {
    Some(match encoding {
        Encoding::Q2K => T::new::<Q2K>(),
        Encoding::Q3K => T::new::<Q3K>(),
        Encoding::Q4K => T::new::<Q4K>(),
        Encoding::Q5K => T::new::<Q5K>(),
        Encoding::Q6K => T::new::<Q6K>(),
        _ => return None,
    })
}

/// The header of an encoding that has its scale and its negated offset in one word, as `f16`s.
#[inline(always)]
unsafe fn with_minimums<N: Shuffles>(
    floats: N::I,
    multipliers: Words<N>,
    minimums: Words<N>,
) -> Header<N> {
    let [scale, negated_offset] = N::split_f16(floats);
    Header { scale, offset: N::mul(negated_offset, N::splat(-1.0)), multipliers, minimums }
}

/// 16 bytes of multipliers and minimums, 64 of bit pairs, then the floats.
struct Q2K;

impl Decoder for Q2K {
    type Shape = Sizes<256, 16, 4, true>;
    const BYTES: usize = 84;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        let (groups, floats) = (blocks.words::<N>(0), blocks.words::<N>(68)[3]);
        with_minimums(floats, nibbles::<N>(groups, 0), nibbles::<N>(groups, 1))
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        for part in 0..4 {
            let (half, side) = (part / 2, part % 2);
            let pairs = blocks.words::<N>(16 + RUN * part);
            unrolled!(for piece in [0, 1, 2, 3] {
                put(8 * half + 2 * piece + side, field::<N>(pairs, 2, 2 * piece, 0));
            });
        }
    }
}

/// 32 bytes of third bits, 64 of bit pairs, 8 of the multipliers' nibbles and 4 of their upper bit
/// pairs, then the scale.
struct Q3K;

impl Decoder for Q3K {
    type Shape = Sizes<256, 16, 4, true>;
    const BYTES: usize = 110;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        let words = blocks.words::<N>(92);
        let mut multipliers = words;
        for word in 0..4 {
            let low = N::and(N::shift_right(words[1 + word % 2], word / 2 * 4), 0x0f0f_0f0f);
            let top = N::and(N::shift_right(words[3], 2 * word), 0x0303_0303);
            multipliers[word] = N::or(low, N::look_up_bytes(&CENTRED_TOPS, top));
        }
        Header::centred(blocks.half::<N>(108), 4.0, multipliers)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        for side in 0..2 {
            let third_bits = blocks.words::<N>(RUN * side);
            unrolled!(for half in [0, 1] {
                let pairs = blocks.words::<N>(32 + 32 * half + RUN * side);
                unrolled!(for piece in [0, 1, 2, 3] {
                    let high = field::<N>(third_bits, 1, 4 * half + piece, 2);
                    let low = field::<N>(pairs, 2, 2 * piece, 0);
                    put(8 * half + 2 * piece + side, xor::<N>(low, high));
                });
            });
        }
    }
}

/// The 16 bytes that open Q4_K and Q5_K: the floats, then eight multipliers and eight minimums of
/// six bits.
#[inline(always)]
unsafe fn six_bit_header<N: Shuffles>(blocks: &Blocks) -> Header<N> {
    // Groups 0 to 3 have a byte each. Groups 4 to 7 have a nibble of the last word each, and the
    // two spare bits of those bytes.
    #[inline(always)]
    unsafe fn groups<N: Shuffles>(early: N::I, nibbles: N::I) -> Words<N> {
        let tops = N::and(N::shift_right(early, 2), 0x3030_3030);
        let (late, none) = (N::or(N::and(nibbles, 0x0f0f_0f0f), tops), N::splat_int(0));
        [N::and(early, 0x3f3f_3f3f), late, none, none]
    }
    let [floats, multipliers, minimums, nibbles] = blocks.words::<N>(0);
    let minimums = groups::<N>(minimums, N::shift_right(nibbles, 4));
    with_minimums(floats, groups::<N>(multipliers, nibbles), minimums)
}

/// The header, then 128 bytes of nibbles.
struct Q4K;

impl Decoder for Q4K {
    type Shape = Sizes<256, 32, 4, true>;
    const BYTES: usize = 144;
    const PAIRS_RUNS: bool = true;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        six_bit_header(blocks)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        for quarter in 0..4 {
            let sides = blocks.long_words::<N>(16 + 32 * quarter);
            unrolled!(for run in [0, 1, 2, 3] {
                put(4 * quarter + run, nibbles::<N>(sides[run % 2], run / 2));
            });
        }
    }
}

/// As Q4_K, with 32 bytes of fifth bits before the nibbles.
struct Q5K;

impl Decoder for Q5K {
    type Shape = Sizes<256, 32, 5, true>;
    const BYTES: usize = 176;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        six_bit_header(blocks)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        for side in 0..2 {
            let fifth_bits = blocks.words::<N>(16 + RUN * side);
            unrolled!(for quarter in [0, 1, 2, 3] {
                let words = blocks.words::<N>(48 + 32 * quarter + RUN * side);
                unrolled!(for piece in [0, 1] {
                    let high = field::<N>(fifth_bits, 1, 2 * quarter + piece, 4);
                    put(4 * quarter + 2 * piece + side, xor::<N>(nibbles::<N>(words, piece), high));
                });
            });
        }
    }
}

/// 128 bytes of nibbles, 64 of upper bit pairs, 16 signed multipliers, then the scale.
struct Q6K;

impl Decoder for Q6K {
    type Shape = Sizes<256, 16, 6, true>;
    const BYTES: usize = 210;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        Header::centred(blocks.half::<N>(208), 32.0, blocks.words::<N>(192))
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        for part in 0..4 {
            let (half, side) = (part / 2, part % 2);
            let pairs = blocks.words::<N>(128 + RUN * part);
            unrolled!(for odd in [0, 1] {
                let words = blocks.words::<N>(64 * half + 32 * odd + RUN * side);
                unrolled!(for nibble in [0, 1] {
                    let piece = 2 * nibble + odd;
                    let high = field::<N>(pairs, 2, 2 * piece, 4);
                    put(8 * half + 2 * piece + side, xor::<N>(nibbles::<N>(words, nibble), high));
                });
            });
        }
    }
}
