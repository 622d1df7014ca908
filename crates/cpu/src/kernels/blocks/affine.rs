//! MLX's groups: unsigned quants in order, with the scales and the biases in planes of their own.

use spillway_formats::Float;

use super::{Blocks, Format, Header, RUN, Sizes, Words, nibbles, xor};
use crate::kernels::simd::Octet;

/// With four bits, the low nibbles are the even weights, and the input is arranged to match.
pub struct Affine<const BITS: usize, const WEIGHTS: usize>;

impl<const BITS: usize, const WEIGHTS: usize> Format for Affine<BITS, WEIGHTS> {
    type Shape = Sizes<WEIGHTS, WEIGHTS, BITS, true>;
    const BYTES: usize = WEIGHTS * BITS / 8;

    #[inline(always)]
    fn steps(float: Float) -> [usize; 3] {
        [Self::BYTES, float.bytes(), float.bytes()]
    }

    #[inline(always)]
    unsafe fn header<N: Octet>(blocks: &Blocks) -> Header<N> {
        let (scale, bias) = (floats::<N>(blocks, 1), floats::<N>(blocks, 2));
        // Making the bytes signed takes 128 from each.
        Header::plain(scale, if BITS == 8 { N::fma(scale, N::splat(128.0), bias) } else { bias })
    }

    #[inline(always)]
    unsafe fn quants<N: Octet>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        for part in 0..Self::BYTES / RUN {
            let words = blocks.words::<N>(RUN * part);
            if BITS == 4 {
                put(2 * part, nibbles::<N>(words, 0));
                put(2 * part + 1, nibbles::<N>(words, 1));
            } else {
                put(part, xor::<N>(words, [N::splat_int(0x8080_8080_u32 as i32); 4]));
            }
        }
    }
}

#[inline(always)]
unsafe fn floats<N: Octet>(blocks: &Blocks, plane: usize) -> N::F {
    match blocks.float {
        Float::F32 => N::load(blocks.column(plane, 0).as_ptr()),
        Float::F16 => N::load_f16(blocks.column(plane, 0).as_ptr()),
        Float::Bf16 => N::load_bf16(blocks.column(plane, 0).as_ptr()),
    }
}
