//! An expert's activation, as in `portable.cuh` and the `join` of `experts.cuh`. The compiler makes
//! vectors of these loops.

use std::f32::consts::{LN_2, LOG2_E};

use spillway_ops::Gating;

use crate::input::RUN;

/// Adding it rounds a small float to an integer, which is then in the sum's lowest bits.
pub const ORIGIN: f32 = 12_582_912.0;

/// The Taylor series of `2^x`, from its highest term down.
const SERIES: [f32; 7] =
    [0.000_154_035_3, 0.001_333_355_8, 0.009_618_129, 0.055_504_11, 0.240_226_5, LN_2, 1.0];

#[inline(always)]
pub fn reciprocal(x: f32) -> f32 {
    let mut guess = f32::from_bits(0x7ef3_11c7_u32.wrapping_sub(x.to_bits()));
    for _ in 0..3 {
        guess = guess.mul_add((-x).mul_add(guess, 1.0), guess);
    }
    guess
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    let x = (-x).clamp(-86.0, 86.0);
    let twos = x.mul_add(LOG2_E, ORIGIN);
    let rest = x.mul_add(LOG2_E, ORIGIN - twos);
    let mut power = SERIES[0];
    for term in 1..SERIES.len() {
        power = power.mul_add(rest, SERIES[term]);
    }
    reciprocal(1.0 + f32::from_bits(power.to_bits().wrapping_add(twos.to_bits() << 23)))
}

#[inline(always)]
fn capped(x: f32, cap: f32) -> f32 {
    let twice = cap + cap;
    twice.mul_add(sigmoid(2.0 * x * reciprocal(cap)), x.mul_add(0.0, -cap))
}

#[inline(always)]
pub fn join(gating: Gating, mut gates: [f32; RUN], mut ups: [f32; RUN]) -> [f32; RUN] {
    let mut arguments = gates;
    match gating {
        Gating::Silu => {}
        Gating::Gelu => {
            for x in &mut arguments {
                *x = 1.595_769_2 * (0.044_715 * *x * *x).mul_add(*x, *x);
            }
        }
        Gating::Softcapped { gate_cap, up_cap } => {
            for at in 0..RUN {
                (gates[at], ups[at]) = (capped(gates[at], gate_cap), capped(ups[at], up_cap));
            }
        }
        Gating::Clamped { slope, limit } => {
            for at in 0..RUN {
                let (gate, up) = (gates[at], ups[at]);
                gates[at] = if gate > limit { limit } else { gate };
                ups[at] = if up.abs() > limit { limit.copysign(up) } else { up } + 1.0;
                arguments[at] = slope * gates[at];
            }
        }
        Gating::ClampedSilu { limit } => {
            for at in 0..RUN {
                let (gate, up) = (gates[at], ups[at]);
                gates[at] = if gate > limit { limit } else { gate };
                ups[at] = if up.abs() > limit { limit.copysign(up) } else { up };
            }
            arguments = gates;
        }
    }
    for at in 0..RUN {
        ups[at] *= gates[at] * sigmoid(arguments[at]);
    }
    ups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sigmoid_is_as_close_as_a_fast_exponential() {
        for x in (-8000..8000).map(|step| step as f32 / 100.0) {
            let exact = 1.0 / (1.0 + (-f64::from(x)).exp());
            let error = (f64::from(sigmoid(x)) / exact - 1.0).abs();
            assert!(error < 4e-7 + 2e-8 * f64::from(x.abs()), "{error} at {x}");
        }
        assert!(sigmoid(f32::MAX) >= 1.0 - f32::EPSILON && sigmoid(f32::MIN) < 1e-37);
    }
}
