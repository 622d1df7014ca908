//! The tower of Qwen3.5, Qwen3.6 and Qwen3.8: a vision transformer at the image's own size, and an
//! MLP that merges each two by two patches into a token.

use std::f32::consts::FRAC_1_SQRT_2;

use spillway_formats::{Matrix, Result};
use spillway_ops::{Rows, Rowwise};

use super::attention::{Attention, Rotary};
use super::patches::{Kernel, Patches};
use super::processor::{Channels, Processor, Size};
use super::stage::{COLUMN_STEP, Halt, Stage};
use super::weights::{Linear, Norm, Shape, ShapeNames, Weights};
use super::{Design, Encoder, Grid, Markers, Parts};
use crate::settings::{Name, Synonyms};

pub const DESIGN: Design = Design {
    architectures: &["qwen3_5_moe", "qwen35moe", "qwen4_exp", "qwen4exp"],
    projector: "qwen3vl_merger",
    markers: Markers { placeholder: "<|image_pad|>", around: None },
    load,
};

const SYNONYMS: Synonyms = &[
    // mlx-vlm's and mlx-lm's.
    ("visual.", "vision_tower."),
    ("visual.", "model.vision_tower."),
    // Ollama's.
    ("patch_embd", "patch_embed"),
    ("position_embd", "pos_embed"),
    ("ln1", "norm1"),
    ("ln2", "norm2"),
    ("ffn_up", "mlp.linear_fc1"),
    ("ffn_down", "mlp.linear_fc2"),
    ("post_ln", "merger.norm"),
    ("mm.0", "v.merger.linear_fc1"),
    ("mm.2", "v.merger.linear_fc2"),
];

/// The published processor's least. Its most, 16,384, would take hours on a small processor.
const FEWEST_TOKENS: usize = 64;
const DEFAULT_TOKENS: usize = 1024;
/// The most that one side of an image is longer than the other.
const NARROWEST: usize = 200;
/// What transformers takes where a processor's settings are silent. The published ones are not.
const UNSTATED_SIZE: Size =
    Size { shortest_edge: Some(56 * 56), longest_edge: Some(28 * 28 * 1280) };
const UNSTATED_NORMAL: [Channels; 2] = [
    Channels::Each([0.48145466, 0.4578275, 0.40821073]),
    Channels::Each([0.26862954, 0.26130258, 0.27577711]),
];
/// The frames of a video that share a patch.
const FRAMES: usize = 2;

#[derive(Debug)]
struct Tower {
    token_pixels: usize,
    /// The least and the most pixels that an image is resized to, unless fewer are wanted.
    areas: [usize; 2],
    kernel: Kernel,
    /// A square of learned rows, which is stretched over the image.
    positions: Matrix,
    rotary: Rotary,
    layers: Vec<(Attention, Mlp)>,
    merger: Mlp,
}

#[derive(Debug)]
struct Mlp {
    norm: Norm,
    up: Linear,
    down: Linear,
}

