//! Kernels over one row of activations. A row of any length is taken a vector at a time, its tail
//! through a padded copy.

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

pub fn sum_of_squares<S: Isa>(isa: S, x: &[f32]) -> f32 {
    #[inline(always)]
    unsafe fn sum<L: Lanes>(x: &[f32]) -> f32 {
        let vectors = x.chunks_exact(L::COUNT);
        let tail = load_padded::<L>(vectors.remainder());
        let mut sums = L::mul(tail, tail);
        for vector in vectors {
            let vector = L::load(vector.as_ptr());
            sums = L::fma(vector, vector, sums);
        }
        L::sum(sums)
    }
    isa.enter(
        #[inline(always)]
        // SAFETY: `isa` vouches for the instructions, and only whole vectors are loaded.
        || unsafe { sum::<S::Wide>(x) },
    )
}

pub fn rms_norm<S: Isa>(isa: S, x: &mut [f32], weight: &[f32], epsilon: f32) {
    let mean_square = sum_of_squares(isa, x) / x.len() as f32;
    multiply(isa, x, weight, (mean_square + epsilon).sqrt().recip());
}

pub fn scale(x: &mut [f32], factor: f32) {
    x.iter_mut().for_each(|x| *x *= factor);
}
