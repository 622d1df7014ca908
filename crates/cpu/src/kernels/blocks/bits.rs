//! Ways to take fields out of each lane's bytes.

use super::Words;
use crate::kernels::simd::Shuffles;

/// `count` bits of each byte, moved from bit `from` to bit `to`, with the others cleared.
#[inline(always)]
pub unsafe fn byte_field<N: Shuffles>(word: N::I, count: usize, from: usize, to: usize) -> N::I {
    let moved =
        if from < to { N::shift_left(word, to - from) } else { N::shift_right(word, from - to) };
    N::and(moved, (((1 << count) - 1) << to) * 0x0101_0101)
}

/// The same for four words.
#[inline(always)]
pub unsafe fn field<N: Shuffles>(
    mut words: Words<N>,
    count: usize,
    from: usize,
    to: usize,
) -> Words<N> {
    for word in 0..4 {
        words[word] = byte_field::<N>(words[word], count, from, to);
    }
    words
}

/// The low nibbles of the bytes if `high` is 0, and the high ones if it is 1.
#[inline(always)]
pub unsafe fn nibbles<N: Shuffles>(words: Words<N>, high: usize) -> Words<N> {
    field::<N>(words, 4, 4 * high, 0)
}

/// The 16 bit pairs of a word, in [`super::Order::Quarters`], moved to bit `to`.
#[inline(always)]
pub unsafe fn bit_pairs<N: Shuffles>(word: N::I, to: usize) -> Words<N> {
    let mut words = [word; 4];
    unrolled!(for pair in [0, 1, 2, 3] {
        words[pair] = byte_field::<N>(word, 2, 2 * pair, to);
    });
    words
}

/// Joins fields, or flips bits.
#[inline(always)]
pub unsafe fn xor<N: Shuffles>(mut words: Words<N>, other: Words<N>) -> Words<N> {
    for word in 0..4 {
        words[word] = N::xor(words[word], other[word]);
    }
    words
}

/// The bits of `mask` from `first`, and the others from `second`.
#[inline(always)]
pub unsafe fn blend<N: Shuffles>(mask: u32, first: N::I, second: N::I) -> N::I {
    N::or(N::and(first, mask), N::and(second, !mask))
}

/// A byte for each bit in one `half` of each lane: `value` where it is set, and otherwise zero.
#[inline(always)]
pub unsafe fn flags<N: Shuffles>(bits: N::I, half: usize, value: u8) -> Words<N> {
    let mut words = [bits; 4];
    for word in 0..4 {
        words[word] = N::spread_nibble(bits, 4 * half + word, value);
    }
    words
}

/// A byte for each of the four lowest fields of `width` bits.
#[inline(always)]
pub unsafe fn spread<N: Shuffles>(fields: N::I, width: usize) -> N::I {
    let halves = blend::<N>(0xffff, fields, N::shift_left(fields, 16 - 2 * width));
    let bytes = blend::<N>(0xff_00ff, halves, N::shift_left(halves, 8 - width));
    byte_field::<N>(bytes, width, 0, 0)
}

/// The low and the high nibble of one byte of each lane, then those of another.
#[inline(always)]
pub unsafe fn nibbles_of<N: Shuffles>(packed: N::I, [first, second]: [u8; 2]) -> N::I {
    let twice = N::pick_bytes(packed, [first, first, second, second]);
    N::and(blend::<N>(0xff_00ff, twice, N::shift_right(twice, 4)), 0x0f0f_0f0f)
}

/// The nibbles of two words, in order, as bytes.
#[inline(always)]
pub unsafe fn nibbles_in_order<N: Shuffles>(first: N::I, second: N::I) -> Words<N> {
    [
        nibbles_of::<N>(first, [0, 1]),
        nibbles_of::<N>(first, [2, 3]),
        nibbles_of::<N>(second, [0, 1]),
        nibbles_of::<N>(second, [2, 3]),
    ]
}

/// The table's entry for each byte, which is under 16.
#[inline(always)]
pub unsafe fn looked_up<N: Shuffles>(table: &[i8; 16], mut words: Words<N>) -> Words<N> {
    for word in 0..4 {
        words[word] = N::look_up_bytes(table, words[word]);
    }
    words
}