fn load(weights: &mut Weights, processor: &Processor, decoder_width: usize) -> Result<Parts> {
    let settings = weights.settings;
    weights.synonyms = SYNONYMS;
    let names = ShapeNames {
        layers: "vision_config.depth",
        heads: "vision_config.num_heads",
        activation: "vision_config.hidden_act",
        merge: ("vision_config.spatial_merge_size", 2),
    };
    let shape @ Shape { width, mlp_width, .. } = Shape::read(weights, names)?;
    let base = Shape::rotary_base(&settings, 10_000.0)?;
    weights.biased = true;
    weights.enter(Name("visual.", ""));

    let layers = weights.layers(Name("blocks", "v.blk"), shape.layers, |weights| {
        let attention = Attention {
            norm: weights.norm(Name("norm1", "ln1"), width)?,
            projections: projections(weights, width)?,
            head_norms: None,
            scale: (shape.head_width() as f32).sqrt().recip(),
            output: weights.linear(Name("attn.proj", "attn_out"), width, width)?,
            output_norm: None,
        };
        let mlp = Mlp {
            norm: weights.norm(Name("norm2", "ln2"), width)?,
            up: weights.linear(Name("mlp.linear_fc1", "ffn_up"), mlp_width, width)?,
            down: weights.linear(Name("mlp.linear_fc2", "ffn_down"), width, mlp_width)?,
        };
        Ok((attention, mlp))
    })?;
    let merged = width * shape.merge.pow(2);
    let merger = Mlp {
        norm: weights.norm(Name("merger.norm", "v.post_ln"), width)?,
        up: weights.linear(Name("merger.linear_fc1", "mm.0"), merged, merged)?,
        down: weights.linear(Name("merger.linear_fc2", "mm.2"), decoder_width, merged)?,
    };
    let positions = Name("pos_embed.weight", "v.position_embd.weight");
    let rows = weights.shape(positions).and_then(<[_]>::first).copied().unwrap_or(1);
    let token_pixels = shape.patch_pixels * shape.merge;
    let has_file = processor.path.is_some() && settings.gguf().is_none();
    let size = processor.size.unwrap_or(if has_file { UNSTATED_SIZE } else { Size::default() });
    let area =
        |stated: Option<u32>, tokens| stated.map_or(tokens * token_pixels.pow(2), |it| it as usize);
    let least = area(processor.min_pixels.or(size.shortest_edge), FEWEST_TOKENS);
    let most = area(processor.max_pixels.or(size.longest_edge), DEFAULT_TOKENS);
    if least.min(most) == 0 {
        return Err(processor.unsupported("size"));
    }
    let [mean, deviation] = if has_file { UNSTATED_NORMAL } else { [Channels::All(0.5); 2] };
    let normal = (processor.image_mean.unwrap_or(mean), processor.image_std.unwrap_or(deviation));
    let levels = processor.levels(processor.do_normalize.unwrap_or(true).then_some(normal))?;
    let tower = Tower {
        token_pixels,
        areas: [least, most.min(DEFAULT_TOKENS * token_pixels.pow(2))],
        kernel: kernel(weights, shape)?,
        positions: weights.tensor(positions, &[rows.isqrt().max(1).pow(2), width])?,
        rotary: Rotary { base, parts: 1, row_first: true },
        layers,
        merger,
    };
    Ok((shape, levels, Box::new(tower)))
}

/// The queries, keys and values. Only Ollama stores them apart.
fn projections(weights: &mut Weights, width: usize) -> Result<[Linear; 3]> {
    if weights.shape(Name("", "attn_q.weight")).is_some() {
        let mut part = |name| weights.linear(Name("", name), width, width);
        return Ok([part("attn_q")?, part("attn_k")?, part("attn_v")?]);
    }
    let fused = weights.linear(Name("attn.qkv", "attn_qkv"), 3 * width, width)?;
    Ok([0, 1, 2].map(|part| fused.slice(part * width..(part + 1) * width)))
}

/// llama.cpp has a tensor for each frame, Ollama joins the first two dimensions, and MLX puts the
/// channels last.
fn kernel(weights: &mut Weights, shape: Shape) -> Result<Kernel> {
    let (width, side) = (shape.width, shape.patch_pixels);
    let name = Name("patch_embed.proj.weight", "v.patch_embd.weight");
    let as_mlx = [width, FRAMES, side, side, 3];
    let channels_first = weights.shape(name) != Some(&as_mlx);
    let as_ollama = [width * 3, FRAMES, side, side];
    let tensors = if weights.shape(name) == Some(&as_ollama) {
        vec![weights.tensor(name, &as_ollama)?]
    } else if weights.settings.gguf().is_some() {
        let second = Name("", "v.patch_embd.weight.1");
        let frame = [width, 3, side, side];
        vec![weights.tensor(name, &frame)?, weights.tensor(second, &frame)?]
    } else {
        let stored = if channels_first { [width, 3, FRAMES, side, side] } else { as_mlx };
        vec![weights.tensor(name, &stored)?]
    };
    let bias = weights.bias(Name("patch_embed.proj", "v.patch_embd"), width)?;
    Ok(Kernel { tensors, channels_first, bias })
}

