//! Encodings that store an index into a grid for every four or eight weights.
//!
//! Each opens with its scale, unless it says otherwise, and has a digit `n` for each multiplier
//! `2n + 1`. A point stays packed in 16 bits while it is looked up, so that a grid fits in a few
//! vectors. Its digits and signs then make nibbles, and a second lookup makes those quants.

use spillway_formats::Encoding;
use spillway_formats::codebooks::{iq1, iq2, iq3};

use super::bits::{
    bit_pairs, blend, byte_field, flags, looked_up, nibbles_in_order, nibbles_of, spread, xor,
};
use super::{Blocks, Decoder, Header, Order, PerDecoder, RUN, Scales, Sizes, Words};
use crate::kernels::simd::{Shuffles, Table};

pub fn find<T: PerDecoder>(encoding: Encoding) -> Option<T> {
    Some(match encoding {
        Encoding::Iq1S => T::new::<Iq1S>(),
        Encoding::Iq1M => T::new::<Iq1M>(),
        Encoding::Iq2Xxs => T::new::<Iq2Xxs>(),
        Encoding::Iq2Xs => T::new::<Iq2Xs>(),
        Encoding::Iq2S => T::new::<Iq2S>(),
        Encoding::Iq3Xxs => T::new::<Iq3Xxs>(),
        Encoding::Iq3S => T::new::<Iq3S>(),
        _ => return None,
    })
}

static IQ1: Table<2048> = Table(iq1::POINTS);
static IQ2_XXS: Table<256> = Table(iq2::XXS);
static IQ2_XS: Table<512> = Table(iq2::XS);
static IQ2_S: Table<1024> = Table(iq2::S);
static IQ3_XXS: Table<256> = even_digits_first(iq3::XXS);
static IQ3_S: Table<512> = even_digits_first(iq3::S);

const fn even_digits_first<const POINTS: usize>(mut points: [u16; POINTS]) -> Table<POINTS> {
    let mut index = 0;
    while index < POINTS {
        let point = points[index];
        points[index] = point & 0xf00f | point >> 4 & 0xf0 | point << 4 & 0xf00;
        index += 1;
    }
    Table(points)
}

/// The unsigned quant for each nibble, whose top bit is a sign. A weight is `step` times its
/// quant's distance from `zero`.
struct Values {
    quants: [i8; 16],
    step: f32,
    zero: f32,
}

impl Values {
    /// For `magnitudes` of so many `unit`s, which all differ by multiples of `gap` once signed.
    const fn signed(magnitudes: &[u8], unit: f32, gap: u8) -> Self {
        let (largest, mut quants) = (magnitudes[magnitudes.len() - 1], [0; 16]);
        let mut digit = 0;
        while digit < magnitudes.len() {
            quants[digit] = ((largest + magnitudes[digit]) / gap) as i8;
            quants[digit + 8] = ((largest - magnitudes[digit]) / gap) as i8;
            digit += 1;
        }
        Self { quants, step: unit * gap as f32, zero: largest as f32 / gap as f32 }
    }

    #[inline(always)]
    unsafe fn header<N: Shuffles>(&self, scale: N::F, digits: Words<N>) -> Header<N> {
        header(N::mul(scale, N::splat(self.step)), self.zero, digits)
    }

    /// A run's quants. Each byte of the arguments is for four weights: `even` has the digits of
    /// the first and the third, `odd` those of the others, and `signs` a bit for each.
    #[inline(always)]
    unsafe fn run<N: Shuffles>(&self, [even, odd]: [N::I; 2], signs: N::I) -> Words<N> {
        let even = N::or(even, N::look_up_bytes(&const { sign_bits(0) }, signs));
        let odd = N::or(odd, N::look_up_bytes(&const { sign_bits(1) }, signs));
        let nibbles = [
            byte_field::<N>(even, 4, 0, 0),
            byte_field::<N>(odd, 4, 0, 0),
            byte_field::<N>(even, 4, 4, 0),
            byte_field::<N>(odd, 4, 4, 0),
        ];
        looked_up::<N>(&self.quants, nibbles)
    }
}

