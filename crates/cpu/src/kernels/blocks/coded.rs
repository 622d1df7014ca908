//! Encodings whose quants are indices into a table of values.

use spillway_formats::codebooks::{IQ4_VALUES, MXFP4_VALUES};
use spillway_formats::{Encoding, Float};

use super::bits::{blend, byte_field, looked_up, nibbles, nibbles_in_order};
use super::simple::centred;
use super::{
    Blocks, CENTRED_TOPS, Decoder, Header, Order, PerDecoder, RUN, Scales, Shape, Sizes, Words,
};
use crate::kernels::simd::Shuffles;

pub fn find<T: PerDecoder>(encoding: Encoding) -> Option<T> {
    Some(match encoding {
        Encoding::Iq4Nl => T::new::<Iq4Nl>(),
        Encoding::Iq4Xs => T::new::<Iq4Xs>(),
        Encoding::Mxfp4 => T::new::<Mxfp4>(),
        Encoding::Mxfp4Planar => T::new::<Mxfp4Planar>(),
        Encoding::Nvfp4 => T::new::<Nvfp4>(),
        Encoding::Nvfp4Planar => T::new::<Nvfp4Planar>(),
        _ => return None,
    })
}

/// Puts the two runs from `first` on: the values of the low nibbles, then those of the high ones.
#[inline(always)]
unsafe fn put_values<N: Shuffles>(
    values: &[i8; 16],
    words: Words<N>,
    first: usize,
    put: &mut impl FnMut(usize, Words<N>),
) {
    unrolled!(for run in [0, 1] {
        put(first + run, looked_up::<N>(values, nibbles::<N>(words, run)));
    });
}

/// Laid out as Q4_0 is.
struct Iq4Nl;

impl Decoder for Iq4Nl {
    type Shape = Sizes<32, 32, 8, false>;
    const BYTES: usize = 18;
    const BYTEWISE: bool = true;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        centred(blocks, 0.0)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        put_values::<N>(&IQ4_VALUES, blocks.words::<N>(2), 0, &mut put);
    }
}

/// The scale, 2 bytes of the multipliers' upper bit pairs and 4 of their nibbles, then each group's
/// nibbles as in Q4_0.
struct Iq4Xs;

impl Decoder for Iq4Xs {
    type Shape = Sizes<256, 32, 8, false>;
    const BYTES: usize = 136;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        let [first, lows, ..] = blocks.words::<N>(0);
        let mut multipliers = nibbles_in_order::<N>(lows, N::splat_int(0));
        for word in 0..2 {
            // Each byte keeps its own pair, which then goes to the byte's low nibble.
            let pairs = N::pick_bytes(first, [2 + word as u8; 4]);
            let tops = N::or(N::and(pairs, 0x0c03), N::and(N::shift_right(pairs, 4), 0x0c03_0000));
            multipliers[word] = N::or(multipliers[word], N::look_up_bytes(&CENTRED_TOPS, tops));
        }
        Header::centred(blocks.half::<N>(0), 0.0, multipliers)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        for pair in 0..4 {
            unrolled!(for odd in [0, 1] {
                let group = 2 * pair + odd;
                put_values::<N>(
                    &IQ4_VALUES,
                    blocks.words::<N>(8 + RUN * group),
                    2 * group,
                    &mut put,
                );
            });
        }
    }
}

/// MXFP4's doubled values, moved up to be unsigned.
const MXFP4_ZERO: i8 = 12;
const MXFP4_QUANTS: [i8; 16] = {
    let mut quants = MXFP4_VALUES;
    let mut index = 0;
    while index < quants.len() {
        quants[index] += MXFP4_ZERO;
        index += 1;
    }
    quants
};

/// The header for the exponent in each lane's low byte. An exponent of 0 gives zero, in place of
/// a scale too small to show in any sum, and 255, which the standard keeps for NaN, is infinite.
#[inline(always)]
unsafe fn mxfp4_header<N: Shuffles>(exponents: N::I) -> Header<N> {
    let power = N::power_of_two(N::add_int(N::and(exponents, 0xff), N::splat_int(-127)));
    let offset = N::mul(power, N::splat(-0.5 * f32::from(MXFP4_ZERO)));
    Header::plain(N::mul(power, N::splat(0.5)), offset)
}

/// The exponent, then nibbles as in Q4_0.
struct Mxfp4;

impl Decoder for Mxfp4 {
    type Shape = Sizes<32, 32, 5, true>;
    const BYTES: usize = 17;
    const BYTEWISE: bool = true;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        mxfp4_header(blocks.words::<N>(0)[0])
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        put_values::<N>(&MXFP4_QUANTS, blocks.words::<N>(1), 0, &mut put);
    }
}

/// The exponents have their own plane. The low nibbles are the even weights, and the input is
/// arranged to match.
struct Mxfp4Planar;

impl Decoder for Mxfp4Planar {
    type Shape = Sizes<32, 32, 5, true>;
    const BYTES: usize = 16;
    const BYTEWISE: bool = true;
    const ORDER: Order = Order::EvensOf32;