impl Encoder for Tower {
    /// The nearest whole tokens, scaled only if they are too many or too few.
    fn grid(&self, width: usize, height: usize, tokens: Option<usize>) -> Grid {
        let (sides, step) = ([height as f64, width as f64], self.token_pixels as f64);
        let (area, [least, most]) = (sides[0] * sides[1], self.areas(tokens).map(|it| it as f64));
        let nearest = sides.map(|side| (side / step).round_ties_even());
        let [rows, columns] = match nearest[0] * nearest[1] * step * step {
            pixels if pixels > most => {
                sides.map(|side| (side / (area / most).sqrt() / step).floor().max(1.0))
            }
            pixels if pixels < least => {
                sides.map(|side| (side * (least / area).sqrt() / step).ceil())
            }
            _ => nearest,
        };
        Grid { rows: rows as usize, columns: columns as usize }
    }

    fn most_tokens(&self, tokens: Option<usize>) -> usize {
        let [least, most] = self.areas(tokens).map(|area| area.div_ceil(self.token_pixels.pow(2)));
        // Rounding adds up to a row and a column, and leaves a narrow image at least one row.
        most.max(least + (least * (NARROWEST + 3)).isqrt() + 2).max(NARROWEST)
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
        let norm = stage.load_norm(self.merger.norm)?;
        let normed = stage.normalize(x, Some(norm));
        let hidden = stage.project_in_pieces(patches.by_token(normed), self.merger.up)?;
        // Only this GELU is the exact one.
        stage.map_on_host(hidden, |x| x * (1.0 + libm::erff(x * FRAC_1_SQRT_2)) / 2.0)?;
        stage.project_in_pieces(hidden, self.merger.down)
    }
}

impl Tower {
    fn areas(&self, tokens: Option<usize>) -> [usize; 2] {
        let most = tokens.map_or(self.areas[1], |tokens| tokens * self.token_pixels.pow(2));
        [self.areas[0].min(most), most]
    }

    /// Bilinear, with the corners of the table on those of the image.
    fn positions(&self, stage: &mut Stage, patches: &Patches) -> Result<Rows, Halt> {
        let (table, side) = (stage.floats(self.positions)?, self.positions.rows.isqrt());
        let taps = |place: usize, length: usize| {
            let at = (place * (side - 1)) as f32 / (length - 1).max(1) as f32;
            [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(side - 1), at.fract())]
        };
        Ok(stage.fill(patches.padded_count(), self.positions.columns, |patch, out| {
            let [rows, columns] = [0, 1].map(|a| taps(patches.place(patch)[a], patches.sides()[a]));
            for (row, down) in rows {
                for (column, across) in columns {
                    let learned = &table[(row * side + column) * out.len()..];
                    out.iter_mut().zip(learned).for_each(|(sum, x)| *sum += down * across * x);
                }
            }
        }))
    }
}

impl Mlp {
    /// `x += down(gelu(up(norm(x))))`.
    fn add_to(&self, stage: &mut Stage, x: Rows) -> Result<(), Halt> {
        let norm = stage.load_norm(self.norm)?;
        let up = stage.load(self.up, self.up.weight.rows.next_multiple_of(COLUMN_STEP))?;
        let down = stage.load(self.down, x.width)?;
        stage.for_each_block(x.count, |stage, block| {
            let x = x.slice(block);
            let normed = stage.normalize(x, Some(norm));
            let hidden = stage.project(normed, up);
            stage.gelu(hidden);
            let mixed = stage.project(hidden, down);
            stage.ops.rowwise(x, Rowwise::Add(mixed));
        });
        Ok(())
    }
}
