//! Small functions that the operations share. Sums are in `f64`.

use half::f16;
use spillway_ops::{Activation, Gating};

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// One token through row-major `weights`.
pub fn project(weights: &[f32], x: &[f32]) -> Vec<f32> {
    weights.chunks(x.len()).map(|row| dot(row, x) as f32).collect()
}

pub fn rms_norm(x: &mut [f32], weight: &[f32], epsilon: f32) {
    assert_eq!(x.len(), weight.len());
    let root = (dot(x, x) / x.len() as f64 + f64::from(epsilon)).sqrt();
    for (x, &weight) in x.iter_mut().zip(weight) {
        *x = (f64::from(*x) / root * f64::from(weight)) as f32;
    }
}

pub fn sigmoid(x: f32) -> f32 {
    (1.0 / (1.0 + (-f64::from(x)).exp())) as f32
}

pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

pub fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Sigmoid => sigmoid(x),
        Activation::Silu => silu(x),
        Activation::Gelu => {
            let x = f64::from(x);
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
            (0.5 * x * (1.0 + inner.tanh())) as f32
        }
    }
}

pub fn gate(gating: Gating, gate: f32, up: f32) -> f32 {
    match gating {
        Gating::Silu => silu(gate) * up,
        Gating::Gelu => activate(Activation::Gelu, gate) * up,
        Gating::Clamped { slope, limit } => {
            gate.min(limit) * sigmoid(slope * gate.min(limit)) * (up.clamp(-limit, limit) + 1.0)
        }
        Gating::ClampedSilu { limit } => silu(gate.min(limit)) * up.clamp(-limit, limit),
        Gating::Softcapped { gate_cap, up_cap } => {
            gate_cap * (gate / gate_cap).tanh() * sigmoid(gate) * up_cap * (up / up_cap).tanh()
        }
    }
}

/// Each float, rounded to 16 bits.
pub fn halves(floats: &[f32]) -> Vec<f32> {
    floats.iter().map(|&float| f16::from_f32(float).to_f32()).collect()
}

pub fn softplus(x: f32) -> f32 {
    let x = f64::from(x);
    (x.max(0.0) + (-x.abs()).exp().ln_1p()) as f32
}

pub fn softmax(logits: &[f64]) -> Vec<f64> {
    let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = logits.iter().map(|logit| (logit - top).exp()).sum();
    logits.iter().map(|logit| (logit - top).exp() / total).collect()
}
