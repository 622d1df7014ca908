//! Activations as signed bytes, as in `quantize.cuh`.

use bytemuck::{Pod, Zeroable};
use spillway_cpu::parts::Order;

use crate::gating::{ORIGIN, reciprocal};

/// A run of activations shares one scale, and the runs of a segment are summed in one chain.
pub const RUN: usize = 32;
pub const RUNS: usize = 8;
pub const SEGMENT: usize = RUN * RUNS;

/// What the card sends.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    quants: [[i8; RUN]; RUNS],
    /// Each run's scale, and its sum of quants times that scale.
    factors: [[f32; 2]; RUNS],
}

/// What a product reads.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    /// In the order of the weights' decoder.
    pub quants: [i8; RUN],
    /// Of each half.
    pub sums: [i16; 2],
    pub scale: f32,
    pub total: f32,
}

impl Run {
    /// Run number `run` of a token.
    #[inline(always)]
    pub fn of(token: &[Segment], run: usize, order: Order) -> Self {
        let Segment { quants, factors } = &token[run / RUNS];
        Self::new(&quants[run % RUNS], factors[run % RUNS][0], order)
    }

    #[inline(always)]
    pub fn rounded(values: &[f32; RUN], order: Order) -> Self {
        let mut bits = 0;
        for value in values {
            bits = bits.max(value.abs().to_bits());
        }
        let largest = f32::from_bits(bits);
        let scale = largest * (1.0 / 127.0);
        let inverse = if largest > 1e-30 { reciprocal(scale) } else { 0.0 };
        let mut quants = [0; RUN];
        for at in 0..RUN {
            quants[at] = (values[at] * inverse + ORIGIN).to_bits() as i8;
        }
        Self::new(&quants, scale, order)
    }

    #[inline(always)]
    fn new(natural: &[i8; RUN], scale: f32, order: Order) -> Self {
        let mut sums = [0; 2];
        for half in 0..2 {
            for at in 0..RUN / 2 {
                sums[half] += i16::from(natural[RUN / 2 * half + at]);
            }
        }
        let quants = match order {
            Order::Natural => *natural,
            Order::EvensOf32 => dealt::<32, 2>(natural),
            Order::EvensOf16 => dealt::<16, 2>(natural),
            Order::Quarters => dealt::<16, 4>(natural),
        };
        Self { quants, sums, scale, total: scale * f32::from(sums[0] + sums[1]) }
    }
}

/// Deals each `COUNT` quants out to so many piles.
#[inline(always)]
fn dealt<const COUNT: usize, const PILES: usize>(natural: &[i8; RUN]) -> [i8; RUN] {
    let mut quants = [0; RUN];
    for at in 0..RUN {
        quants[at / COUNT * COUNT + at % PILES * (COUNT / PILES) + at % COUNT / PILES] =
            natural[at];
    }
    quants
}
