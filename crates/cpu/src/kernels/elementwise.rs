//! Kernels over one row of activations. A row of any length is taken a vector at a time, its tail
//! through a padded copy.

use spillway_ops::{Activation, Gating};

use super::simd::{Isa, Lanes};

/// `e^x` to about one unit in the last place: a power of two times a Taylor series. It is zero
/// under -87.7, and never infinite.
#[inline(always)]
pub(super) unsafe fn exp<L: Lanes>(x: L::F) -> L::F {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let x = L::min(L::splat(88.0), L::max(L::splat(-88.0), x));
    let exponent = L::round(L::mul(x, L::splat(std::f32::consts::LOG2_E)));
    let twos = L::to_float(exponent);
    let rest = L::fma(twos, L::splat(-LN_2_LOW), L::fma(twos, L::splat(-LN_2_HIGH), x));
    let mut series = L::splat(1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = L::fma(series, rest, L::splat(1.0 / factorial));
    }
    L::mul(series, L::power_of_two(exponent))
}

/// `value * sigmoid(x)`.
#[inline(always)]
pub(super) unsafe fn times_sigmoid<L: Lanes>(value: L::F, x: L::F) -> L::F {
    L::div(value, L::add(L::splat(1.0), exp::<L>(L::sub(L::splat(0.0), x))))
}

/// `cap * tanh(x / cap)`.
#[inline(always)]
unsafe fn capped<L: Lanes>(x: L::F, cap: L::F) -> L::F {
    L::sub(times_sigmoid::<L>(L::add(cap, cap), L::mul(x, L::div(L::splat(2.0), cap))), cap)
}

