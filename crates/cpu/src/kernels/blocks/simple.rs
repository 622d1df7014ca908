//! GGUF's blocks of 32 weights. Each opens with its scale as an `f16`.

use spillway_formats::Float;

use super::{Blocks, Format, Groups, gather};
use crate::kernels::simd::Octet;

/// The header of a format whose quants are centred on `zero`.
#[inline(always)]
unsafe fn centred<N: Octet>(blocks: &Blocks, zero: f32) -> [N::F; 2] {
    let scale = gather::<N>(blocks.planes[0], blocks.strides[0], Float::F16);
    [scale, N::mul(scale, N::splat(-zero))]
}

/// The scale, then 32 signed bytes.
pub struct Q8_0;

impl Format for Q8_0 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 34;
    const BITS: usize = 8;
    const HAS_OFFSET: bool = false;

    #[inline(always)]
    unsafe fn quants<N: Octet>(block: *const u8, _: usize) -> N::I {
        N::load_int(block.add(2))
    }

    #[inline(always)]
    unsafe fn header<N: Octet>(blocks: &Blocks, _: &mut Groups<N>) -> [N::F; 2] {
        centred::<N>(blocks, 0.0)
    }
}

/// The scale, then 16 bytes of nibbles.
pub struct Q4_0;

impl Format for Q4_0 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 18;
    const BITS: usize = 4;

    #[inline(always)]
    unsafe fn quants<N: Octet>(block: *const u8, _: usize) -> N::I {
        N::nibbles_apart(block.add(2))
    }

    #[inline(always)]
    unsafe fn header<N: Octet>(blocks: &Blocks, _: &mut Groups<N>) -> [N::F; 2] {
        centred::<N>(blocks, 8.0)
    }
}

/// The scale, 32 fifth bits, then 16 bytes of nibbles.
pub struct Q5_0;

impl Format for Q5_0 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 22;
    const BITS: usize = 5;

    #[inline(always)]
    unsafe fn quants<N: Octet>(block: *const u8, _: usize) -> N::I {
        N::or(N::fifth_bits(block.add(2)), N::nibbles_apart(block.add(6)))
    }

    #[inline(always)]
    unsafe fn header<N: Octet>(blocks: &Blocks, _: &mut Groups<N>) -> [N::F; 2] {
        centred::<N>(blocks, 16.0)
    }
}

/// The scale, the offset as an `f16`, 32 fifth bits, then 16 bytes of nibbles.
pub struct Q5_1;

impl Format for Q5_1 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 24;
    const BITS: usize = 5;

    #[inline(always)]
    unsafe fn quants<N: Octet>(block: *const u8, _: usize) -> N::I {
        N::or(N::fifth_bits(block.add(4)), N::nibbles_apart(block.add(8)))
    }

    #[inline(always)]
    unsafe fn header<N: Octet>(blocks: &Blocks, _: &mut Groups<N>) -> [N::F; 2] {
        N::split_f16(N::load_columns(blocks.planes[0], blocks.strides[0])[0])
    }
}
