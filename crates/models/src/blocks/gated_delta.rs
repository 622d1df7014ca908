//! Linear attention by the gated delta rule.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{Activation, DeltaHeads, HeadPairing, Norm, Rows, Rowwise, Transform};

use super::Projection;
use super::delta_rule::{DeltaRule, DeltaWeights};
use crate::loader::Loader;
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::Step;

pub const MAXIMUM_HEADS: usize = 256;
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
        decays_by_channel: false,
    })
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaConfig {
    heads: DeltaHeads,
    activation: Activation,
    /// Whether the files may store the inputs [key head by key head](Inputs::Grouped).
    pub is_grouped: bool,
}

impl DeltaConfig {
    pub fn read(settings: &Settings, activation: Activation) -> Result<Self> {
        Ok(Self { heads: delta_heads(settings)?, activation, is_grouped: false })
    }

    pub fn load(self, loader: &mut Loader) -> Result<GatedDelta> {
        let Self { heads, activation, is_grouped } = self;
        let DeltaHeads { value_heads, value_width, taps, .. } = heads;
        // llama.cpp's converter stores `-exp(A_log)`, and reorders value heads that lie apart.
        let to_decay_rate = if loader.is_gguf() { Transform::None } else { Transform::NegativeExp };
        let is_tiled = loader.is_gguf() && !is_grouped;
        let (mixed_and_gate, beta_and_alpha) =
            (self.mixed_and_gate(loader)?, self.beta_and_alpha(loader)?);
        let output = Name("linear_attn.out_proj.weight", "ssm_out.weight");
        let decay_rate = Name("linear_attn.A_log", "ssm_a");
        let decay_bias = Name("linear_attn.dt_bias", "ssm_dt.bias");
        // Unlike the family's other norms, this one is never stored as an offset from one.
        let norm = Name("linear_attn.norm.weight", "ssm_norm.weight");
        let weight = loader.vector(norm, &[value_width], Transform::None)?;
        let weights = DeltaWeights {
            output: loader.projection(output, loader.width, value_heads * value_width)?,
            convolution: loader.vector(CONVOLUTION, &[heads.channels(), taps], Transform::None)?,
            decay_rate: loader.vector(decay_rate, &[value_heads], to_decay_rate)?,
            decay_bias: loader.vector(decay_bias, &[value_heads], Transform::None)?,
            decay_floor: 0.0,
            norm: Norm { weight, epsilon: loader.epsilon },
            pairing: if is_tiled { HeadPairing::Tiled } else { HeadPairing::Grouped },
            activation,
        };
        Ok(GatedDelta {
            mixed_and_gate,
            beta_and_alpha,
            rule: DeltaRule::new(loader, heads, weights),
        })
    }

    fn mixed_and_gate(self, loader: &mut Loader) -> Result<Inputs> {
        let (channels, values) =
            (self.heads.channels(), self.heads.value_heads * self.heads.value_width);
        let grouped = Name("linear_attn.in_proj_qkvz.weight", "ssm_in.weight");
        // llama.cpp's converter took it apart only from 2026 on.
        if self.is_grouped && (!loader.is_gguf() || loader.has(grouped)) {
            return loader
                .projection(grouped, channels + values, loader.width)
                .map(Inputs::Grouped);
        }
        let parts = [
            (Name("linear_attn.in_proj_qkv.weight", "attn_qkv.weight"), channels),
            (Name("linear_attn.in_proj_z.weight", "attn_gate.weight"), values),
        ];
        loader.projections(Name("", "attn_qkv_gate.weight"), parts, loader.width).map(Inputs::Apart)
    }

    fn beta_and_alpha(self, loader: &mut Loader) -> Result<Inputs> {
        let heads = self.heads.value_heads;
        if self.is_grouped {
            let grouped = Name("linear_attn.in_proj_ba.weight", "ssm_ba.weight");
            return loader.projection(grouped, 2 * heads, loader.width).map(Inputs::Grouped);
        }
        let parts = [
            (Name("linear_attn.in_proj_b.weight", "ssm_beta.weight"), heads),
            (Name("linear_attn.in_proj_a.weight", "ssm_alpha.weight"), heads),
        ];
        loader
            .projections(Name("", "ssm_beta_alpha.weight"), parts, loader.width)
            .map(Inputs::Apart)
    }
}

/// What makes two of the rule's inputs.
#[derive(Clone, Copy, Debug)]
enum Inputs {
    Apart([Projection; 2]),
    /// One matrix, which has all the rows that belong to a key head before those of the next.
    Grouped(Projection),
}

impl Inputs {
    /// Gives the rows that are still to be taken apart, if there are any.
    fn project(self, step: &mut Step, x: Rows, out: [Rows; 2]) -> Option<Rows> {
        match self {
            Self::Grouped(projection) => Some(step.project(x, projection)),
            Self::Apart([first, second]) => {
                step.project_into(out[0], x, first);
                step.project_into(out[1], x, second);
                None
            }
        }
    }
}

#[derive(Debug)]
pub struct GatedDelta {
    mixed_and_gate: Inputs,
    beta_and_alpha: Inputs,
    pub rule: DeltaRule,
}

impl GatedDelta {
    pub fn forward(&self, step: &mut Step, x: Rows, block: Range<usize>) -> Rows {
        let DeltaHeads { key_heads, key_width, .. } = self.rule.heads;
        self.rule.forward(step, block, |step, [mixed, gate, alpha, beta]| {
            // The products come first, so that they can share a launch.
            let wide = self.mixed_and_gate.project(step, x, [mixed, gate]);
            let narrow = self.beta_and_alpha.project(step, x, [beta, alpha]);
            if let Some(from) = wide {
                let widths = [key_heads * key_width, key_heads * key_width, gate.width];
                let [queries, keys, values] = widths.map(|width| step.rows(x.count, width));
                ungroup(step, from, key_heads, &[queries, keys, values, gate]);
                step.join_columns(mixed, &[queries, keys, values]);
            }
            narrow.inspect(|&from| ungroup(step, from, key_heads, &[beta, alpha]));
        })
    }
}

/// Each of the `parts` of a row of `from` has a piece for each of `all`, in turn.
fn ungroup(step: &mut Step, from: Rows, parts: usize, all: &[Rows]) {
    let mut from_column = 0;
    for &to in all {
        let columns = to.width / parts;
        step.ops.rowwise(to, Rowwise::Copy { from, parts, from_column, to_column: 0, columns });
        from_column += columns;
    }
}
