//! Attention without rotation: each token biases its scores by distance, and has sinks of its own.
//! Keys and values are convolved, heads are clipped to a length, and the result is gated.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{
    Attention, Biases, Operation, Rotation, Rows, Rowwise, State, StateId, Transform, VectorId,
    Window,
};

use super::attention::{HEAD_WIDTH_STEP, HEADS, MAXIMUM_HEAD_WIDTH, MAXIMUM_HEADS};
use super::{History, Projection, ShortConvolution};
use crate::loader::Loader;
use crate::settings::Setting::Number;
use crate::settings::{Name, Settings};
use crate::step::Step;

/// The published models have 16 profiles of 1,024 distances, and windows of that length.
const MAXIMUM_RANK: usize = 64;
const MAXIMUM_EXTENT: usize = 1 << 14;
/// Factors that are made on the stack at a time.
const PIECE_TOKENS: usize = 1024;

/// Sharpens attention in a long context: `1 + slope * ln(max(1, (position + 1) / floor))`.
#[derive(Clone, Copy, Debug)]
pub struct LogScale {
    floor: f32,
    slope: f32,
}

impl LogScale {
    pub fn read(settings: &Settings) -> Result<Self> {
        let floor = Name("log_scaling_n_floor", "attention.log_scale_floor");
        let slope = Name("log_scaling_alpha", "attention.log_scale_alpha");
        let is_off = settings.get(slope) == Number(0.0);
        Ok(Self {
            floor: settings.count(floor, 1..=u32::MAX as usize)? as f32,
            slope: if is_off { 0.0 } else { settings.required_positive(slope)? },
        })
    }