const IQ2_VALUES: Values = Values::signed(&iq2::MAGNITUDES, 0.125, 1);
const IQ3_XXS_VALUES: Values = Values::signed(&iq3::XXS_MAGNITUDES, 0.25, 2);
const IQ3_S_VALUES: Values = Values::signed(&iq3::S_MAGNITUDES, 1.0, 2);

/// For four signs, the `first` and the one two later, at the tops of a byte's nibbles.
const fn sign_bits(first: usize) -> [i8; 16] {
    let mut bytes = [0; 16];
    let mut signs = 0;
    while signs < 16 {
        bytes[signs] = ((signs >> first & 1) << 3 | (signs >> first & 4) << 5) as i8;
        signs += 1;
    }
    bytes
}

#[inline(always)]
unsafe fn header<N: Shuffles>(scale: N::F, zero: f32, mut digits: Words<N>) -> Header<N> {
    for word in 0..4 {
        digits[word] = N::or(N::shift_left(digits[word], 1), N::splat_int(0x0101_0101));
    }
    Header::centred(scale, zero, digits)
}

/// The top nibbles of eight words, as bytes.
#[inline(always)]
unsafe fn top_nibbles<N: Shuffles>(words: &[N::I; 8]) -> Words<N> {
    let mut bytes = [N::splat_int(0); 4];
    unrolled!(for at in [0, 1, 2, 3, 4, 5, 6, 7] {
        let moved = N::shift_right(words[at], 28 - at % 4 * 8);
        bytes[at / 4] = N::or(bytes[at / 4], N::and(moved, 15 << (at % 4 * 8)));
    });
    bytes
}

/// Gives each byte of seven signs its eighth, which makes the number of minus signs even.
#[inline(always)]
unsafe fn completed<N: Shuffles>(sevens: N::I) -> N::I {
    const X: i8 = i8::MIN;
    const PARITY: [i8; 16] = [0, X, X, 0, X, 0, 0, X, X, 0, 0, X, 0, X, X, 0];
    let folded = byte_field::<N>(N::xor(sevens, N::shift_right(sevens, 4)), 4, 0, 0);
    N::or(sevens, N::look_up_bytes(&PARITY, folded))
}

/// The even bytes of `low` and `high` in pairs, and the odd ones. It is its own inverse.
#[inline(always)]
unsafe fn zipped<N: Shuffles>(low: N::I, high: N::I) -> [N::I; 2] {
    [
        blend::<N>(0xff_00ff, low, N::shift_left(high, 8)),
        blend::<N>(0xff_00ff, N::shift_right(low, 8), high),
    ]
}

/// The indices of two runs of eight-weight points, from their low and their high bytes.
#[inline(always)]
unsafe fn index_pairs<N: Shuffles>(low: N::I, high: N::I) -> [N::I; 2] {
    let (first, second) = ([0, 0, 1, 1], [2, 2, 3, 3]);
    [
        blend::<N>(0xff_00ff, N::pick_bytes(low, first), N::pick_bytes(high, first)),
        blend::<N>(0xff_00ff, N::pick_bytes(low, second), N::pick_bytes(high, second)),
    ]
}

/// A word for each 32 weights, from byte `start` on.
#[inline(always)]
unsafe fn eight_words<N: Shuffles>(blocks: &Blocks, start: usize) -> [N::I; 8] {
    let ([a, b, c, d], [e, f, g, h]) = (blocks.words::<N>(start), blocks.words::<N>(start + RUN));
    [a, b, c, d, e, f, g, h]
}

