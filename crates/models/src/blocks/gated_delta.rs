//! Linear attention by the gated delta rule.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{
    Activation, DeltaHeads, HeadPairing, Norm, Operation, Rows, State, Transform, VectorId,
};

use super::Projection;
use super::recurrence::{Recurrence, Target};
use crate::loader::Loader;
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::Step;

const MAXIMUM_HEADS: usize = 256;
const MAXIMUM_HEAD_WIDTH: usize = 256;
const HEAD_WIDTH_STEP: usize = 16;

pub const CONVOLUTION: Name = Name("linear_attn.conv1d.weight", "ssm_conv1d.weight");

/// Reads the shape. GGUF borrows the keys of state-space models for it.
fn delta_heads(settings: &Settings) -> Result<DeltaHeads> {
    let value_heads = Name("linear_num_value_heads", "ssm.time_step_rank");
    let value_heads = settings.count(value_heads, 1..=MAXIMUM_HEADS)?;
    let shared = Name("linear_num_key_heads", "ssm.group_count");
    let key_heads = settings.count(shared, 1..=value_heads)?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(settings.invalid(shared, format_args!("a divisor of the {value_heads} heads")));
    }
    // A setting that holds the width of `heads` heads together.
    let head_width = |name: Name, heads: usize| {
        let step = heads * HEAD_WIDTH_STEP;
        match settings.count(name, step..=MAXIMUM_WIDTH.min(heads * MAXIMUM_HEAD_WIDTH))? {
            width if width.is_multiple_of(step) => Ok(width / heads),
            _ => Err(settings.invalid(name, format_args!("a multiple of {step}"))),
        }
    };
    let together = if settings.gguf().is_some() { value_heads } else { 1 };
    Ok(DeltaHeads {
        key_heads,
        value_heads,
        key_width: head_width(Name("linear_key_head_dim", "ssm.state_size"), 1)?,
        value_width: head_width(Name("linear_value_head_dim", "ssm.inner_size"), together)?,
        taps: settings.count(Name("linear_conv_kernel_dim", "ssm.conv_kernel"), 2..=8)?,
    })
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaConfig {
    heads: DeltaHeads,
    activation: Activation,
}

impl DeltaConfig {
    pub fn read(settings: &Settings, activation: Activation) -> Result<Self> {
        Ok(Self { heads: delta_heads(settings)?, activation })
    }

    pub fn load(self, loader: &mut Loader) -> Result<GatedDelta> {
        let Self { heads, activation } = self;
        let DeltaHeads { value_heads, value_width, taps, .. } = heads;
        // llama.cpp's converter reorders the value heads, and stores `-exp(A_log)`.
        let (pairing, to_decay_rate) = if loader.is_gguf() {
            (HeadPairing::Tiled, Transform::None)
        } else {
            (HeadPairing::Grouped, Transform::NegativeExp)
        };
        let [mixed, gate] = loader.projections(
            Name("", "attn_qkv_gate.weight"),
            [
                (Name("linear_attn.in_proj_qkv.weight", "attn_qkv.weight"), heads.channels()),
                (
                    Name("linear_attn.in_proj_z.weight", "attn_gate.weight"),
                    value_heads * value_width,
                ),
            ],
            loader.width,
        )?;
        let [beta, alpha] = loader.projections(
            Name("", "ssm_beta_alpha.weight"),
            [
                (Name("linear_attn.in_proj_b.weight", "ssm_beta.weight"), value_heads),
                (Name("linear_attn.in_proj_a.weight", "ssm_alpha.weight"), value_heads),
            ],
            loader.width,
        )?;
        let output = Name("linear_attn.out_proj.weight", "ssm_out.weight");
        let decay_rate = Name("linear_attn.A_log", "ssm_a");
        let decay_bias = Name("linear_attn.dt_bias", "ssm_dt.bias");
        // Unlike the family's other norms, this one is never stored as an offset from one.
        let norm = Name("linear_attn.norm.weight", "ssm_norm.weight");
        let weight = loader.vector(norm, &[value_width], Transform::None)?;
        Ok(GatedDelta {
            mixed,
            gate,
            alpha,
            beta,
            output: loader.projection(output, loader.width, value_heads * value_width)?,
            convolution: loader.vector(CONVOLUTION, &[heads.channels(), taps], Transform::None)?,
            decay_rate: loader.vector(decay_rate, &[value_heads], to_decay_rate)?,
            decay_bias: loader.vector(decay_bias, &[value_heads], Transform::None)?,
            norm: Norm { weight, epsilon: loader.epsilon },
            pairing,
            activation,
            state: Recurrence::new(
                loader,
                State::Delta(heads),
                [heads.channels(), value_heads, value_heads],
            ),
        })
    }
}

#[derive(Debug)]
pub struct GatedDelta {
    mixed: Projection,
    gate: Projection,
    alpha: Projection,
    beta: Projection,
    output: Projection,
    convolution: VectorId,
    decay_rate: VectorId,
    decay_bias: VectorId,
    norm: Norm,
    pairing: HeadPairing,
    activation: Activation,
    state: Recurrence<3>,
}

impl GatedDelta {
    pub fn forward(&self, step: &mut Step, x: Rows, block: Range<usize>) -> Rows {
        let [mixed, alpha, beta] = self.state.inputs(step, x.count);
        let [gate, recalled] = [(); 2].map(|()| step.rows(x.count, self.gate.outputs));
        for (out, projection) in
            [(mixed, self.mixed), (gate, self.gate), (alpha, self.alpha), (beta, self.beta)]
        {
            step.project_into(out, x, projection);
        }
        for (target, rows) in self.state.targets(step, block) {
            let rows = [recalled, gate, mixed, alpha, beta].map(|all| all.slice(rows.clone()));
            self.recur(step, target, rows);
        }
        step.project(recalled, self.output)
    }

    /// Only the state is wanted, so the gate is left undefined.
    pub fn accept(&self, step: &mut Step, tokens: usize) {
        let (target, [mixed, alpha, beta]) = self.state.accepted(step, tokens);
        let [out, gate] = [(); 2].map(|()| step.rows(tokens, self.gate.outputs));
        self.recur(step, target, [out, gate, mixed, alpha, beta]);
    }

    fn recur(&self, step: &mut Step, target: Target, [out, gate, mixed, alpha, beta]: [Rows; 5]) {
        let Target { state, sequence, position, tentative } = target;
        let Self { convolution, decay_rate, decay_bias, norm, pairing, activation, .. } = *self;
        let delta = spillway_ops::GatedDelta {
            mixed,
            gate,
            alpha,
            beta,
            state,
            sequence,
            position,
            tentative,
            convolution,
            decay_rate,
            decay_bias,
            norm,
            pairing,
            activation,
        };
        step.ops.run(Operation::GatedDelta(out, delta));
    }
}
