//! Causal grouped-query attention.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{Norm, Rotation, Rows, State, StateId};

use super::Projection;
use crate::loader::Loader;
use crate::settings::Name;
use crate::settings::Setting::{Flag, Number};
use crate::step::Step;

const MAXIMUM_HEADS: usize = 256;
const MAXIMUM_HEAD_WIDTH: usize = 512;
const HEAD_WIDTH_STEP: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct AttentionConfig {
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_width: usize,
    /// Whether each query head is followed by a gate for its output.
    pub gated: bool,
    /// Whether each query and key head is normed.
    pub head_norms: bool,
    pub rotation: Rotation,
    pub scale: f32,
}

impl AttentionConfig {
    /// Reads the shape. The rest starts as in the original transformer, for the family to change.
    pub fn read(loader: &Loader) -> Result<Self> {
        let settings = &loader.settings;
        settings.refuse("biases", Name("attention_bias", ""), &[Flag(false)])?;
        settings.refuse(
            "attention to later tokens",
            Name("", "attention.causal"),
            &[Flag(true)],
        )?;
        let cap = Name("attn_logit_softcapping", "attn_logit_softcapping");
        settings.refuse("a cap on the attention scores", cap, &[Number(0.0)])?;
        let window = Name("use_sliding_window", "attention.sliding_window");
        settings.refuse("a sliding window", window, &[Flag(false), Number(0.0)])?;

        let heads = Name("num_attention_heads", "attention.head_count");
        let heads = settings.count(heads, 1..=MAXIMUM_HEADS)?;
        let shared = Name("num_key_value_heads", "attention.head_count_kv");
        let key_value_heads = settings.optional_count(shared, 1..=heads)?.unwrap_or(heads);
        if !heads.is_multiple_of(key_value_heads) {
            return Err(settings.invalid(shared, format_args!("a divisor of the {heads} heads")));
        }
        let head_width = Name("head_dim", "attention.key_length");
        let head_width = settings.optional_count(head_width, 1..=MAXIMUM_HEAD_WIDTH)?;
        let head_width = head_width.unwrap_or(loader.width / heads);
        if !(1..=MAXIMUM_HEAD_WIDTH).contains(&head_width)
            || !head_width.is_multiple_of(HEAD_WIDTH_STEP)
        {
            return Err(settings.beyond_limits(format_args!(
                "attention heads must be a multiple of {HEAD_WIDTH_STEP} wide, up to \
                 {MAXIMUM_HEAD_WIDTH}, but are {head_width}"
            )));
        }
        let value_width = Name("", "attention.value_length");
        settings.refuse(
            "keys and values of two widths",
            value_width,
            &[Number(head_width as f64)],
        )?;
        Ok(Self {
            heads,
            key_value_heads,
            head_width,
            gated: false,
            head_norms: false,
            rotation: Rotation::Halves,
            scale: settings
                .positive(Name("", "attention.scale"), (head_width as f32).sqrt().recip())?,
        })
    }

    pub fn load(self, loader: &mut Loader) -> Result<Attention> {
        let Self { heads, key_value_heads, head_width, .. } = self;
        let query_width = heads * head_width * if self.gated { 2 } else { 1 };
        let [queries, keys, values] = loader.projections(
            Name("", "attn_qkv.weight"),
            [
                (Name("self_attn.q_proj.weight", "attn_q.weight"), query_width),
                (Name("self_attn.k_proj.weight", "attn_k.weight"), key_value_heads * head_width),
                (Name("self_attn.v_proj.weight", "attn_v.weight"), key_value_heads * head_width),
            ],
        )?;
        let output = Name("self_attn.o_proj.weight", "attn_output.weight");
        let output = loader.projection(output, loader.width, heads * head_width)?;
        let mut norm = |name| self.head_norms.then(|| loader.norm(name, head_width)).transpose();
        let query_norm = norm(Name("self_attn.q_norm.weight", "attn_q_norm.weight"))?;
        let key_norm = norm(Name("self_attn.k_norm.weight", "attn_k_norm.weight"))?;
        let state = loader.state(State::KeyValues { heads: key_value_heads, head_width });
        Ok(Attention { config: self, queries, keys, values, output, query_norm, key_norm, state })
    }
}

#[derive(Debug)]
pub struct Attention {
    config: AttentionConfig,
    queries: Projection,
    keys: Projection,
    values: Projection,
    output: Projection,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    state: StateId,
}

impl Attention {
    pub fn forward(&self, step: &mut Step, x: Rows, block: Range<usize>, angles: Rows) -> Rows {
        let AttentionConfig { heads, head_width, gated, rotation, scale, .. } = self.config;
        let [queries, keys, values] =
            [self.queries, self.keys, self.values].map(|projection| step.project(x, projection));
        let attended = step.rows(x.count, heads * head_width);
        for (run, rows) in step.pass.runs_in(block) {
            let [attended, queries, keys, values, angles] =
                [attended, queries, keys, values, angles].map(|all| all.slice(rows.clone()));
            let attention = spillway_ops::Attention {
                queries,
                keys,
                values,
                angles,
                state: self.state,
                sequence: run.sequence,
                position: run.position,
                heads,
                gated,
                query_norm: self.query_norm,
                key_norm: self.key_norm,
                rotation,
                scale,
            };
            step.ops.attend(attended, &attention);
        }
        step.project(attended, self.output)
    }
}
