//! Multi-head latent attention. Every head's key and value are projections of one short row, the
//! latent, and only that is kept. So a head's key matrix is applied to its query instead, and its
//! value matrix to the weighted sum of the latents.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{
    Gathered, Latents, MOST_LATENT_HEADS, MOST_LATENT_VALUES, MOST_LATENT_WIDTH, Norm, Operation,
    Picked, Rows, Rowwise, State, StateId,
};

use super::Projection;
use crate::loader::Loader;
use crate::settings::Setting::Flag;
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::Step;

const MAXIMUM_HEAD_WIDTH: usize = 1024;
/// Each head's key matrix, transposed, and its value matrix: as llama.cpp and mlx-lm convert them.
const KEYS: Name = Name("self_attn.embed_q.weight", "attn_k_b.weight");
const VALUES: Name = Name("self_attn.unembed_out.weight", "attn_v_b.weight");
/// Both, head after head, as they are published.
const KEYS_AND_VALUES: Name = Name("self_attn.kv_b_proj.weight", "attn_kv_b.weight");

#[derive(Clone, Copy, Debug)]
pub struct LatentConfig {
    heads: usize,
    pub query_rank: usize,
    latent_width: usize,
    /// A key has so many floats from the latent, and then the rotated ones, which all heads share.
    plain_width: usize,
    /// If there are any, they turn by the decoder's first rotation.
    pub rotated_width: usize,
    value_width: usize,
    /// That of the norms on the latent and on the low-rank query.
    pub epsilon: f32,
}

impl LatentConfig {
    pub fn read(loader: &Loader) -> Result<Self> {
        let settings = &loader.settings;
        settings.refuse("biases", Name("attention_bias", ""), &[Flag(false)])?;
        let multiple = |name, step: usize, range| {
            let count = settings.count(name, range)?;
            let invalid = || settings.invalid(name, format_args!("a multiple of {step}"));
            count.is_multiple_of(step).then_some(count).ok_or_else(invalid)
        };
        let (latent, rotated) = (
            Name("kv_lora_rank", "attention.kv_lora_rank"),
            Name("qk_rope_head_dim", "rope.dimension_count"),
        );
        let latent_width = multiple(latent, 32, 32..=MOST_LATENT_VALUES)?;
        let rotated_width = multiple(rotated, 16, 0..=MOST_LATENT_WIDTH - MOST_LATENT_VALUES)?;
        let [key, value] = head_width_names(settings, latent_width + rotated_width)?;
        // A GGUF counts the rotated floats among a key's.
        let counted = if loader.is_gguf() { rotated_width } else { 0 };
        let plain_width = settings.count(key, counted + 32..=MAXIMUM_HEAD_WIDTH)? - counted;
        if !plain_width.is_multiple_of(32) {
            return Err(settings.invalid(key, format_args!("a multiple of 32, plus {counted}")));
        }
        let heads = Name("num_attention_heads", "attention.head_count");
        let query_rank = Name("q_lora_rank", "attention.q_lora_rank");
        Ok(Self {
            heads: settings.count(heads, 1..=MOST_LATENT_HEADS)?,
            query_rank: settings.count(query_rank, 1..=MAXIMUM_WIDTH)?,
            latent_width,
            plain_width,
            rotated_width,
            value_width: settings.count(value, 1..=MAXIMUM_HEAD_WIDTH)?,
            epsilon: loader.epsilon,
        })
    }

    pub fn load(self, loader: &mut Loader) -> Result<LatentAttention> {
        let Self { heads, query_rank, latent_width, rotated_width, epsilon, .. } = self;
        let (width, row_width) = (loader.width, latent_width + rotated_width);
        let mut norm = |name, width| loader.norm(name, width).map(|norm| Norm { epsilon, ..norm });
        let query_norm = Name("self_attn.q_a_layernorm.weight", "attn_q_a_norm.weight");
        let latent_norm = Name("self_attn.kv_a_layernorm.weight", "attn_kv_a_norm.weight");
        let (query_norm, latent_norm) =
            (norm(query_norm, query_rank)?, norm(latent_norm, latent_width)?);
        let low_queries = Name("self_attn.q_a_proj.weight", "attn_q_a.weight");
        let latents = Name("self_attn.kv_a_proj_with_mqa.weight", "attn_kv_a_mqa.weight");
        let queries = Name("self_attn.q_b_proj.weight", "attn_q_b.weight");
        let output = Name("self_attn.o_proj.weight", "attn_output.weight");
        Ok(LatentAttention {
            config: self,
            low_queries: loader.projection(low_queries, query_rank, width)?,
            latents: loader.projection(latents, row_width, width)?,
            query_norm,
            latent_norm,
            queries: loader.projection(queries, heads * self.key_width(), query_rank)?,
            keys_and_values: self.keys_and_values(loader)?,
            output: loader.projection(output, width, heads * self.value_width)?,
            state: loader.state(State::Latents { width: row_width, group_positions: 1 }),
        })
    }

