//! The tower of Gemma 4: Gemma's own kind of layer over an image of a fixed area, and the mean of
//! each three by three patches as a token.

use spillway_formats::{Matrix, Result};
use spillway_ops::{Rows, Rowwise};

use super::attention::{Attention, Rotary};
use super::patches::{Kernel, Patches};
use super::processor::{Channels, Levels, Processor};
use super::stage::{COLUMN_STEP, Halt, Stage};
use super::weights::{Linear, Norm, Shape, ShapeNames, Weights};
use super::{Design, Encoder, Grid, Markers, Parts};
use crate::settings::Name;

pub const DESIGN: Design = Design {
    architectures: &["gemma4"],
    projector: "gemma4v",
    markers: Markers { placeholder: "<|image|>", around: Some(["<|image>", "<image|>"]) },
    load,
};

/// The areas that it was trained on, in tokens.
const BUDGETS: [usize; 5] = [70, 140, DEFAULT_TOKENS, 560, 1120];
const DEFAULT_TOKENS: usize = 280;

#[derive(Debug)]
struct Tower {
    token_pixels: usize,
    default_tokens: usize,
    /// The longest side that has positions, in tokens.
    longest_side: usize,
    kernel: Kernel,
    /// A learned row for each row of patches, and one for each column.
    positions: [Matrix; 2],
    rotary: Rotary,
    layers: Vec<(Attention, Mlp)>,
    /// `(x - bias) * scale`, after the mean.
    standard: Option<[Matrix; 2]>,
    projection: Linear,
}

#[derive(Debug)]
struct Mlp {
    norm: Norm,
    gate: Linear,
    up: Linear,
    down: Linear,
    output_norm: Norm,
}

fn load(weights: &mut Weights, processor: &Processor, decoder_width: usize) -> Result<Parts> {
    let settings = weights.settings;
    // Some of Ollama's conversions leave these as transformers names them.
    weights.synonyms = &[("v.std_", "model.vision_tower.std_")];
    let names = ShapeNames {
        layers: "vision_config.num_hidden_layers",
        heads: "vision_config.num_attention_heads",
        activation: "vision_config.hidden_activation",
        merge: ("vision_config.pooling_kernel_size", 3),
    };
    let shape @ Shape { width, patch_pixels: side, .. } = Shape::read(weights, names)?;
    let base = Shape::rotary_base(&settings, 100.0)?;
    let projection = Name("embed_vision.embedding_projection", "mm.input_projection");
    let projection = weights.linear(projection, decoder_width, width)?;
    weights.enter(Name("vision_tower.", "v."));

    let channels_first = settings.gguf().is_some();
    let stored =
        if channels_first { &[width, 3, side, side][..] } else { &[width, 3 * side * side] };
    let kernel = Name("patch_embedder.input_proj.weight", "patch_embd.weight");
    let kernel =
        Kernel { tensors: vec![weights.tensor(kernel, stored)?], channels_first, bias: None };
    let table = Name("patch_embedder.position_embedding_table", "position_embd.weight");
    let rows = weights.shape(table).and_then(|sizes| sizes.get(1)).map_or(0, |&rows| rows);
    let rows = rows.max(BUDGETS[0] * shape.merge);
    let table = weights.tensor(table, &[2, rows, width])?;
    let (bias, scale) = (Name("std_bias", "std_bias"), Name("std_scale", "std_scale"));
    let in_gguf = settings.gguf().is_some() && weights.shape(bias).is_some();
    let standard = match settings.flag(Name("vision_config.standardize", ""), in_gguf)? {
        true => Some([weights.vector(bias, width)?, weights.vector(scale, width)?]),
        false => None,
    };
    let default_tokens = processor.max_soft_tokens.unwrap_or(DEFAULT_TOKENS);
    if !BUDGETS.contains(&default_tokens) {
        return Err(processor.unsupported("max_soft_tokens"));
    }
    let stem = Name("encoder.layers", "blk");
    let tower = Tower {
        token_pixels: side * shape.merge,
        default_tokens,
        longest_side: rows / shape.merge,
        kernel,
        positions: [rows, 0].map(|first| table.slice(first..first + rows)),
        rotary: Rotary { base, parts: 2, row_first: false },
        layers: weights.layers(stem, shape.layers, |weights| layer(weights, shape))?,
        standard,
        projection,
    };
    let normal = (
        processor.image_mean.unwrap_or(Channels::All(0.0)),
        processor.image_std.unwrap_or(Channels::All(1.0)),
    );
    let Levels { divisors, offsets } =
        processor.levels(processor.do_normalize.unwrap_or(false).then_some(normal))?;
    // The tower itself then takes 0 to -1, and 1 to 1.
    let levels =
        Levels { divisors: divisors.map(|it| it / 2.0), offsets: offsets.map(|it| 2.0 * it + 1.0) };
    Ok((shape, levels, Box::new(tower)))
}

