//! GGUF's blocks of 256 weights.

use spillway_formats::Float;

use super::{Blocks, Format, Groups, PIECE, gather};
use crate::kernels::simd::Octet;

/// The 16 bytes that open Q4_K and Q5_K: the scale and the negated offset as `f16`, then eight
/// multipliers and eight minimums of six bits.
#[inline(always)]
unsafe fn six_bit_header<N: Octet>(blocks: &Blocks, groups: &mut Groups<N>) -> [N::F; 2] {
    // Groups 0 to 3 have a byte each. Groups 4 to 7 have a nibble of the last word each, and the
    // two spare bits of those bytes.
    let [floats, multipliers, minimums, nibbles] =
        N::load_columns(blocks.planes[0], blocks.strides[0]);
    let multipliers = [N::and(multipliers, 0x3f3f_3f3f), late_groups::<N>(nibbles, multipliers)];
    let minimums =
        [N::and(minimums, 0x3f3f_3f3f), late_groups::<N>(N::shift_right(nibbles, 4), minimums)];
    for group in 0..8 {
        let byte = N::shift_right(multipliers[group / 4], 8 * (group % 4));
        groups.multipliers[group] = N::and(byte, 0xff);
    }
    for pair in 0..4 {
        let bytes = N::shift_right(minimums[pair / 2], 16 * (pair % 2));
        groups.minimums[pair] =
            N::or(N::and(bytes, 0xff), N::and(N::shift_left(bytes, 8), 0xff_0000));
    }
    let [scale, negated_offset] = N::split_f16(floats);
    [scale, N::mul(negated_offset, N::splat(-1.0))]
}

#[inline(always)]
unsafe fn late_groups<N: Octet>(nibbles: N::I, early_groups: N::I) -> N::I {
    N::or(N::and(nibbles, 0x0f0f_0f0f), N::and(N::shift_right(early_groups, 2), 0x3030_3030))
}

#[inline(always)]
unsafe fn nibbles<N: Octet>(from: *const u8, high: usize) -> N::I {
    N::and(N::shift_right(N::load_int(from), 4 * high), 0x0f0f_0f0f)
}

/// The bits from `lowest` up of each of 32 bytes, moved above a nibble.
#[inline(always)]
unsafe fn upper_bits<N: Octet>(from: *const u8, lowest: usize, mask: u32) -> N::I {
    let bytes = N::load_int(from);
    let moved = if lowest < 4 {
        N::shift_left(bytes, 4 - lowest)
    } else {
        N::shift_right(bytes, lowest - 4)
    };
    N::and(moved, mask)
}

/// The header, then four runs of 32 bytes, each the nibbles of two pieces.
pub struct Q4K;

impl Format for Q4K {
    const WEIGHTS: usize = 256;
    const GROUP: usize = 32;
    const BYTES: usize = 144;
    const BITS: usize = 4;

    #[inline(always)]
    unsafe fn quants<N: Octet>(block: *const u8, piece: usize) -> N::I {
        nibbles::<N>(block.add(16 + piece / 2 * PIECE), piece % 2)
    }

    #[inline(always)]
    unsafe fn header<N: Octet>(blocks: &Blocks, groups: &mut Groups<N>) -> [N::F; 2] {
        six_bit_header(blocks, groups)
    }
}

/// As Q4_K, with 32 bytes before the nibbles whose bit `p` is the fifth bit of piece `p`.
pub struct Q5K;

impl Format for Q5K {
    const WEIGHTS: usize = 256;
    const GROUP: usize = 32;
    const BYTES: usize = 176;
    const BITS: usize = 5;

    #[inline(always)]
    unsafe fn quants<N: Octet>(block: *const u8, piece: usize) -> N::I {
        let low = nibbles::<N>(block.add(48 + piece / 2 * PIECE), piece % 2);
        N::or(low, upper_bits::<N>(block.add(16), piece, 0x1010_1010))
    }

    #[inline(always)]
    unsafe fn header<N: Octet>(blocks: &Blocks, groups: &mut Groups<N>) -> [N::F; 2] {
        six_bit_header(blocks, groups)
    }
}

/// 128 bytes of nibbles, 64 of upper bit pairs, 16 signed multipliers, then the scale. The quants
/// are centred on 32, so each minimum is its multiplier.
pub struct Q6K;

impl Format for Q6K {
    const WEIGHTS: usize = 256;
    const GROUP: usize = 16;
    const BYTES: usize = 210;
    const BITS: usize = 6;

    #[inline(always)]
    unsafe fn quants<N: Octet>(block: *const u8, piece: usize) -> N::I {
        let (half, quarter) = (piece / 4, piece % 4);
        let low = nibbles::<N>(block.add((2 * half + quarter % 2) * PIECE), quarter / 2);
        N::or(low, upper_bits::<N>(block.add(128 + half * PIECE), 2 * quarter, 0x3030_3030))
    }

    #[inline(always)]
    unsafe fn header<N: Octet>(blocks: &Blocks, groups: &mut Groups<N>) -> [N::F; 2] {
        let words = N::load_columns(blocks.planes[0].add(192), blocks.strides[0]);
        for group in 0..16 {
            let top_byte = N::shift_left(words[group / 4], 24 - 8 * (group % 4));
            groups.multipliers[group] = N::shift_right_signed(top_byte, 24);
        }
        for pair in 0..8 {
            let (low, high) = (groups.multipliers[2 * pair], groups.multipliers[2 * pair + 1]);
            groups.minimums[pair] = N::or(N::and(low, 0xffff), N::shift_left(high, 16));
        }
        let scale = gather::<N>(blocks.planes[0].add(208), blocks.strides[0], Float::F16);
        [scale, N::mul(scale, N::splat(-32.0))]
    }
}
