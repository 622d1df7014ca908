//! Causal grouped-query attention: to everything, to a window, or to what an indexer picks.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{
    Norm, Operation, Rotation, Rows, Rowwise, State, StateId, Transform, VectorId, Window,
};

use super::Projection;
use super::indexer::{self, Indexer, IndexerConfig};
use crate::loader::Loader;
use crate::settings::Setting::{Flag, Null, Number};
use crate::settings::{Name, Settings};
use crate::step::Step;

pub const KEYS: Name = Name("self_attn.k_proj.weight", "attn_k.weight");
pub const VALUES: Name = Name("self_attn.v_proj.weight", "attn_v.weight");
pub const KEY_NORM: Name = Name("self_attn.k_norm.weight", "attn_k_norm.weight");
pub const HEADS: Name = Name("num_attention_heads", "attention.head_count");

pub const MAXIMUM_HEADS: usize = 256;
pub const MAXIMUM_HEAD_WIDTH: usize = 512;
pub const HEAD_WIDTH_STEP: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct AttentionConfig {
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_width: usize,
    /// Whether each query head is followed by a gate for its output.
    pub gated: bool,
    /// Whether each query and key head is normed.
    pub head_norms: bool,
    /// Whether each value head is normed, with no weight.
    pub value_norm: bool,
    /// Whether the values are the keys, before their norm and rotation.
    pub keys_are_values: bool,
    pub sinks: bool,
    /// The positions that a token sees, its own included.
    pub window: Option<usize>,
    /// With a window: an image's tokens, of which there are at most so many, also see its later ones.
    pub mutual_rows: usize,
    pub indexer: Option<IndexerConfig>,
    /// Which of the decoder's rotations it uses.
    pub rotary: usize,
    pub rotation: Rotation,
    pub scale: f32,
}

impl AttentionConfig {
    /// Reads the shape, for a family that has neither biases nor windows.
    pub fn read(loader: &Loader) -> Result<Self> {
        let settings = &loader.settings;
        settings.refuse("biases", Name("attention_bias", ""), &[Flag(false)])?;
        let window = Name("use_sliding_window", "attention.sliding_window");
        settings.refuse("a sliding window", window, &[Flag(false), Number(0.0)])?;
        Self::read_shape(loader)
    }

    pub fn read_shape(loader: &Loader) -> Result<Self> {
        let settings = &loader.settings;
        let heads = settings.count(HEADS, 1..=MAXIMUM_HEADS)?;
        let shared = Name("num_key_value_heads", "attention.head_count_kv");
        // The keys' tensor has to agree, so no default can be wrong.
        let key_value_heads = match settings.integers(shared).filter(|_| loader.is_gguf()) {
            // Ollama lists it for every layer, with zero where there is no attention.
            Some(each) => each.into_iter().max().unwrap_or(0).clamp(1, heads as i64) as usize,
            None if settings.is_set(shared) => settings.count(shared, 1..=heads)?,
            None => heads,
        };
        let head_width = Name("head_dim", "attention.key_length");
        let head_width = settings.optional_count(head_width, 1..=MAXIMUM_HEAD_WIDTH)?;
        let head_width = head_width.unwrap_or(loader.width / heads);
        let value_width = Name("", "attention.value_length");
        settings.refuse(
            "keys and values of two widths",
            value_width,
            &[Number(head_width as f64)],
        )?;
        Self::new(loader, key_value_heads, head_width)
    }

    /// It starts as in the original transformer, for the family to change.
    pub fn new(loader: &Loader, key_value_heads: usize, head_width: usize) -> Result<Self> {
        let settings = &loader.settings;
        let cap = Name("attn_logit_softcapping", "attn_logit_softcapping");
        settings.refuse("a cap on the attention scores", cap, &[Null, Number(0.0)])?;
        if !(1..=MAXIMUM_HEAD_WIDTH).contains(&head_width)
            || !head_width.is_multiple_of(HEAD_WIDTH_STEP)
        {
            return Err(settings.beyond_limits(format_args!(
                "attention heads must be a multiple of {HEAD_WIDTH_STEP} wide, up to \
                 {MAXIMUM_HEAD_WIDTH}, but are {head_width}"
            )));
        }
        let heads = settings.count(HEADS, 1..=MAXIMUM_HEADS)?;
        if !heads.is_multiple_of(key_value_heads) {
            return Err(settings.beyond_limits(format_args!(
                "the {key_value_heads} key and value heads must be a divisor of the {heads} heads"
            )));
        }
        Ok(Self {
            heads,
            key_value_heads,
            head_width,
            gated: false,
            head_norms: false,
            value_norm: false,
            keys_are_values: false,
            sinks: false,
            window: None,
            mutual_rows: 0,
            indexer: None,
            rotary: 0,
            rotation: Rotation::Halves,
            scale: (head_width as f32).sqrt().recip(),
        })
    }