fn layer(weights: &mut Weights, shape: Shape) -> Result<(Attention, Mlp)> {
    let Shape { width, mlp_width, .. } = shape;
    let attention = Attention {
        norm: weights.norm(Name("input_layernorm", "ln1"), width)?,
        projections: [
            weights.linear(Name("self_attn.q_proj.linear", "attn_q"), width, width)?,
            weights.linear(Name("self_attn.k_proj.linear", "attn_k"), width, width)?,
            weights.linear(Name("self_attn.v_proj.linear", "attn_v"), width, width)?,
        ],
        head_norms: Some([
            weights.norm(Name("self_attn.q_norm", "attn_q_norm"), shape.head_width())?,
            weights.norm(Name("self_attn.k_norm", "attn_k_norm"), shape.head_width())?,
        ]),
        scale: 1.0,
        output: weights.linear(Name("self_attn.o_proj.linear", "attn_out"), width, width)?,
        output_norm: Some(weights.norm(Name("post_attention_layernorm", "attn_post_norm"), width)?),
    };
    let mlp = Mlp {
        norm: weights.norm(Name("pre_feedforward_layernorm", "ln2"), width)?,
        gate: weights.linear(Name("mlp.gate_proj.linear", "ffn_gate"), mlp_width, width)?,
        up: weights.linear(Name("mlp.up_proj.linear", "ffn_up"), mlp_width, width)?,
        down: weights.linear(Name("mlp.down_proj.linear", "ffn_down"), width, mlp_width)?,
        output_norm: weights.norm(Name("post_feedforward_layernorm", "ffn_post_norm"), width)?,
    };
    Ok((attention, mlp))
}

impl Encoder for Tower {
    /// The largest whole tokens in the budget's area, at the image's proportions.
    fn grid(&self, width: usize, height: usize, tokens: Option<usize>) -> Grid {
        let (most, step) = (self.most_tokens(tokens), self.token_pixels as f64);
        let factor = (most as f64 * step * step / (width * height) as f64).sqrt();
        match [height, width].map(|side| (factor * side as f64 / step) as usize) {
            [0, _] => Grid { rows: 1, columns: most.min(width / height) },
            [_, 0] => Grid { rows: most.min(height / width), columns: 1 },
            [rows, columns] => Grid { rows, columns },
        }
    }

    fn most_tokens(&self, tokens: Option<usize>) -> usize {
        let fits = |&budget: &usize| {
            budget <= tokens.unwrap_or(self.default_tokens).min(self.longest_side)
        };
        BUDGETS.into_iter().rfind(fits).unwrap_or(BUDGETS[0])
    }

    fn forward(&self, stage: &mut Stage, patches: &Patches) -> Result<Rows, Halt> {
        let x = self.positions(stage, patches)?;
        stage.scope(|stage| patches.embed(stage, x, &self.kernel))?;
        let angles = self.rotary.angles(stage, patches);
        for (attention, mlp) in &self.layers {
            stage.scope(|stage| attention.add_to(stage, x, patches, angles))?;
            stage.scope(|stage| mlp.add_to(stage, x))?;
            stage.end_layer()?;
        }
        let pooled = pool(stage, patches.by_token(x), x.width);
        if let Some([bias, scale]) = self.standard {
            let (bias, scale) = (stage.vector(bias, x.width)?, stage.vector(scale, x.width)?);
            stage.ops.rowwise(bias, Rowwise::Scale(-1.0));
            stage.ops.rowwise(pooled, Rowwise::Add(bias));
            stage.ops.rowwise(pooled, Rowwise::Multiply(scale));
        }
        let normed = stage.normalize(pooled, None);
        stage.project_in_pieces(normed, self.projection)
    }
}

impl Tower {
    fn positions(&self, stage: &mut Stage, patches: &Patches) -> Result<Rows, Halt> {
        let longest = patches.grid.tokens() * patches.shape.merge;
        let [rows, columns] = self.positions.map(|table| table.slice(0..longest));
        let tables = [stage.floats(rows)?, stage.floats(columns)?];
        Ok(stage.fill(patches.padded_count(), patches.shape.width, |patch, out| {
            for (table, place) in tables.iter().zip(patches.place(patch)) {
                let learned = &table[place * out.len()..];
                out.iter_mut().zip(learned).for_each(|(sum, value)| *sum += value);
            }
        }))
    }
}

/// The mean of each token's patches, times the root of their `width`.
fn pool(stage: &mut Stage, tokens: Rows, width: usize) -> Rows {
    let [sum, patch] = [(); 2].map(|()| stage.rows(tokens.count, width));
    stage.ops.rowwise(sum, Rowwise::Fill(0.0));
    for from_column in (0..tokens.width).step_by(width) {
        let copy =
            Rowwise::Copy { from: tokens, parts: 1, from_column, to_column: 0, columns: width };
        stage.ops.rowwise(patch, copy);
        stage.ops.rowwise(sum, Rowwise::Add(patch));
    }
    stage.ops.rowwise(sum, Rowwise::Scale((width as f32).sqrt() / (tokens.width / width) as f32));
    sum
}

impl Mlp {
    /// `x += output_norm(down(gelu(gate(norm(x))) * up(norm(x))))`.
    fn add_to(&self, stage: &mut Stage, x: Rows) -> Result<(), Halt> {
        let width = self.up.weight.rows.next_multiple_of(COLUMN_STEP);
        let (norm, output_norm) = (stage.load_norm(self.norm)?, stage.load_norm(self.output_norm)?);
        let (gate, up) = (stage.load(self.gate, width)?, stage.load(self.up, width)?);
        let down = stage.load(self.down, x.width)?;
        stage.for_each_block(x.count, |stage, block| {
            let x = x.slice(block);
            let normed = stage.normalize(x, Some(norm));
            let (hidden, up) = (stage.project(normed, gate), stage.project(normed, up));
            stage.gelu(hidden);
            stage.ops.rowwise(hidden, Rowwise::Multiply(up));
            let mixed = stage.project(hidden, down);
            let mixed = stage.normalize(mixed, Some(output_norm));
            stage.ops.rowwise(x, Rowwise::Add(mixed));
        });
        Ok(())
    }
}
