//! Activations as signed bytes, for the integer dot products.

use bytemuck::{Pod, Zeroable};
use spillway_formats::Encoding;

use super::blocks::{self, Decoder, PerDecoder, Shape};
use super::simd::{Isa, Octet};

/// Activations in a [`Stretch`]: the largest block of any encoding.
pub const STRETCH: usize = 256;

/// Up to 256 activations, scaled in the blocks and summed in the groups of the weights they meet.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(32))]
pub struct Stretch {
    /// From -127 to 127.
    pub quants: [i8; STRETCH],
    /// Each group's sum of quants.
    pub sums: [i16; 16],
    /// Each block's scale, and its sum of quants times that scale.
    pub scales: [f32; 8],
    pub totals: [f32; 8],
}

/// The block and group sizes that an encoding wants of its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grain {
    block: usize,
    group: usize,
    order: Order,
}

/// How quants are arranged. The input takes the order in which the weights are cheapest to decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Natural,
    /// Of each 32, the even ones and then the odd ones.
    EvensOf32,
    EvensOf16,
    /// Of each 16, the first of every four, then the second, and so on.
    Quarters,
}

impl Grain {
    /// `None` for float weights, which take their input as it is.
    pub fn of(encoding: Encoding) -> Option<Self> {
        blocks::find(encoding)
    }
}

impl PerDecoder for Grain {
    fn new<B: Decoder>() -> Self {
        Self { block: B::Shape::WEIGHTS, group: B::Shape::GROUP, order: B::ORDER }
    }
}

/// Quantizes one token's activations.
pub fn quantize<S: Isa>(isa: S, out: &mut [Stretch], row: &[f32], grain: Grain) {
    assert!(out.len() == row.len().div_ceil(STRETCH) && row.len().is_multiple_of(grain.block));
    isa.enter(
        #[inline(always)]
        || {
            for (stretch, floats) in out.iter_mut().zip(row.chunks(STRETCH)) {
                stretch.sums = [0; 16];
                for (block, floats) in floats.chunks_exact(grain.block).enumerate() {
                    // SAFETY: `isa` vouches for the instructions, and a block is whole pieces.
                    unsafe { quantize_block::<S::Narrow>(stretch, block, floats, grain) };
                }
            }
        },
    );
}

#[inline(always)]
unsafe fn quantize_block<N: Octet>(out: &mut Stretch, block: usize, floats: &[f32], grain: Grain) {
    let (mut high, mut low) = (N::splat(0.0), N::splat(0.0));
    for lanes in floats.chunks_exact(8) {
        let lanes = N::load(lanes.as_ptr());
        (high, low) = (N::max(high, lanes), N::min(low, lanes));
    }
    let largest = N::largest(N::max(high, N::sub(N::splat(0.0), low)));
    // Any smaller, and the inverse could overflow.
    let inverse = N::splat(if largest > 1e-30 { 127.0 / largest } else { 0.0 });
    let mut total = 0;
    for (piece, floats) in floats.chunks_exact(32).enumerate() {
        let start = block * grain.block + 32 * piece;
        let mut quants = [N::splat_int(0); 4];
        for vector in 0..4 {
            quants[vector] = N::round(N::mul(N::load(floats.as_ptr().add(8 * vector)), inverse));
        }
        let bytes = N::pack_bytes(quants);
        let bytes = match grain.order {
            Order::Natural => bytes,
            Order::EvensOf32 => N::evens_first(bytes),
            Order::EvensOf16 => {
                N::reorder(bytes, &[0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15])
            }
            Order::Quarters => {
                N::reorder(bytes, &[0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15])
            }
        };
        N::store_int(out.quants[start..start + 32].as_mut_ptr().cast(), bytes);
        for half in 0..2 {
            let sum = N::sum_int(N::add_int(quants[2 * half], quants[2 * half + 1])) as i16;
            let group = &mut out.sums[(start + 16 * half) >> grain.group.trailing_zeros()];
            *group = group.wrapping_add(sum);
            total += i32::from(sum);
        }
    }
    out.scales[block] = largest / 127.0;
    out.totals[block] = out.scales[block] * total as f32;
}
