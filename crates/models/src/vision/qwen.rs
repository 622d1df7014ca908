//! The tower of Qwen3.5, Qwen3.6 and Qwen3.8: a vision transformer at the image's own size, and an
//! MLP that merges each two by two patches into a token.

use std::f32::consts::FRAC_1_SQRT_2;

use spillway_formats::{Matrix, Result};
use spillway_ops::{Rows, Rowwise};

use super::attention::{Attention, Rotary};
use super::patches::{Kernel, Patches};
use super::stage::{COLUMN_STEP, Halt, Stage};
use super::weights::{Linear, Norm, Shape, ShapeNames, Weights};
use super::{Design, Encoder, Grid, Markers, Parts};
use crate::settings::Name;

pub const DESIGN: Design = Design {
    architectures: &["qwen3_5_moe", "qwen35moe", "qwen4_exp", "qwen4exp"],
    projector: "qwen3vl_merger",
    markers: Markers { placeholder: "<|image_pad|>", around: None },
    load,
};

/// The published processor's least. Its most, 16,384, would take hours on a small processor.
const FEWEST_TOKENS: usize = 64;
const DEFAULT_TOKENS: usize = 1024;
/// Rounding can give a very narrow image more tokens than were wanted, but not more than this.
const NARROW_TOKENS: usize = 200;
/// The frames of a video that share a patch.
const FRAMES: usize = 2;

#[derive(Debug)]
struct Tower {
    token_pixels: usize,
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

fn load(weights: &mut Weights, decoder_width: usize) -> Result<Parts> {
    let settings = weights.settings;
    let names = ShapeNames {
        layers: "vision_config.depth",
        heads: "vision_config.num_heads",
        activation: "vision_config.hidden_act",
        merge: ("vision_config.spatial_merge_size", 2),
    };
    let shape @ Shape { width, mlp_width, .. } = Shape::read(&settings, names)?;
    let base = settings.positive(Name("vision_config.rope_parameters.rope_theta", ""), 10_000.0)?;
    weights.biased = true;
    weights.enter(Name("visual.", ""));

    let layers = weights.layers(Name("blocks", "v.blk"), shape.layers, |weights| {
        let fused = weights.linear(Name("attn.qkv", "attn_qkv"), 3 * width, width)?;
        let attention = Attention {
            norm: weights.norm(Name("norm1", "ln1"), width)?,
            projections: [0, 1, 2].map(|part| fused.slice(part * width..(part + 1) * width)),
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
    let tower = Tower {
        token_pixels: shape.patch_pixels * shape.merge,
        kernel: kernel(weights, shape)?,
        positions: weights.tensor(positions, &[rows.isqrt().max(1).pow(2), width])?,
        rotary: Rotary { base, parts: 1, row_first: true },
        layers,
        merger,
    };
    Ok((shape, Box::new(tower)))
}

/// A GGUF has a tensor for each frame, and MLX puts the channels last.
fn kernel(weights: &mut Weights, shape: Shape) -> Result<Kernel> {
    let (width, side) = (shape.width, shape.patch_pixels);
    let name = Name("patch_embed.proj.weight", "v.patch_embd.weight");
    let as_mlx = [width, FRAMES, side, side, 3];
    let channels_first = weights.shape(name) != Some(&as_mlx);
    let tensors = if weights.settings.gguf().is_some() {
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
        let pixels = |tokens: usize| tokens as f64 * step * step;
        let (area, most) = (sides[0] * sides[1], tokens.unwrap_or(DEFAULT_TOKENS));
        let nearest = sides.map(|side| (side / step).round_ties_even());
        let [rows, columns] = match (nearest[0] * nearest[1]) as usize {
            count if count > most => {
                sides.map(|side| (side / (area / pixels(most)).sqrt() / step).floor().max(1.0))
            }
            ..FEWEST_TOKENS => {
                sides.map(|side| (side * (pixels(FEWEST_TOKENS) / area).sqrt() / step).ceil())
            }
            _ => nearest,
        };
        Grid { rows: rows as usize, columns: columns as usize }
    }

    fn most_tokens(&self, tokens: Option<usize>) -> usize {
        tokens.unwrap_or(DEFAULT_TOKENS).max(NARROW_TOKENS)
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