    #[inline(always)]
    fn steps(_: Float) -> [usize; 3] {
        [Self::BYTES, 1, 0]
    }

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, scales: &mut Scales<N>) -> Header<N> {
        scales.next(
            #[inline(always)]
            |floats| {
                let words = blocks.scale_words::<N>(1);
                for word in 0..4 {
                    for byte in 0..4 {
                        let header = mxfp4_header::<N>(N::shift_right(words[word], 8 * byte));
                        floats.add(4 * word + byte).write([header.scale, header.offset]);
                    }
                }
                16
            },
        )
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        put_values::<N>(&MXFP4_QUANTS, blocks.words::<N>(0), 0, &mut put);
    }
}

/// NVFP4's: MXFP4's quants, with a float for every 16.
struct FloatGroups<const WEIGHTS: usize>;

impl<const WEIGHTS: usize> Shape for FloatGroups<WEIGHTS> {
    const WEIGHTS: usize = WEIGHTS;
    const GROUP: usize = RUN;
    const BITS: usize = 5;
    const HAS_OFFSET: bool = false;
    const FLOAT_ZERO: Option<i16> = Some(MXFP4_ZERO as i16);
}

/// Each lane's four E4M3 bytes as floats, 256 times too small: such a byte is the top of an `f16`
/// whose exponent lacks its highest bit.
#[inline(always)]
unsafe fn small_floats<N: Shuffles>(bytes: N::I) -> [N::F; 4] {
    #[inline(always)]
    unsafe fn of_odd_bytes<N: Shuffles>(bytes: N::I) -> [N::F; 2] {
        let moved = blend::<N>(0x8000_8000, bytes, N::shift_right(bytes, 1));
        N::split_f16(N::and(moved, 0xbf80_bf80))
    }
    let ([a, c], [b, d]) = (of_odd_bytes::<N>(N::shift_left(bytes, 8)), of_odd_bytes::<N>(bytes));
    [a, b, c, d]
}

/// The header for [`small_floats`], and for values that are doubled.
#[inline(always)]
unsafe fn nvfp4_header<N: Shuffles>([a, b, c, d]: [N::F; 4]) -> Header<N> {
    let multipliers = [N::as_int(a), N::as_int(b), N::as_int(c), N::as_int(d)];
    Header { multipliers, ..Header::plain(N::splat(128.0), N::splat(0.0)) }
}

/// Puts the two runs from `first` on. Each has the low nibbles of eight bytes, then the high ones.
#[inline(always)]
unsafe fn put_nvfp4<N: Shuffles>(
    words: Words<N>,
    first: usize,
    put: &mut impl FnMut(usize, Words<N>),
) {
    let (low, high) = (nibbles::<N>(words, 0), nibbles::<N>(words, 1));
    unrolled!(for run in [0, 1] {
        let nibbles = [low[2 * run], low[2 * run + 1], high[2 * run], high[2 * run + 1]];
        put(first + run, looked_up::<N>(&MXFP4_QUANTS, nibbles));
    });
}

/// Four scales without a sign, of which 0x7f stands for zero; then the nibbles.
struct Nvfp4;

impl Decoder for Nvfp4 {
    type Shape = FloatGroups<64>;
    const BYTES: usize = 36;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        const CLEAR: [i8; 16] = [0, 0x7f, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let bytes = blocks.words::<N>(0)[0];
        let sizes = byte_field::<N>(bytes, 7, 0, 0);
        let carries = N::add_int(sizes, N::splat_int(0x0101_0101));
        let is_zero = N::xor(N::or(carries, bytes), bytes);
        let is_zero = byte_field::<N>(is_zero, 1, 7, 0);
        nvfp4_header(small_floats::<N>(N::xor(sizes, N::look_up_bytes(&CLEAR, is_zero))))
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        unrolled!(for half in [0, 1] {
            put_nvfp4::<N>(blocks.words::<N>(4 + RUN * half), 2 * half, &mut put);
        });
    }
}

/// The scales have their own plane, and the low nibbles are the even weights.
struct Nvfp4Planar;

impl Decoder for Nvfp4Planar {
    type Shape = FloatGroups<32>;
    const BYTES: usize = 16;
    const ORDER: Order = Order::EvensOf16;

    #[inline(always)]
    fn steps(_: Float) -> [usize; 3] {
        [Self::BYTES, 2, 0]
    }

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, scales: &mut Scales<N>) -> Header<N> {
        let Header { scale: first, offset: second, .. } = scales.next(
            #[inline(always)]
            |pairs| {
                let words = blocks.scale_words::<N>(1);
                for word in 0..4 {
                    pairs.add(2 * word).cast::<[N::F; 4]>().write(small_floats::<N>(words[word]));
                }
                8
            },
        );
        nvfp4_header([first, second, first, second])
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        put_nvfp4::<N>(blocks.words::<N>(0), 0, &mut put);
    }
}
