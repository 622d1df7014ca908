//! MLX's groups: unsigned quants in order, with the scales and the biases in planes of their own.

use spillway_formats::{Encoding, Float};

use super::bits::{bit_pairs, nibbles, spread, xor};
use super::{Blocks, Decoder, Header, Order, PerDecoder, RUN, Scales, Sizes, Words};
use crate::kernels::simd::Shuffles;

pub fn find<T: PerDecoder>(encoding: Encoding) -> Option<T> {
    fn of_width<T: PerDecoder, const BITS: usize>(group: u16) -> Option<T> {
        match group {
            32 => Some(T::new::<Affine<BITS, 32>>()),
            64 => Some(T::new::<Affine<BITS, 64>>()),
            128 => Some(T::new::<Affine<BITS, 128>>()),
            _ => None,
        }
    }
    let Encoding::Affine { bits, group, .. } = encoding else { return None };
    match bits {
        2 => of_width::<T, 2>(group),
        3 => of_width::<T, 3>(group),
        4 => of_width::<T, 4>(group),
        5 => of_width::<T, 5>(group),
        6 => of_width::<T, 6>(group),
        8 => of_width::<T, 8>(group),
        _ => None,
    }
}

struct Affine<const BITS: usize, const WEIGHTS: usize>;

impl<const BITS: usize, const WEIGHTS: usize> Decoder for Affine<BITS, WEIGHTS> {
    type Shape = Sizes<WEIGHTS, WEIGHTS, BITS, true>;
    const BYTES: usize = WEIGHTS * BITS / 8;
    const BYTEWISE: bool = BITS == 4 || BITS == 8;
    const ORDER: Order = match BITS {
        2 => Order::Quarters,
        4 => Order::EvensOf32,
        _ => Order::Natural,
    };

    #[inline(always)]
    fn steps(float: Float) -> [usize; 3] {
        [Self::BYTES, float.bytes(), float.bytes()]
    }

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, scales: &mut Scales<N>) -> Header<N> {
        let mut header = scales.next(
            #[inline(always)]
            |floats| {
                for part in 0..2 {
                    widen::<N>(blocks.scale_words::<N>(1 + part), blocks.float, floats, part);
                }
                16 / blocks.float.bytes()
            },
        );
        if BITS == 8 {
            // Making the bytes signed takes 128 from each.
            header.offset = N::fma(header.scale, N::splat(128.0), header.offset);
        }
        header
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        if BITS == 2 {
            for part in 0..WEIGHTS.div_ceil(64) {
                let words = Self::words::<N>(blocks, RUN * part, Self::BYTES.min(RUN));
                unrolled!(for run in [0, 1, 2, 3] {
                    if run < WEIGHTS / RUN {
                        put(4 * part + run, bit_pairs::<N>(words[run], 0));
                    }
                });
            }
            return;
        }
        for piece in 0..WEIGHTS / 32 {
            let start = 4 * BITS * piece;
            unrolled!(for side in [0, 1] {
                let quants = match BITS {
                    4 => nibbles::<N>(blocks.words::<N>(start), side),
                    8 => {
                        let tops = [N::splat_int(0x8080_8080_u32 as i32); 4];
                        xor::<N>(blocks.words::<N>(start + RUN * side), tops)
                    }
                    3 => fields::<N>(Self::words::<N>(blocks, start, 12), 48 * side, BITS),
                    // The second run is at the end of the piece's last 16 bytes.
                    _ => {
                        let words = blocks.words::<N>(start + (4 * BITS - RUN) * side);
                        fields::<N>(words, (128 - 16 * BITS) * side, BITS)
                    }
                };
                put(2 * piece + side, quants);
            });
        }
    }
}

impl<const BITS: usize, const WEIGHTS: usize> Affine<BITS, WEIGHTS> {
    /// Words that begin with `count` bytes from `start` on.
    #[inline(always)]
    unsafe fn words<N: Shuffles>(blocks: &Blocks, start: usize, count: usize) -> Words<N> {
        if count < RUN { blocks.loose_words::<N>(0, start) } else { blocks.words::<N>(start) }
    }
}

/// A byte for each of 16 fields of `width` bits, from bit `first` on.
#[inline(always)]
unsafe fn fields<N: Shuffles>(words: Words<N>, first: usize, width: usize) -> Words<N> {
    let mut quants = words;
    unrolled!(for word in [0, 1, 2, 3] {
        let start = first + 4 * width * word;
        let mut four = N::shift_right(words[start / 32], start % 32);
        if start % 32 + 4 * width > 32 {
            four = N::or(four, N::shift_left(words[start / 32 + 1], 32 - start % 32));
        }
        quants[word] = spread::<N>(four, width);
    });
    quants
}

/// Writes each float of `words` to one `part` of its own pair.
#[inline(always)]
unsafe fn widen<N: Shuffles>(words: Words<N>, float: Float, pairs: *mut [N::F; 2], part: usize) {
    for word in 0..4 {
        let bits = words[word];
        let [first, second] = match float {
            Float::F32 => {
                (*pairs.add(word))[part] = N::as_float(bits);
                continue;
            }
            Float::F16 => N::split_f16(bits),
            Float::Bf16 => {
                [N::as_float(N::shift_left(bits, 16)), N::as_float(N::and(bits, 0xffff_0000))]
            }
        };
        (*pairs.add(2 * word))[part] = first;
        (*pairs.add(2 * word + 1))[part] = second;
    }
}