/// Two words for each 32 weights, from byte 2 on: all the first ones, and all the second ones.
#[inline(always)]
unsafe fn word_pairs<N: Shuffles>(blocks: &Blocks) -> [[N::I; 8]; 2] {
    let [a, b, c, d, e, f, g, h] = eight_words::<N>(blocks, 2);
    let [i, j, k, l, m, n, o, p] = eight_words::<N>(blocks, 34);
    [[a, c, e, g, i, k, m, o], [b, d, f, h, j, l, n, p]]
}

/// Puts IQ2's runs. A run's points have the bytes of `signs` that `owners` lists.
#[inline(always)]
unsafe fn put_iq2<N: Shuffles, const POINTS: usize>(
    grid: &Table<POINTS>,
    mut points: [[N::I; 2]; 8],
    (signs, owners): ([N::I; 8], [[u8; 2]; 2]),
    mut put: impl FnMut(usize, Words<N>),
) {
    N::look_up_halves(grid, points.as_flattened_mut());
    for group in 0..8 {
        unrolled!(for side in [0, 1] {
            let digits = points[group][side];
            let digits =
                [N::and(digits, 0x3333_3333), N::and(N::shift_right(digits, 2), 0x3333_3333)];
            let signs = nibbles_of::<N>(signs[group], owners[side]);
            put(2 * group + side, IQ2_VALUES.run::<N>(digits, signs));
        });
    }
}

const IN_ORDER: [[u8; 2]; 2] = [[0, 1], [2, 3]];

/// For each 32 weights, four indices, then a word with four times seven signs and the digit.
struct Iq2Xxs;

impl Decoder for Iq2Xxs {
    type Shape = Sizes<256, 32, 7, true>;
    const BYTES: usize = 66;
    const ORDER: Order = Order::Quarters;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        IQ2_VALUES.header(blocks.half::<N>(0), top_nibbles::<N>(&word_pairs::<N>(blocks)[1]))
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, put: impl FnMut(usize, Words<N>)) {
        let ([lows, mut signs], none) = (word_pairs::<N>(blocks), N::splat_int(0));
        let mut indices = [[none; 2]; 8];
        for group in 0..8 {
            indices[group] = index_pairs::<N>(lows[group], none);
            signs[group] = completed::<N>(spread::<N>(signs[group], 7));
        }
        put_iq2::<N, _>(&IQ2_XXS, indices, (signs, IN_ORDER), put);
    }
}

/// For each point, an index of nine bits and seven signs; then 16 digits.
struct Iq2Xs;

impl Decoder for Iq2Xs {
    type Shape = Sizes<256, 16, 7, true>;
    const BYTES: usize = 74;
    const ORDER: Order = Order::Quarters;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        let [.., first, second] = blocks.words::<N>(58);
        IQ2_VALUES.header(blocks.half::<N>(0), nibbles_in_order::<N>(first, second))
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, put: impl FnMut(usize, Words<N>)) {
        let [firsts, seconds] = word_pairs::<N>(blocks);
        let (mut indices, mut signs) = ([[firsts[0]; 2]; 8], firsts);
        for group in 0..8 {
            let (first, second) = (firsts[group], seconds[group]);
            indices[group] = [N::and(first, 0x1ff_01ff), N::and(second, 0x1ff_01ff)];
            signs[group] = completed::<N>(byte_field::<N>(zipped::<N>(first, second)[1], 7, 1, 0));
        }
        put_iq2::<N, _>(&IQ2_XS, indices, (signs, [[0, 2], [1, 3]]), put);
    }
}

/// The low bytes of 32 indices, 256 signs, the indices' upper bit pairs, then 16 digits.
struct Iq2S;

impl Decoder for Iq2S {
    type Shape = Sizes<256, 16, 7, true>;
    const BYTES: usize = 82;
    const ORDER: Order = Order::Quarters;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        let [.., first, second] = blocks.words::<N>(66);
        IQ2_VALUES.header(blocks.half::<N>(0), nibbles_in_order::<N>(first, second))
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, put: impl FnMut(usize, Words<N>)) {
        let (lows, highs) = (eight_words::<N>(blocks, 2), blocks.words::<N>(66));
        let mut indices = [[lows[0]; 2]; 8];
        unrolled!(for group in [0, 1, 2, 3, 4, 5, 6, 7] {
            let high = spread::<N>(N::shift_right(highs[group / 4], group % 4 * 8), 2);
            indices[group] = index_pairs::<N>(lows[group], high);
        });
        put_iq2::<N, _>(&IQ2_S, indices, (eight_words::<N>(blocks, 34), IN_ORDER), put);
    }
}

