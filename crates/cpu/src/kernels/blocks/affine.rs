//! MLX's groups: unsigned quants in order, with the scales and the biases in planes of their own.

use super::{Blocks, Format, Groups, PIECE, gather};
use crate::kernels::simd::Octet;

pub struct Affine<const BITS: usize, const WEIGHTS: usize>;

impl<const BITS: usize, const WEIGHTS: usize> Format for Affine<BITS, WEIGHTS> {
    const WEIGHTS: usize = WEIGHTS;
    const BYTES: usize = WEIGHTS * BITS / 8;
    const BITS: usize = BITS;
    const PLANAR: bool = true;

    #[inline(always)]
    unsafe fn quants<N: Octet>(block: *const u8, piece: usize) -> N::I {
        let from = block.add(piece * PIECE * BITS / 8);
        if BITS == 4 { N::nibbles_in_order(from) } else { N::xor(N::load_int(from), 0x8080_8080) }
    }

    #[inline(always)]
    unsafe fn header<N: Octet>(blocks: &Blocks, _: &mut Groups<N>) -> [N::F; 2] {
        let scale = gather::<N>(blocks.planes[1], blocks.strides[1], blocks.float);
        let bias = gather::<N>(blocks.planes[2], blocks.strides[2], blocks.float);
        // Making the bytes signed took 128 from each.
        [scale, if BITS == 8 { N::fma(scale, N::splat(128.0), bias) } else { bias }]
    }
}