    fn keys_and_values(self, loader: &mut Loader) -> Result<[Projection; 2]> {
        let Self { heads, latent_width, plain_width, value_width, .. } = self;
        if loader.has(KEYS) {
            let keys = loader.find(loader.full_name(KEYS), &[heads, latent_width, plain_width])?;
            let shape = [heads, value_width, latent_width];
            let values = loader.find(loader.full_name(VALUES), &shape)?;
            return Ok([keys, values].map(|matrix| loader.keep_grouped(matrix, heads)));
        }
        let shape = [heads * (plain_width + value_width), latent_width];
        let source = loader.find(loader.full_name(KEYS_AND_VALUES), &shape)?;
        let keys =
            Gathered { source, groups: heads, first_row: 0, rows: plain_width, transposed: true };
        let values =
            Gathered { first_row: plain_width, rows: value_width, transposed: false, ..keys };
        Ok([keys, values].map(|gathered| loader.keep_gathered(gathered)))
    }

    fn key_width(self) -> usize {
        self.plain_width + self.rotated_width
    }
}

/// The settings that have the widths of a head's key and value. A GGUF has two pairs, one of which is
/// for the stored row: llama.cpp and Ollama disagree on which, and Ollama's first files have only one.
fn head_width_names(settings: &Settings, row_width: usize) -> Result<[Name; 2]> {
    let usual = [
        Name("qk_nope_head_dim", "attention.key_length_mla"),
        Name("v_head_dim", "attention.value_length_mla"),
    ];
    if settings.gguf().is_none() {
        return Ok(usual);
    }
    let other = [Name("", "attention.key_length"), Name("", "attention.value_length")];
    let count = |name| settings.optional_count(name, 1..=MAXIMUM_HEAD_WIDTH);
    let is_usual = count(usual[0])?.and(count(usual[1])?).is_some()
        && count(other[0])?.is_none_or(|width| width == row_width);
    Ok(if is_usual { usual } else { other })
}

#[derive(Debug)]
pub struct LatentAttention {
    config: LatentConfig,
    low_queries: Projection,
    latents: Projection,
    query_norm: Norm,
    latent_norm: Norm,
    queries: Projection,
    keys_and_values: [Projection; 2],
    output: Projection,
    state: StateId,
}

impl LatentAttention {
    pub fn forward(&self, step: &mut Step, x: Rows, block: Range<usize>) -> Rows {
        self.forward_picking(step, x, block, |_, _| None)
    }

    /// `pick` may limit what each token sees. It is given the low-rank queries, after their norm.
    pub fn forward_picking(
        &self,
        step: &mut Step,
        x: Rows,
        block: Range<usize>,
        pick: impl FnOnce(&mut Step, Rows) -> Option<Picked>,
    ) -> Rows {
        let (config @ LatentConfig { heads, .. }, [keys, values]) =
            (self.config, self.keys_and_values);
        let [low_queries, rows] = [self.low_queries, self.latents].map(|it| step.project(x, it));
        let low_queries = step.rms_norm(low_queries, self.query_norm);
        let queries = step.project(low_queries, self.queries);
        let picked = pick(step, low_queries);

        let (mut plain, mut query_tails, mut angles) = (queries, Rows::NONE, Rows::NONE);
        if config.rotated_width > 0 {
            let (from, columns) = (queries, config.plain_width);
            (plain, query_tails) = (step.rows(x.count, heads * columns), queries);
            angles = step.angles[0].slice(block.clone());
            let copy = Rowwise::Copy { from, parts: heads, from_column: 0, to_column: 0, columns };
            step.ops.rowwise(plain, copy);
        }
        let (norm, state, sequence) = (Some(self.latent_norm), self.state, Default::default());
        let whole = spillway_ops::LatentAttention {
            latents: Latents { rows, norm, angles, state, sequence, position: 0 },
            queries: step.project_groups(plain, keys),
            query_tails,
            heads,
            scale: (config.key_width() as f32).sqrt().recip(),
            sinks: None,
            compressed: None,
            picked,
        };
        let attended = attend_latents(step, &whole, block);
        let attended = step.project_groups(attended, values);
        step.project(attended, self.output)
    }
}

/// Runs `whole`, which has the rows of a block, for each of its sequences.
pub fn attend_latents(
    step: &mut Step,
    whole: &spillway_ops::LatentAttention,
    block: Range<usize>,
) -> Rows {
    let attended = step.rows(whole.queries.count, whole.queries.width);
    for (run, rows) in step.pass.runs_in(block) {
        let mut attention = whole.slice(rows.clone());
        (attention.latents.sequence, attention.latents.position) = (run.sequence, run.position);
        step.ops.run(Operation::AttendLatents(attended.slice(rows), attention));
    }
    attended
}