/// Puts IQ3's runs. Each has the indices of its even points, and those of its odd ones.
#[inline(always)]
unsafe fn put_iq3<N: Shuffles, const POINTS: usize>(
    (grid, values): (&Table<POINTS>, &Values),
    mut points: [[N::I; 2]; 16],
    signs: [N::I; 8],
    mut put: impl FnMut(usize, Words<N>),
) {
    N::look_up_halves(grid, points.as_flattened_mut());
    for group in 0..8 {
        unrolled!(for side in [0, 1] {
            let ([even, odd], signs) = (points[2 * group + side], signs[group]);
            let signs = nibbles_of::<N>(signs, IN_ORDER[side]);
            put(2 * group + side, values.run::<N>(zipped::<N>(even, odd), signs));
        });
    }
}

/// 64 indices; then for each 32 weights, a word with four times seven signs and the digit.
struct Iq3Xxs;

impl Decoder for Iq3Xxs {
    type Shape = Sizes<256, 32, 6, true>;
    const BYTES: usize = 98;
    const ORDER: Order = Order::Quarters;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        IQ3_XXS_VALUES.header(blocks.half::<N>(0), top_nibbles::<N>(&eight_words::<N>(blocks, 66)))
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, put: impl FnMut(usize, Words<N>)) {
        let (mut signs, none) = (eight_words::<N>(blocks, 66), N::splat_int(0));
        for group in 0..8 {
            signs[group] = completed::<N>(spread::<N>(signs[group], 7));
        }
        let mut indices = [[none; 2]; 16];
        for quarter in 0..4 {
            let lows = blocks.words::<N>(2 + RUN * quarter);
            for run in 0..4 {
                indices[4 * quarter + run] = zipped::<N>(lows[run], none);
            }
        }
        put_iq3::<N, _>((&IQ3_XXS, &IQ3_XXS_VALUES), indices, signs, put);
    }
}

/// The low bytes of 64 indices, their ninth bits, 256 signs, then eight digits.
struct Iq3S;

impl Decoder for Iq3S {
    type Shape = Sizes<256, 32, 4, true>;
    const BYTES: usize = 110;
    const ORDER: Order = Order::Quarters;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        let digits = nibbles_in_order::<N>(blocks.words::<N>(94)[3], N::splat_int(0));
        IQ3_S_VALUES.header(blocks.half::<N>(0), digits)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, put: impl FnMut(usize, Words<N>)) {
        let ninth_bits = blocks.words::<N>(66);
        let mut indices = [[N::splat_int(0); 2]; 16];
        unrolled!(for quarter in [0, 1, 2, 3] {
            let lows = blocks.words::<N>(2 + RUN * quarter);
            let highs = flags::<N>(ninth_bits[quarter / 2], quarter % 2, 1);
            for run in 0..4 {
                indices[4 * quarter + run] = zipped::<N>(lows[run], highs[run]);
            }
        });
        put_iq3::<N, _>((&IQ3_S, &IQ3_S_VALUES), indices, eight_words::<N>(blocks, 74), put);
    }
}

/// IQ1's weights are -1, 0 or 1, plus or minus an eighth. In eighths, they are these quants less 9:
/// eight times the digit, and two more for a plus.
#[inline(always)]
unsafe fn iq1_header<N: Shuffles>(scale: N::F, digits: Words<N>) -> Header<N> {
    header(N::mul(scale, N::splat(0.125)), 9.0, digits)
}

