//! The angles of rotary position embedding.
//!
//! Qwen3.5 shares the angles among three axes of position, which for text are all the same.

use spillway_formats::Result;
use spillway_ops::Rows;

use crate::settings::Setting::{Absent, Number, Text};
use crate::settings::{Name, Settings};
use crate::step::Step;

/// The stack buffer that angles are written from. It holds several rows of the widest head.
const BUFFER_FLOATS: usize = 4096;

const FRACTION: [Name; 3] = [
    Name("rope_parameters.partial_rotary_factor", ""),
    Name("rope_scaling.partial_rotary_factor", ""),
    Name("partial_rotary_factor", ""),
];

#[derive(Debug)]
pub struct Rotary {
    /// Radians a position, for each pair that rotates.
    frequencies: Vec<f32>,
}

impl Rotary {
    /// For a family that rotates all of each head.
    pub fn whole(settings: &Settings, head_width: usize) -> Result<Self> {
        settings.refuse("partial rotation", settings.first_of(&FRACTION), &[Number(1.0)])?;
        Self::partial(settings, head_width, 1.0)
    }

    /// For a family that rotates the first part of each head.
    pub fn partial(settings: &Settings, head_width: usize, default_fraction: f32) -> Result<Self> {
        refuse_scaling(settings)?;
        let fraction = settings.positive(settings.first_of(&FRACTION), default_fraction)?;
        let width = settings.optional_count(Name("", "rope.dimension_count"), 2..=head_width)?;
        let width = width.unwrap_or((head_width as f32 * fraction) as usize);
        if !(2..=head_width).contains(&width) || !width.is_multiple_of(2) {
            return Err(settings.beyond_limits(format_args!(
                "the rotated part of a head must be even and at most {head_width}, but is {width}"
            )));
        }
        let base = settings.first_of(&[
            Name("rope_parameters.rope_theta", "rope.freq_base"),
            Name("rope_scaling.rope_theta", ""),
            Name("rope_theta", ""),
        ]);
        let base = settings.positive(base, 10_000.0)?;
        // Each step is rounded to `f32` as in transformers; late positions magnify the difference.
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / width as f32;
            1.0 / f64::from(base).powf(exponent.into()) as f32
        };
        Ok(Self { frequencies: (0..width / 2).map(frequency).collect() })
    }

    /// For each token of the pass, the cosines and then the sines.
    pub fn angles(&self, step: &mut Step) -> Rows {
        let angles = step.rows(step.pass.tokens(), 2 * self.frequencies.len());
        if step.rehearsal {
            return angles;
        }
        let mut buffer = [0.0; BUFFER_FLOATS];
        let piece_tokens = BUFFER_FLOATS / angles.width;
        for start in (0..angles.count).step_by(piece_tokens) {
            let piece = angles.slice(start..angles.count.min(start + piece_tokens));
            let floats = &mut buffer[..piece.floats().len()];
            let runs = step.pass.runs_in(start..start + piece.count);
            let positions = runs.flat_map(|(run, _)| run.position..run.position + run.tokens);
            for (row, position) in floats.chunks_exact_mut(angles.width).zip(positions) {
                self.fill(row, position);
            }
            step.ops.write(piece, floats);
        }
        angles
    }

    fn fill(&self, row: &mut [f32], position: usize) {
        let (cosines, sines) = row.split_at_mut(self.frequencies.len());
        for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
            let angle = f64::from(position as f32 * frequency);
            (*cosine, *sine) = (angle.cos() as f32, angle.sin() as f32);
        }
    }
}

fn refuse_scaling(settings: &Settings) -> Result<()> {
    let refuse = |name, harmless: &[_]| settings.refuse("RoPE scaling", name, harmless);
    let kinds = [
        Name("rope_parameters.rope_type", ""),
        Name("rope_parameters.type", ""),
        Name("rope_scaling.rope_type", ""),
        Name("rope_scaling.type", ""),
    ];
    for kind in kinds {
        refuse(kind, &[Text("default"), Text("mrope")])?;
    }
    let gguf_kind = Name("", "rope.scaling.type");
    refuse(gguf_kind, &[Text("none"), Text("linear")])?;
    // A factor counts unless the kind switches it off.
    if settings.get(gguf_kind) != Text("none") && settings.get(settings.first_of(&kinds)) == Absent
    {
        let factors = [
            Name("rope_parameters.factor", "rope.scaling.factor"),
            Name("rope_scaling.factor", "rope.scale_linear"),
        ];
        for factor in factors {
            refuse(factor, &[Number(0.0), Number(1.0)])?;
        }
    }
    refuse(Name("", "rope.scaling.attn_factor"), &[Number(1.0)])
}
