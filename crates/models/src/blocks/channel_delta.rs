//! Kimi delta attention: the delta rule with a decay for each channel. The decays and the gates
//! come through projections of low rank.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{Activation, DeltaHeads, HeadPairing, Rows, Transform};

use super::Projection;
use super::delta_rule::{DeltaRule, DeltaWeights};
use super::gated_delta::MAXIMUM_HEADS;
use crate::loader::Loader;
use crate::settings::Setting::{Absent, Number};
use crate::settings::{Name, Settings};
use crate::step::Step;

/// A head's width is also the rank, and a matrix has a multiple of so many columns.
const WIDTH_STEP: usize = 32;
/// Below this, `f32` cannot hold a decay.
const LOWEST_FLOOR: f64 = -80.0;

const CONVOLUTIONS: [Name; 3] = [
    Name("q_conv1d.weight", "ssm_conv1d_q.weight"),
    Name("k_conv1d.weight", "ssm_conv1d_k.weight"),
    Name("v_conv1d.weight", "ssm_conv1d_v.weight"),
];

#[derive(Clone, Copy, Debug)]
pub struct ChannelDeltaConfig {
    heads: DeltaHeads,
    decay_floor: f32,
}

impl ChannelDeltaConfig {
    pub fn read(settings: &Settings) -> Result<Self> {
        // transformers reads the second spelling if there is no first, and saves both.
        let either =
            |nested, flat, gguf| settings.first_of(&[Name(nested, gguf), Name(flat, gguf)]);
        let count =
            either("linear_attn_config.num_heads", "linear_num_heads", "attention.head_count");
        let count = settings.count(count, 1..=MAXIMUM_HEADS)?;
        let name = either("linear_attn_config.head_dim", "linear_head_dim", "kda.head_dim");
        let width = settings.count(name, WIDTH_STEP..=DeltaHeads::MOST_DECAYS)?;
        if !width.is_multiple_of(WIDTH_STEP) {
            return Err(settings.invalid(name, format_args!("a multiple of {WIDTH_STEP}")));
        }
        let taps = "linear_attn_config.short_conv_kernel_size";
        let taps =
            settings.count(either(taps, "linear_conv_kernel_dim", "ssm.conv_kernel"), 2..=8)?;
        let floor = either(
            "linear_attn_config.gate_lower_bound",
            "linear_lower_bound",
            "kda.gate_lower_bound",
        );
        let decay_floor = match settings.get(floor) {
            Number(floor @ LOWEST_FLOOR..0.0) => floor as f32,
            // For llama.cpp, that asks for decays without a floor.
            Absent if settings.gguf().is_none() => -5.0,
            _ => {
                return Err(settings.invalid(floor, format_args!("from {LOWEST_FLOOR} to under 0")));
            }
        };
        let heads = DeltaHeads {
            key_heads: count,
            value_heads: count,
            key_width: width,
            value_width: width,
            taps,
            decays_by_channel: true,
        };
        Ok(Self { heads, decay_floor })
    }

    pub fn load(self, loader: &mut Loader) -> Result<ChannelDelta> {
        loader.within(loader.full_name(Name("self_attn.", "")), |loader| self.load_within(loader))
    }

    fn load_within(self, loader: &mut Loader) -> Result<ChannelDelta> {
        let Self { heads, decay_floor } = self;
        let DeltaHeads { value_heads, value_width: rank, taps, .. } = heads;
        let (width, all) = (loader.width, heads.decays());
        let parts = [
            Name("q_proj.weight", "attn_q.weight"),
            Name("k_proj.weight", "attn_k.weight"),
            Name("v_proj.weight", "attn_v.weight"),
        ];
        let mixed =
            loader.projections(Name("", "attn_qkv.weight"), parts.map(|it| (it, all)), width)?;
        let mut low_rank = |down, up| -> Result<_> {
            Ok([loader.projection(down, rank, width)?, loader.projection(up, all, rank)?])
        };
        let alpha = low_rank(
            Name("f_a_proj.weight", "ssm_f_a.weight"),
            Name("f_b_proj.weight", "ssm_f_b.weight"),
        )?;
        let gate = low_rank(
            Name("g_a_proj.weight", "ssm_g_a.weight"),
            Name("g_b_proj.weight", "ssm_g_b.weight"),
        )?;
        let beta =
            loader.projection(Name("b_proj.weight", "ssm_beta.weight"), value_heads, width)?;
        // llama.cpp's converter stores `-exp(A_log)`.
        let to_decay_rate = if loader.is_gguf() { Transform::None } else { Transform::NegativeExp };
        let weights = DeltaWeights {
            convolution: loader.joined_vector(&CONVOLUTIONS, &[all, taps])?,
            decay_rate: loader.vector(Name("A_log", "ssm_a"), &[value_heads], to_decay_rate)?,
            decay_bias: loader.vector(Name("dt_bias", "ssm_dt.bias"), &[all], Transform::None)?,
            decay_floor,
            norm: loader.norm(Name("o_norm.weight", "ssm_norm.weight"), rank)?,
            pairing: HeadPairing::Grouped,
            activation: Activation::Sigmoid,
            output: loader.projection(Name("o_proj.weight", "attn_output.weight"), width, all)?,
        };
        Ok(ChannelDelta { mixed, alpha, gate, beta, rule: DeltaRule::new(loader, heads, weights) })
    }
}

#[derive(Debug)]
pub struct ChannelDelta {
    /// The queries, the keys and the values.
    mixed: [Projection; 3],
    /// These two go down to the rank, and then up.
    alpha: [Projection; 2],
    gate: [Projection; 2],
    beta: Projection,
    pub rule: DeltaRule,
}

impl ChannelDelta {
    pub fn forward(&self, step: &mut Step, x: Rows, block: Range<usize>) -> Rows {
        self.rule.forward(step, block, |step, [mixed, gate, alpha, beta]| {
            // The products of `x` come first, so that they can share launches.
            let parts = self.mixed.map(|projection| step.project(x, projection));
            let [low_alpha, low_gate] =
                [self.alpha[0], self.gate[0]].map(|down| step.project(x, down));
            step.project_into(beta, x, self.beta);
            step.project_into(alpha, low_alpha, self.alpha[1]);
            step.project_into(gate, low_gate, self.gate[1]);
            step.join_columns(mixed, &parts);
        })
    }
}