/// What GELU takes the sigmoid of.
#[inline(always)]
unsafe fn gelu_argument<L: Lanes>(x: L::F) -> L::F {
    const SLOPE: f32 = std::f32::consts::SQRT_2 * std::f32::consts::FRAC_2_SQRT_PI;
    L::mul(x, L::fma(L::mul(x, x), L::splat(SLOPE * 0.044715), L::splat(SLOPE)))
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// Up to a vector of floats, padded with zeros.
#[inline(always)]
unsafe fn load_padded<L: Lanes>(floats: &[f32]) -> L::F {
    let mut padded = [0.0; 16];
    padded[..floats.len()].copy_from_slice(floats);
    L::load(padded.as_ptr())
}

/// Defines a kernel `x = formula(x, y)` over two rows of one length.
macro_rules! combine {
    ($(#[$doc:meta])* $name:ident($x:ident, $y:ident $(, $scalar:ident)*) = $formula:expr) => {
        $(#[$doc])*
        pub fn $name<S: Isa>(isa: S, $x: &mut [f32], $y: &[f32] $(, $scalar: f32)*) {
            #[inline(always)]
            unsafe fn formula<L: Lanes>($x: L::F, $y: L::F $(, $scalar: f32)*) -> L::F {
                $(let $scalar = L::splat($scalar);)*
                $formula
            }
            #[inline(always)]
            unsafe fn rows<L: Lanes>(xs: &mut [f32], ys: &[f32] $(, $scalar: f32)*) {
                let whole = xs.len() - xs.len() % L::COUNT;
                for vector in 0..whole / L::COUNT {
                    let (x, y) = (xs.as_mut_ptr().add(vector * L::COUNT), ys.as_ptr().add(vector * L::COUNT));
                    L::store(x, formula::<L>(L::load(x), L::load(y) $(, $scalar)*));
                }
                if whole < xs.len() {
                    let (x, y) = (load_padded::<L>(&xs[whole..]), load_padded::<L>(&ys[whole..]));
                    let mut padded = [0.0; 16];
                    L::store(padded.as_mut_ptr(), formula::<L>(x, y $(, $scalar)*));
                    xs[whole..].copy_from_slice(&padded[..ys.len() - whole]);
                }
            }
            assert_eq!($x.len(), $y.len());
            // SAFETY: `isa` vouches for the instructions, and the rows have one length.
            isa.enter(#[inline(always)] || unsafe { rows::<S::Wide>($x, $y $(, $scalar)*) })
        }
    };
}

combine! {
    /// `x += scale * y`.
    add_scaled(x, y, scale) = L::fma(y, scale, x)
}

combine! {
    /// `x = keep * x + scale * y`.
    blend(x, y, keep, scale) = L::fma(y, scale, L::mul(x, keep))
}

combine! {
    /// `x = scale * x * y`.
    multiply(x, y, scale) = L::mul(L::mul(x, scale), y)
}

combine! {
    /// `gate = silu(gate) * up`.
    swiglu(gate, up) = times_sigmoid::<L>(L::mul(gate, up), gate)
}

combine! {
    /// `x *= silu(gate)`.
    gate_by_silu(x, gate) = times_sigmoid::<L>(L::mul(x, gate), gate)
}

combine! {
    /// `x *= sigmoid(gate)`.
    gate_by_sigmoid(x, gate) = times_sigmoid::<L>(x, gate)
}

combine! {
    geglu(gate, up) = times_sigmoid::<L>(L::mul(gate, up), gelu_argument::<L>(gate))
}

combine! {
    clamped_swiglu(gate, up, slope, limit) = {
        let (gate, up) = (L::min(limit, gate), L::max(L::sub(L::splat(0.0), limit), L::min(limit, up)));
        times_sigmoid::<L>(L::fma(gate, up, gate), L::mul(gate, slope))
    }
}

combine! {
    clamped_silu(gate, up, limit) = {
        let (gate, up) = (L::min(limit, gate), L::max(L::sub(L::splat(0.0), limit), L::min(limit, up)));
        times_sigmoid::<L>(L::mul(gate, up), gate)
    }
}

combine! {
    /// `x = exp(floor * sigmoid(slope * (x + bias)))`.
    bounded_decay(x, bias, slope, floor) = exp::<L>(times_sigmoid::<L>(floor, L::mul(slope, L::add(x, bias))))
}

combine! {
    softcapped_swiglu(gate, up, gate_cap, up_cap) =
        times_sigmoid::<L>(L::mul(capped::<L>(gate, gate_cap), capped::<L>(up, up_cap)), gate)
}

/// `gate = gating(gate, up)`.
pub fn join<S: Isa>(isa: S, gate: &mut [f32], up: &[f32], gating: Gating) {
    match gating {
        Gating::Silu => swiglu(isa, gate, up),
        Gating::Gelu => geglu(isa, gate, up),
        Gating::Clamped { slope, limit } => clamped_swiglu(isa, gate, up, slope, limit),
        Gating::ClampedSilu { limit } => clamped_silu(isa, gate, up, limit),
        Gating::Softcapped { gate_cap, up_cap } => {
            softcapped_swiglu(isa, gate, up, gate_cap, up_cap)
        }
    }
}

/// Floats that go through a buffer on the stack at a time.
pub const PIECE: usize = 256;

/// `x += sigmoid(gates) * y`.
pub fn add_gated<S: Isa>(isa: S, x: &mut [f32], y: &[f32], gates: &[f32]) {
    for ((x, y), gates) in x.chunks_mut(PIECE).zip(y.chunks(PIECE)).zip(gates.chunks(PIECE)) {
        let gated = &mut [0.0; PIECE][..x.len()];
        gated.copy_from_slice(y);
        gate_by_sigmoid(isa, gated, gates);
        add_scaled(isa, x, gated, 1.0);
    }
}

/// `x = (1 - tanh(x)) * kept + tanh(gains) * added`.
pub fn blend_pair<S: Isa>(isa: S, x: &mut [f32], [kept, added]: [&[f32]; 2], gains: &[f32]) {
    combine! { keep(x, y) = times_sigmoid::<L>(L::add(y, y), L::mul(x, L::splat(-2.0))) }
    combine! { gate_by_tanh(x, y) = L::mul(x, capped::<L>(y, L::splat(1.0))) }
    keep(isa, x, kept);
    for ((x, added), gains) in x.chunks_mut(PIECE).zip(added.chunks(PIECE)).zip(gains.chunks(PIECE))
    {
        let gated = &mut [0.0; PIECE][..x.len()];
        gated.copy_from_slice(added);
        gate_by_tanh(isa, gated, gains);
        add_scaled(isa, x, gated, 1.0);
    }
}

/// `x = activation(factor * x)`.
pub fn activate<S: Isa>(isa: S, x: &mut [f32], activation: Activation, factor: f32) {
    combine! { times_own_sigmoid(x, y) = times_sigmoid::<L>(y, x) }
    let kernel = match activation {
        Activation::Sigmoid => times_own_sigmoid::<S>,
        Activation::Silu => swiglu::<S>,
        Activation::Gelu => geglu::<S>,
    };
    scale(x, factor);
    x.chunks_mut(PIECE).for_each(|x| kernel(isa, x, &[1.0; PIECE][..x.len()]));
}

pub fn softmax<S: Isa>(isa: S, x: &mut [f32]) {
    combine! { exponentiate(x, y) = exp::<L>(L::sub(x, y)) }
    // Taken in lanes, so that the compiler can use vectors.
    let mut lanes = [f32::MIN; 16];
    for piece in x.chunks(lanes.len()) {
        lanes
            .iter_mut()
            .zip(piece)
            .for_each(|(lane, &x)| *lane = if x > *lane { x } else { *lane });
    }
    let (largest, mut total) = ([lanes.into_iter().fold(f32::MIN, f32::max); PIECE], 0.0);
    for x in x.chunks_mut(PIECE) {
        exponentiate(isa, x, &largest[..x.len()]);
        total += dot(isa, x, &[1.0; PIECE][..x.len()]);
    }
    scale(x, total.recip());
}

pub fn dot<S: Isa>(isa: S, x: &[f32], y: &[f32]) -> f32 {
    #[inline(always)]
    unsafe fn sum<L: Lanes>(x: &[f32], y: &[f32]) -> f32 {
        let (x, y) = (x.chunks_exact(L::COUNT), y.chunks_exact(L::COUNT));
        let mut sums = L::mul(load_padded::<L>(x.remainder()), load_padded::<L>(y.remainder()));
        for (x, y) in x.zip(y) {
            sums = L::fma(L::load(x.as_ptr()), L::load(y.as_ptr()), sums);
        }
        L::sum(sums)
    }
    isa.enter(
        #[inline(always)]
        // SAFETY: `isa` vouches for the instructions, and only whole vectors are loaded.
        || unsafe { sum::<S::Wide>(x, y) },
    )
}

pub fn sum_of_squares<S: Isa>(isa: S, x: &[f32]) -> f32 {
    dot(isa, x, x)
}

pub fn rms_norm<S: Isa>(isa: S, x: &mut [f32], weight: &[f32], epsilon: f32) {
    let mean_square = sum_of_squares(isa, x) / x.len() as f32;
    multiply(isa, x, weight, (mean_square + epsilon).sqrt().recip());
}

pub fn scale(x: &mut [f32], factor: f32) {
    x.iter_mut().for_each(|x| *x *= factor);
}
