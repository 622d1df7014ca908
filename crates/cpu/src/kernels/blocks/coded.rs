//! Encodings whose quants are indices into a table of values.

use spillway_formats::codebooks::{IQ3_S_GRID, IQ4_VALUES, MXFP4_VALUES};
use spillway_formats::{Encoding, Float};

use super::simple::centred;
use super::{
    Blocks, CENTRED_TOPS, Decoder, Header, PerDecoder, RUN, Scales, Sizes, Words, flags, nibbles,
    xor,
};
use crate::kernels::simd::Shuffles;

pub fn find<T: PerDecoder>(encoding: Encoding) -> Option<T> {
    Some(match encoding {
        Encoding::Iq3S => T::new::<Iq3S>(),
        Encoding::Iq4Nl => T::new::<Iq4Nl>(),
        Encoding::Iq4Xs => T::new::<Iq4Xs>(),
        Encoding::Mxfp4 => T::new::<Mxfp4>(),
        Encoding::Mxfp4Planar => T::new::<Mxfp4Planar>(),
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
        let mut quants = nibbles::<N>(words, run);
        for word in 0..4 {
            quants[word] = N::look_up_bytes(values, quants[word]);
        }
        put(first + run, quants);
    });
}

/// The eight nibbles of each lane, in order, as bytes.
#[inline(always)]
unsafe fn nibbles_in_order<N: Shuffles>(packed: N::I) -> Words<N> {
    let mut words = [N::splat_int(0); 4];
    for word in 0..2 {
        let first = 2 * word as u8;
        let twice = N::pick_bytes(packed, [first, first, first + 1, first + 1]);
        words[word] = N::or(N::and(twice, 0xf_000f), N::and(N::shift_right(twice, 4), 0xf00_0f00));
    }
    words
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
        let mut multipliers = nibbles_in_order::<N>(lows);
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

/// The scale; the low bytes of 64 indices, and their ninth bits; 256 signs; eight nibbles `n`, each
/// for the multiplier `2n + 1`. It is bound by the loads from the grid.
///
/// The values are the odd numbers from -15 to 15, so they are quants of four bits centred on 7.5,
/// and flipping a quant's bits negates it.
struct Iq3S;

/// The grid as such quants.
static IQ3_QUANTS: [u32; 512] = {
    let mut quants = IQ3_S_GRID;
    let mut index = 0;
    while index < quants.len() {
        quants[index] = (quants[index] + 0x0f0f_0f0f) / 2;
        index += 1;
    }
    quants
};

impl Decoder for Iq3S {
    type Shape = Sizes<256, 32, 4, true>;
    const BYTES: usize = 110;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        let mut multipliers = nibbles_in_order::<N>(blocks.words::<N>(94)[3]);
        for word in 0..2 {
            let doubled = N::shift_left(multipliers[word], 1);
            multipliers[word] = N::or(doubled, N::splat_int(0x0101_0101));
        }
        Header::centred(N::mul(blocks.half::<N>(0), N::splat(2.0)), 7.5, multipliers)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, mut put: impl FnMut(usize, Words<N>)) {
        // For each run, the indices of its even words and those of its odd words, 16 bits each.
        let mut indices = [[N::splat_int(0); 2]; 16];
        let ninth_bits = blocks.words::<N>(66);
        unrolled!(for quarter in [0, 1, 2, 3] {
            let lows = blocks.words::<N>(2 + RUN * quarter);
            let highs = flags::<N>(ninth_bits[quarter / 2], quarter % 2, 1);
            for run in 0..4 {
                let (low, high) = (lows[run], highs[run]);
                indices[4 * quarter + run] = [
                    N::or(N::and(low, 0xff_00ff), N::and(N::shift_left(high, 8), 0x100_0100)),
                    N::or(N::and(N::shift_right(low, 8), 0xff_00ff), N::and(high, 0x100_0100)),
                ];
            }
        });
        let signs = [blocks.words::<N>(74), blocks.words::<N>(90)];
        // Taking the indices from memory costs less than taking them out of registers.
        let indices = std::hint::black_box(&indices);
        for group in 0..8 {
            unrolled!(for side in [0, 1] {
                let run = 2 * group + side;
                let mut quants = [N::splat_int(0); 4];
                for word in 0..4 {
                    let lanes = (&raw const indices[run][word % 2]).cast();
                    quants[word] = N::look_up_words(IQ3_QUANTS.as_ptr(), lanes, word / 2);
                }
                put(run, xor::<N>(quants, flags::<N>(signs[group / 4][group % 4], side, 15)));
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
    const EVENS_FIRST: bool = true;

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
