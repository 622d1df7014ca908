//! GGUF's blocks of 32 or 64 evenly spaced weights. Each opens with its scale as an `f16`.

use spillway_formats::Encoding;

use super::bits::{bit_pairs, flags, nibbles, xor};
use super::{Blocks, Decoder, Header, Order, PerDecoder, RUN, Scales, Sizes, Words};
use crate::kernels::simd::Shuffles;

pub fn find<T: PerDecoder>(encoding: Encoding) -> Option<T> {
    Some(match encoding {
        Encoding::Q8_0 => T::new::<Q8_0>(),
        Encoding::Q2_0 => T::new::<Q2_0>(),
        Encoding::Q4_0 => T::new::<Q4_0>(),
        Encoding::Q4_1 => T::new::<Q4_1>(),
        Encoding::Q5_0 => T::new::<Q5_0>(),
        Encoding::Q5_1 => T::new::<Q5_1>(),
        _ => return None,
    })
}

/// The header of an encoding whose quants are centred on `zero`.
#[inline(always)]
pub(super) unsafe fn centred<N: Shuffles>(blocks: &Blocks, zero: f32) -> Header<N> {
    let scale = blocks.half::<N>(0);
    Header::plain(scale, N::mul(scale, N::splat(-zero)))
}

/// The scale, then 32 signed bytes.
struct Q8_0;

impl Decoder for Q8_0 {
    type Shape = Sizes<32, 32, 8, false>;
    const BYTES: usize = 34;
    const BYTEWISE: bool = true;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        centred(blocks, 0.0)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        unrolled!(for run in [0, 1] {
            put(run, blocks.words::<N>(2 + RUN * run));
        });
    }
}

/// The scale, then 64 bit pairs in order.
struct Q2_0;

impl Decoder for Q2_0 {
    type Shape = Sizes<64, 64, 4, true>;
    const BYTES: usize = 18;
    const ORDER: Order = Order::Quarters;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        centred(blocks, 1.0)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        let words = blocks.words::<N>(2);
        unrolled!(for run in [0, 1, 2, 3] {
            put(run, bit_pairs::<N>(words[run], 0));
        });
    }
}

/// The scale, then 16 bytes whose low nibbles are the first 16 quants.
struct Q4_0;

impl Decoder for Q4_0 {
    type Shape = Sizes<32, 32, 4, true>;
    const BYTES: usize = 18;
    const BYTEWISE: bool = true;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        centred(blocks, 8.0)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        let words = blocks.words::<N>(2);
        unrolled!(for run in [0, 1] {
            put(run, nibbles::<N>(words, run));
        });
    }
}

/// The scale, the offset as an `f16`, then nibbles as in Q4_0.
struct Q4_1;

impl Decoder for Q4_1 {
    type Shape = Sizes<32, 32, 4, true>;
    const BYTES: usize = 20;
    const BYTEWISE: bool = true;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        let [scale, offset] = N::split_f16(blocks.words::<N>(0)[0]);
        Header::plain(scale, offset)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        let words = blocks.words::<N>(4);
        unrolled!(for run in [0, 1] {
            put(run, nibbles::<N>(words, run));
        });
    }
}

/// 32 fifth bits from `start` on, then nibbles as in Q4_0.
#[inline(always)]
unsafe fn five_bits<N: Shuffles>(
    blocks: &Blocks,
    start: usize,
    mut put: impl FnMut(usize, Words<N>),
) {
    let (fifth_bits, words) = (blocks.words::<N>(start)[0], blocks.words::<N>(start + 4));
    unrolled!(for run in [0, 1] {
        put(run, xor::<N>(nibbles::<N>(words, run), flags::<N>(fifth_bits, run, 16)));
    });
}

/// The scale, then quants of five bits.
struct Q5_0;

impl Decoder for Q5_0 {
    type Shape = Sizes<32, 32, 5, true>;
    const BYTES: usize = 22;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        centred(blocks, 16.0)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, put: impl FnMut(usize, Words<N>)) {
        five_bits::<N>(blocks, 2, put);
    }
}

/// The scale, the offset as an `f16`, then quants of five bits.
struct Q5_1;

impl Decoder for Q5_1 {
    type Shape = Sizes<32, 32, 5, true>;
    const BYTES: usize = 24;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        let [scale, offset] = N::split_f16(blocks.words::<N>(0)[0]);
        Header::plain(scale, offset)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, put: impl FnMut(usize, Words<N>)) {
        five_bits::<N>(blocks, 4, put);
    }
}