    /// The first `rotated_width` floats of the indexer's heads rotate as this attention's do.
    pub fn with_indexer(
        self,
        settings: &Settings,
        indexer: IndexerConfig,
        rotated_width: usize,
    ) -> Result<Self> {
        if self.head_width > indexer::MAXIMUM_HEAD_WIDTH || rotated_width > indexer.head_width {
            return Err(settings.beyond_limits(format_args!(
                "sparse attention's heads must be at most {} wide, and rotate at most the {} of its indexer",
                indexer::MAXIMUM_HEAD_WIDTH, indexer.head_width
            )));
        }
        Ok(Self { indexer: Some(indexer), ..self })
    }

    pub fn load(self, loader: &mut Loader) -> Result<Attention> {
        let (Self { heads, key_value_heads, head_width, .. }, width) = (self, loader.width);
        let query_width = heads * head_width * if self.gated { 2 } else { 1 };
        let queries = (Name("self_attn.q_proj.weight", "attn_q.weight"), query_width);
        let [keys, values] = [KEYS, VALUES].map(|name| (name, key_value_heads * head_width));
        let fused = Name("", "attn_qkv.weight");
        let (queries, keys, values) = if self.keys_are_values {
            let [queries, keys] = loader.projections(fused, [queries, keys], width)?;
            (queries, keys, None)
        } else {
            let [queries, keys, values] =
                loader.projections(fused, [queries, keys, values], width)?;
            (queries, keys, Some(values))
        };
        let output = Name("self_attn.o_proj.weight", "attn_output.weight");
        let output = loader.projection(output, width, heads * head_width)?;
        let mut norm = |name| self.head_norms.then(|| loader.norm(name, head_width)).transpose();
        let (query_norm, key_norm) =
            (norm(Name("self_attn.q_norm.weight", "attn_q_norm.weight"))?, norm(KEY_NORM)?);
        let sinks = Name("self_attn.sinks", "attn_sinks.weight");
        let state = self.window.map_or(
            State::KeyValues { heads: key_value_heads, head_width },
            |positions| {
                State::Window(Window {
                    heads: key_value_heads,
                    head_width,
                    positions,
                    mutual_rows: self.mutual_rows,
                })
            },
        );
        Ok(Attention {
            config: self,
            queries,
            keys,
            values,
            output,
            query_norm,
            key_norm,
            sinks: self
                .sinks
                .then(|| loader.vector(sinks, &[heads], Transform::None))
                .transpose()?,
            indexer: self.indexer.map(|indexer| indexer.load(loader)).transpose()?,
            state: loader.state(state),
        })
    }
}

#[derive(Debug)]
pub struct Attention {
    config: AttentionConfig,
    queries: Projection,
    keys: Projection,
    values: Option<Projection>,
    output: Projection,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    sinks: Option<VectorId>,
    indexer: Option<Indexer>,
    state: StateId,
}

impl Attention {
    pub fn forward(&self, step: &mut Step, x: Rows, block: Range<usize>) -> Rows {
        let AttentionConfig { heads, head_width, gated, rotary, rotation, scale, .. } = self.config;
        let [queries, keys] =
            [self.queries, self.keys].map(|projection| step.project(x, projection));
        let mut values = self.values.map_or(keys, |projection| step.project(x, projection));
        if let Some(Norm { epsilon, .. }) = self.key_norm.filter(|_| self.config.value_norm) {
            let (from, normed) = (values, step.rows(values.count, values.width));
            let operation = Rowwise::Normalize {
                from,
                group: head_width,
                centered: false,
                weight: None,
                epsilon,
            };
            step.ops.rowwise(normed, operation);
            values = normed;
        }
        let whole = spillway_ops::Attention {
            queries,
            keys,
            values,
            angles: step.angles[rotary].slice(block.clone()),
            state: self.state,
            sequence: Default::default(),
            position: 0,
            heads,
            gated,
            query_norm: self.query_norm,
            key_norm: self.key_norm,
            rotation,
            scale,
            causal: true,
            sinks: self.sinks,
            biases: None,
            picked: self.indexer.as_ref().map(|indexer| indexer.pick(step, x, block.clone())),
        };
        let attended = step.rows(x.count, heads * head_width);
        for (run, rows, is_image) in step.pass.parts_in(block, self.config.mutual_rows > 0) {
            let (sequence, position) = (run.sequence, run.position);
            let attention = spillway_ops::Attention {
                sequence,
                position,
                causal: !is_image,
                ..whole.slice(rows.clone())
            };
            step.ops.run(Operation::Attend(attended.slice(rows), attention));
        }
        step.project(attended, self.output)
    }
}
