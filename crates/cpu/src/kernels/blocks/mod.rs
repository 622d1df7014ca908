//! Block decoders. To the shared loops, every quantized format is
//!
//! ```text
//! weight = scale * multiplier[group] * quant + offset * minimum[group]
//! ```
//!
//! with two floats a block and two small integers a group. A block's products are summed exactly,
//! in integers, so the order of the work inside a block never shows in the result.

mod affine;
mod k_quants;
mod simple;

pub use affine::Affine;
pub use k_quants::{Q4K, Q5K, Q6K};
pub use simple::{Q4_0, Q5_0, Q5_1, Q8_0};
use spillway_formats::Float;

use super::quantize::Stretch;
use super::simd::{Lanes, Octet};

/// Weights in one vector of bytes.
pub const PIECE: usize = 32;

/// The same block in each of eight rows.
#[derive(Clone, Copy)]
pub struct Blocks {
    /// The first row's block, in each plane.
    pub planes: [*const u8; 3],
    /// From row to row, in each plane.
    pub strides: [usize; 3],
    /// The type of the scales and biases, if they have planes of their own.
    pub float: Float,
}

impl Blocks {
    #[inline(always)]
    pub unsafe fn row(&self, row: usize) -> *const u8 {
        self.planes[0].add(row * self.strides[0])
    }

    #[inline(always)]
    pub fn advance<B: Format>(&mut self) {
        self.planes[0] = self.planes[0].wrapping_add(B::BYTES);
        if B::PLANAR {
            self.planes[1] = self.planes[1].wrapping_add(self.float.bytes());
            self.planes[2] = self.planes[2].wrapping_add(self.float.bytes());
        }
    }
}

/// The integers of eight blocks' groups, a row to a lane.
pub struct Groups<N: Octet> {
    pub multipliers: [N::I; 16],
    /// Two groups to a lane, 16 bits each.
    pub minimums: [N::I; 8],
}

impl<N: Octet> Groups<N> {
    #[inline(always)]
    pub unsafe fn zeroed() -> Self {
        Self { multipliers: [N::splat_int(0); 16], minimums: [N::splat_int(0); 8] }
    }
}

pub trait Format {
    /// Weights in a block, and in a group. A block of one group has no multiplier or minimum.
    const WEIGHTS: usize;
    const GROUP: usize = Self::WEIGHTS;
    /// Bytes of a block in the first plane.
    const BYTES: usize;
    /// Quants of 8 bits are signed; the others are not.
    const BITS: usize;
    const HAS_OFFSET: bool = true;
    /// Whether the scales and offsets have planes of their own.
    const PLANAR: bool = false;

    const GROUPS: usize = Self::WEIGHTS / Self::GROUP;
    const PIECES: usize = Self::WEIGHTS / PIECE;

    /// One piece of a block's quants, a byte each.
    unsafe fn quants<N: Octet>(block: *const u8, piece: usize) -> N::I;

    /// The scale and the offset of eight blocks. A format with groups also fills `groups`.
    unsafe fn header<N: Octet>(blocks: &Blocks, groups: &mut Groups<N>) -> [N::F; 2];
}

/// A partial sum with one more vector of products.
#[inline(always)]
pub unsafe fn dot_add<B: Format, L: Lanes>(partial: L::I, weights: L::I, inputs: L::I) -> L::I {
    if B::BITS == 8 {
        L::dot_add_signed(partial, weights, inputs)
    } else {
        L::dot_add(partial, weights, inputs)
    }
}

/// Adds block number `block` of a stretch to some rows' sums, a row to a lane. This is the only
/// rounding in a quantized product, and decode and prefill share it.
#[inline(always)]
pub unsafe fn accumulate<B: Format, L: Lanes>(
    sums: L::F,
    mut products: L::I,
    [scale, offset]: [L::F; 2],
    minimums: *const L::I,
    input: &Stretch,
    block: usize,
) -> L::F {
    if B::BITS == 8 && L::SHIFTS_SIGNED {
        products = L::add_int(products, L::splat_int(-128 * i32::from(input.sums[block])));
    }
    let input_scale = L::splat(input.scales[block]);
    let sums = L::fma(L::mul(scale, input_scale), L::to_float(products), sums);
    if !B::HAS_OFFSET {
        return sums;
    }
    if B::GROUPS == 1 {
        return L::fma(offset, L::splat(input.totals[block]), sums);
    }
    let mut weighted = L::splat_int(0);
    for pair in 0..B::GROUPS / 2 {
        let input_sums = input.sums.as_ptr().cast::<i32>().add(pair).read();
        weighted = L::pair_dot(weighted, minimums.add(pair).read(), L::splat_int(input_sums));
    }
    L::fma(L::mul(offset, input_scale), L::to_float(weighted), sums)
}

/// One float from each of eight rows.
#[inline(always)]
unsafe fn gather<N: Octet>(from: *const u8, stride: usize, float: Float) -> N::F {
    #[inline(always)]
    unsafe fn column<T: Copy + Default>(from: *const u8, stride: usize) -> [T; 8] {
        let mut column = [T::default(); 8];
        for row in 0..8 {
            column[row] = from.add(row * stride).cast::<T>().read_unaligned();
        }
        column
    }
    match float {
        Float::F32 => N::load(column(from, stride).as_ptr()),
        Float::F16 => N::load_f16(column(from, stride).as_ptr()),
        Float::Bf16 => N::load_bf16(column(from, stride).as_ptr()),
    }
}
