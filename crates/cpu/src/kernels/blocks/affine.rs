//! MLX's groups: unsigned quants in order, with the scales and the biases in planes of their own.

use spillway_formats::{Encoding, Float};

use super::{Blocks, Decoder, Header, PerDecoder, RUN, Scales, Sizes, Words, nibbles, xor};
use crate::kernels::simd::Shuffles;

pub fn find<T: PerDecoder>(encoding: Encoding) -> Option<T> {
    Some(match encoding {
        Encoding::Affine { bits: 4, group: 32, .. } => T::new::<Affine<4, 32>>(),
        Encoding::Affine { bits: 4, group: 64, .. } => T::new::<Affine<4, 64>>(),
        Encoding::Affine { bits: 4, group: 128, .. } => T::new::<Affine<4, 128>>(),
        Encoding::Affine { bits: 8, group: 32, .. } => T::new::<Affine<8, 32>>(),
        Encoding::Affine { bits: 8, group: 64, .. } => T::new::<Affine<8, 64>>(),
        Encoding::Affine { bits: 8, group: 128, .. } => T::new::<Affine<8, 128>>(),
        _ => return None,
    })
}

/// With four bits, the low nibbles are the even weights, and the input is arranged to match.
struct Affine<const BITS: usize, const WEIGHTS: usize>;

impl<const BITS: usize, const WEIGHTS: usize> Decoder for Affine<BITS, WEIGHTS> {
    type Shape = Sizes<WEIGHTS, WEIGHTS, BITS, true>;
    const BYTES: usize = WEIGHTS * BITS / 8;
    const BYTEWISE: bool = true;
    const EVENS_FIRST: bool = BITS == 4;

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
        for piece in 0..WEIGHTS / 32 {
            unrolled!(for side in [0, 1] {
                let run = 2 * piece + side;
                put(
                    run,
                    if BITS == 4 {
                        nibbles::<N>(blocks.words::<N>(RUN * piece), side)
                    } else {
                        xor::<N>(
                            blocks.words::<N>(RUN * run),
                            [N::splat_int(0x8080_8080_u32 as i32); 4],
                        )
                    },
                );
            });
        }
    }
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