    /// One for each token of the pass.
    pub fn factors(self, step: &mut Step) -> Rows {
        let factors = step.rows(step.pass.tokens(), 1);
        for piece in spillway_ops::batches(factors.count, PIECE_TOKENS) {
            let floats = &mut [0.0; PIECE_TOKENS][..piece.len()];
            for (run, rows) in step.pass.runs_in(piece.clone()) {
                for (factor, length) in floats[rows].iter_mut().zip(run.position + 1..) {
                    *factor = 1.0 + self.slope * (length as f32 / self.floor).max(1.0).ln();
                }
            }
            step.ops.write(factors.slice(piece), floats);
        }
        factors
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RelativeConfig {
    heads: usize,
    key_value_heads: usize,
    head_width: usize,
    /// Without a window, the convolutions depend on the token and queries take the [`LogScale`].
    slides: bool,
    /// The profiles, and their length. That is also the window's.
    rank: usize,
    extent: usize,
    /// The longest that a query or a key can be, and a head's weights for the profiles.
    head_limit: f32,
    bias_limit: f32,
    epsilon: f32,
}

impl RelativeConfig {
    /// That of one layer.
    pub fn read(loader: &Loader, layer: usize, slides: bool) -> Result<Self> {
        let settings = &loader.settings;
        let either = |sliding: Name, global: Name| if slides { sliding } else { global };
        // A GGUF lists them for every layer.
        let heads = |name: Name| match settings.integers(name).filter(|_| loader.is_gguf()) {
            None => settings.count(name, 1..=MAXIMUM_HEADS),
            Some(each) => (each.get(layer).map(|&heads| heads as usize))
                .filter(|heads| (1..=MAXIMUM_HEADS).contains(heads))
                .ok_or_else(|| {
                    settings.invalid(name, format_args!("1 to {MAXIMUM_HEADS} for each layer"))
                }),
        };
        let shared = Name("num_key_value_heads", "attention.head_count_kv");
        let key_value_heads = heads(either(Name("swa_num_key_value_heads", shared.1), shared))?;
        let heads = heads(either(Name("swa_num_attention_heads", HEADS.1), HEADS))?;
        let width = either(
            Name("swa_head_dim", "attention.key_length_swa"),
            Name("head_dim", "attention.key_length"),
        );
        let head_width = settings.count(width, 1..=MAXIMUM_HEAD_WIDTH)?;
        if !head_width.is_multiple_of(HEAD_WIDTH_STEP) {
            return Err(settings.invalid(width, format_args!("a multiple of {HEAD_WIDTH_STEP}")));
        }
        if !heads.is_multiple_of(key_value_heads) {
            return Err(settings.beyond_limits(format_args!(
                "the {key_value_heads} key and value heads must be a divisor of the {heads} heads"
            )));
        }
        let window =
            [Name("sliding_window", "attention.sliding_window"), Name("sliding_window_size", "")];
        let extent =
            either(settings.first_of(&window), Name("rel_extent", "attention.relative_extent"));
        Ok(Self {
            heads,
            key_value_heads,
            head_width,
            slides,
            rank: settings.count(Name("d_rel", "attention.relative_length"), 1..=MAXIMUM_RANK)?,
            extent: settings.count(extent, 1..=MAXIMUM_EXTENT)?,
            head_limit: settings
                .required_positive(Name("qk_l2_clip_threshold", "attention.qk_clip"))?,
            bias_limit: settings
                .required_positive(Name("rel_l2_clip_threshold", "attention.relative_clip"))?,
            epsilon: loader.epsilon,
        })
    }

    pub fn load(self, loader: &mut Loader) -> Result<RelativeAttention> {
        let Self { heads, key_value_heads, head_width, rank, extent, .. } = self;
        let (width, all, stored) = (loader.width, heads * head_width, key_value_heads * head_width);
        let mut projection = |name, outputs| loader.projection(name, outputs, width);
        let of_queries = [
            projection(Name("attn.wq_du.weight", "attn_q.weight"), all)?,
            projection(Name("attn.gate_attn.weight", "attn_gate.weight"), all)?,
            projection(Name("attn.wr_du.weight", "attn_rel.weight"), heads * rank)?,
            projection(Name("attn.attn_sink_proj.weight", "attn_sink_proj.weight"), heads)?,
        ];
        let mut convolved = |name, stem| -> Result<_> {
            let groups = (!self.slides).then_some(key_value_heads);
            Ok((
                loader.projection(name, stored, width)?,
                ShortConvolution::load(loader, stem, stored, groups)?,
            ))
        };
        let keys_and_values = [
            convolved(
                Name("attn.wk_dv.weight", "attn_k.weight"),
                Name("attn.k_sconv", "attn_k_conv"),
            )?,
            convolved(
                Name("attn.wv_dv.weight", "attn_v.weight"),
                Name("attn.v_sconv", "attn_v_conv"),
            )?,
        ];
        let profiles = Name("attn.rel_logits_proj.proj", "attn_rel_bias.weight");
        let profiles = match loader.is_gguf() {
            true => loader.vector(profiles, &[extent, rank], Transform::Transposed)?,
            false => loader.vector(profiles, &[rank, extent], Transform::None)?,
        };
        let mut scales = |name, each| loader.vector(name, &[heads, each], Transform::None);
        Ok(RelativeAttention {
            config: self,
            query_scales: scales(Name("attn.q_l2_clip.scale", "attn_q_clip.weight"), head_width)?,
            bias_scales: scales(Name("attn.rel_l2_clip.scale", "attn_rel_clip.weight"), rank)?,
            output: loader.projection(
                Name("attn.wo_ud.weight", "attn_output.weight"),
                width,
                all,
            )?,
            of_queries,
            keys_and_values,
            profiles,
        })
    }
}

#[derive(Debug)]
pub struct RelativeAttention {
    config: RelativeConfig,
    /// The queries, the gates, the weights of the profiles, and the sinks.
    of_queries: [Projection; 4],
    keys_and_values: [(Projection, ShortConvolution); 2],
    query_scales: VectorId,
    bias_scales: VectorId,
    profiles: VectorId,
    output: Projection,
}

/// What it remembers. Each round of a loop has its own.
#[derive(Debug)]
pub struct RelativeState {
    stored: StateId,
    histories: [History; 2],
}

impl RelativeAttention {
    pub fn state(&self, loader: &mut Loader) -> RelativeState {
        let RelativeConfig { key_value_heads: heads, head_width, extent, slides, .. } = self.config;
        let shape = match slides {
            true => State::Window(Window { heads, head_width, positions: extent, mutual_rows: 0 }),
            false => State::KeyValues { heads, head_width },
        };
        let histories = self.keys_and_values.each_ref().map(|(_, it)| it.history(loader));
        RelativeState { stored: loader.state(shape), histories }
    }

    /// Puts a block's result in `out`. `input` gives the normed rows that the queries are made of,
    /// then those of the keys, and then those of the values.
    pub fn forward(
        &self,
        step: &mut Step,
        (state, block): (&RelativeState, Range<usize>),
        out: Rows,
        mut input: impl FnMut(&mut Step, usize) -> Rows,
    ) {
        let RelativeConfig { heads, head_width, head_limit, rank, bias_limit, epsilon, .. } =
            self.config;
        let x = input(step, 0);
        let [queries, gates, weights, sinks] = self.of_queries.map(|it| step.project(x, it));
        let projected = [0, 1].map(|which| {
            let ((projection, convolution), x) =
                (&self.keys_and_values[which], input(step, 1 + which));
            let [rows] = state.histories[which].inputs(step, x.count);
            step.project_into(rows, x, *projection);
            (rows, convolution.own_weights(step, x))
        });
        let [keys, from] = [0, 1].map(|which| {
            let (rows, own_weights) = projected[which];
            let (out, place) =
                (step.rows(rows.count, rows.width), (&state.histories[which], block.clone()));
            self.keys_and_values[which].1.apply(step, place, [out, rows, own_weights], false);
            out
        });

        let factors = (!self.config.slides).then(|| step.query_scales.slice(block.clone()));
        for (x, group, limit, weight, factors) in [
            (queries, head_width, head_limit, Some(self.query_scales), factors),
            (weights, rank, bias_limit, Some(self.bias_scales), factors),
            (keys, head_width, head_limit, None, None),
        ] {
            step.ops.rowwise(x, Rowwise::Clip { group, limit, weight, factors });
        }
        let (values, group) = (step.rows(from.count, from.width), head_width);
        step.ops.rowwise(
            values,
            Rowwise::Normalize { from, group, centered: false, weight: None, epsilon },
        );

        let whole = Attention {
            queries,
            keys,
            values,
            angles: Rows::empty(x.count),
            state: state.stored,
            sequence: Default::default(),
            position: 0,
            heads,
            gated: false,
            query_norm: None,
            key_norm: None,
            rotation: Rotation::Halves,
            scale: (head_width as f32).sqrt().recip(),
            causal: true,
            sinks: None,
            picked: None,
            biases: Some(Biases { weights, profiles: self.profiles, sinks }),
        };
        let attended = step.rows(x.count, queries.width);
        for (run, rows) in step.pass.runs_in(block) {
            let (sequence, position) = (run.sequence, run.position);
            let attention = Attention { sequence, position, ..whole.slice(rows.clone()) };
            step.ops.run(Operation::Attend(attended.slice(rows), attention));
        }
        step.ops.rowwise(attended, Rowwise::Gate(gates));
        step.project_into(out, attended, self.output);
    }

    pub fn accept(&self, step: &mut Step, state: &RelativeState, tokens: usize) {
        for ((_, convolution), history) in self.keys_and_values.iter().zip(&state.histories) {
            convolution.accept(step, history, tokens);
        }
    }
}