/// Puts IQ1's runs. For each point, `highs` has the index's upper three bits, and then the sign.
#[inline(always)]
unsafe fn put_iq1<N: Shuffles>(
    lows: [N::I; 8],
    highs: [N::I; 8],
    mut put: impl FnMut(usize, Words<N>),
) {
    let mut points = [[lows[0]; 2]; 8];
    for group in 0..8 {
        points[group] = index_pairs::<N>(lows[group], byte_field::<N>(highs[group], 3, 0, 0));
    }
    N::look_up_halves(&IQ1, points.as_flattened_mut());
    for group in 0..8 {
        let pluses = N::xor(byte_field::<N>(highs[group], 1, 3, 1), N::splat_int(0x0202_0202));
        unrolled!(for side in [0, 1] {
            let [first, second] = IN_ORDER[side];
            let pluses = N::pick_bytes(pluses, [first, first, second, second]);
            put(2 * group + side, xor::<N>(bit_pairs::<N>(points[group][side], 3), [pluses; 4]));
        });
    }
}

/// The low bytes of 32 indices. Then 16 bits for each 32 weights: four indices' upper three bits,
/// a digit of three bits, and the sign.
struct Iq1S;

impl Decoder for Iq1S {
    type Shape = Sizes<256, 32, 5, true>;
    const BYTES: usize = 50;
    const ORDER: Order = Order::Quarters;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        let (words, mut digits) = (blocks.words::<N>(34), [N::splat_int(0); 4]);
        for word in 0..2 {
            let first = N::pick_bytes(words[2 * word], [1, 3, 1, 3]);
            let second = N::pick_bytes(words[2 * word + 1], [1, 3, 1, 3]);
            digits[word] = byte_field::<N>(blend::<N>(0xffff, first, second), 3, 4, 0);
        }
        iq1_header(blocks.half::<N>(0), digits)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, put: impl FnMut(usize, Words<N>)) {
        let (words, mut highs) = (blocks.words::<N>(34), [N::splat_int(0); 8]);
        unrolled!(for group in [0, 1, 2, 3, 4, 5, 6, 7] {
            let bits = N::shift_right(words[group / 2], group % 2 * 16);
            let sign = byte_field::<N>(N::pick_bytes(bits, [1; 4]), 1, 7, 3);
            highs[group] = N::or(spread::<N>(bits, 3), sign);
        });
        put_iq1::<N>(eight_words::<N>(blocks, 2), highs, put);
    }
}

/// The low bytes of 32 indices, then a nibble for each, as [`put_iq1`] takes them. Then 16 bits for
/// each 64 weights: four digits of three bits, and a nibble of the scale.
struct Iq1M;

impl Decoder for Iq1M {
    type Shape = Sizes<256, 16, 5, true>;
    const BYTES: usize = 56;
    const ORDER: Order = Order::Quarters;

    #[inline(always)]
    unsafe fn header<N: Shuffles>(blocks: &Blocks, _: &mut Scales<N>) -> Header<N> {
        let words = blocks.words::<N>(40);
        let (mut digits, mut scale) = (words, N::splat_int(0));
        unrolled!(for at in [0, 1, 2, 3] {
            let bits = N::shift_right(words[2 + at / 2], at % 2 * 16);
            digits[at] = spread::<N>(bits, 3);
            scale = N::or(scale, N::shift_right(N::and(bits, 0xf000), 12 - 4 * at));
        });
        iq1_header(N::split_f16(scale)[0], digits)
    }

    #[inline(always)]
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, put: impl FnMut(usize, Words<N>)) {
        let (words, mut highs) = (blocks.words::<N>(32), [N::splat_int(0); 8]);
        unrolled!(for group in [0, 1, 2, 3, 4, 5, 6, 7] {
            highs[group] = nibbles_of::<N>(words[group / 2], IN_ORDER[group % 2]);
        });
        put_iq1::<N>(eight_words::<N>(blocks, 0), highs, put);
    }
}
