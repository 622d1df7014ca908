//! The angles of rotary position embedding.
//!
//! Qwen3.5 shares the angles among three axes of position, which for text are all the same.

use std::sync::OnceLock;

use spillway_formats::{Matrix, Result, dequantize};
use spillway_ops::Rows;

use super::yarn::{ATTENTION_FACTOR, Yarn};
use crate::loader::{Loader, ReadBytes};
use crate::settings::Setting::{Absent, Null, Number, Text};
use crate::settings::{Name, Settings};
use crate::step::Step;

/// The stack buffer that angles are written from. It holds several rows of the widest head.
const BUFFER_FLOATS: usize = 4096;
const DEFAULT_BASE: f32 = 10_000.0;

const ROTATED: Name = Name("", "rope.dimension_count");
const FRACTION: [Name; 3] = [
    Name("rope_parameters.partial_rotary_factor", ""),
    Name("rope_scaling.partial_rotary_factor", ""),
    Name("partial_rotary_factor", ""),
];

#[derive(Clone, Debug)]
pub struct Rotary {
    /// Radians a position, for each pair that rotates.
    frequencies: Vec<f32>,
    /// A tensor that divides them, and its values once they are read.
    divisors: Option<(Matrix, OnceLock<Vec<f32>>)>,
    /// Multiplies the cosines and the sines.
    magnitude: f32,
    /// The positions that YaRN is set to reach, or zero.
    pub stretched_context: usize,
    /// A token has the angles of the last multiple of this.
    group_positions: usize,
    /// Of so many pairs, every third turns with a token's height, and with its width. The rest turn
    /// with its time. Without them, a token's place is its position.
    axes: Option<[usize; 2]>,
}

impl Rotary {
    /// Rotates `width` floats of each head.
    pub fn new(width: usize, base: f32) -> Self {
        // Each step is rounded to `f32` as in transformers; late positions magnify the difference.
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / width as f32;
            1.0 / f64::from(base).powf(exponent.into()) as f32
        };
        let frequencies = (0..width / 2).map(frequency).collect();
        Self {
            frequencies,
            divisors: None,
            magnitude: 1.0,
            stretched_context: 0,
            group_positions: 1,
            axes: None,
        }
    }

    /// For a family that rotates all of each head.
    pub fn whole(settings: &Settings, head_width: usize) -> Result<Self> {
        Self::whole_with(settings, head_width, DEFAULT_BASE, Yarn::USUAL)
    }

    /// The same, for one with defaults of its own.
    pub fn whole_with(
        settings: &Settings,
        head_width: usize,
        default_base: f32,
        yarn: Yarn,
    ) -> Result<Self> {
        refuse_partial(settings, head_width)?;
        Self::read(settings, head_width, default_base, yarn)
    }

    /// For a family that rotates the first part of each head.
    pub fn partial(settings: &Settings, head_width: usize, default_fraction: f32) -> Result<Self> {
        let fraction = fraction(settings, default_fraction)?;
        let width = settings.optional_count(ROTATED, 2..=head_width)?;
        let width = width.unwrap_or((head_width as f32 * fraction) as usize);
        if !(2..=head_width).contains(&width) || !width.is_multiple_of(2) {
            return Err(settings.beyond_limits(format_args!(
                "the rotated part of a head must be even and at most {head_width}, but is {width}"
            )));
        }
        Self::read(settings, width, DEFAULT_BASE, Yarn::USUAL)
    }

    fn read(settings: &Settings, width: usize, default_base: f32, yarn: Yarn) -> Result<Self> {
        Self::scaled(settings, width, base(settings, default_base)?, yarn)
    }

    /// For a family that has its own `base`, and whose YaRN changes the angles but no length.
    pub fn with_base(settings: &Settings, width: usize, base: f32) -> Result<Self> {
        settings.refuse("another rotated part", settings.first_of(&FRACTION), &[Null])?;
        let outer = Name("original_max_position_embeddings", "");
        settings.refuse("an original context outside the scaling", outer, &[Null])?;
        Ok(Self { magnitude: 1.0, ..Self::scaled(settings, width, base, Yarn::USUAL)? })
    }

    fn scaled(settings: &Settings, width: usize, base: f32, yarn: Yarn) -> Result<Self> {
        let mut rotary = Self::new(width, base);
        if yarn.is_on(settings) {
            check_sections(settings)?;
            (rotary.magnitude, rotary.stretched_context) =
                yarn.stretch(settings, base, &mut rotary.frequencies)?;
        } else {
            refuse_scaling(settings)?;
        }
        Ok(rotary)
    }

    /// Shares the pairs among the three axes of a token's place, in turns.
    pub fn with_axes(self, settings: &Settings) -> Result<Self> {
        let name = settings.first_of(&[
            Name("rope_parameters.mrope_section", "rope.dimension_sections"),
            Name("rope_scaling.mrope_section", ""),
        ]);
        match *settings.list(name)?.as_deref().unwrap_or(&[11, 11, 10]) {
            [_, height @ 0..=256, width @ 0..=256, ..] => {
                Ok(Self { axes: Some([3 * height as usize, 3 * width as usize]), ..self })
            }
            _ => Err(settings.invalid(name, "a list of three counts of pairs")),
        }
    }

    /// Stills all but the first `pairs`.
    pub fn with_turning(mut self, pairs: usize) -> Self {
        self.frequencies.iter_mut().skip(pairs).for_each(|frequency| *frequency = 0.0);
        self
    }

    pub fn divided_by(self, loader: &mut Loader, name: Name) -> Result<Self> {
        let divisors = loader.find_values(&loader.full_name(name), &[self.frequencies.len()])?;
        Ok(Self { divisors: Some((divisors, OnceLock::new())), ..self })
    }

    /// The rotation of the first token in each token's group.
    pub fn for_groups(&self, group_positions: usize) -> Self {
        Self { group_positions, ..self.clone() }
    }

    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    pub fn read_constants(&self, read: ReadBytes) -> Result<(), String> {
        let Some((matrix, values)) = &self.divisors else { return Ok(()) };
        let (mut bytes, mut floats) = (vec![0; matrix.planes[0].bytes], vec![0.0; matrix.columns]);
        read(matrix.planes[0], &mut bytes)?;
        dequantize(matrix.encoding, [&bytes, &[], &[]], &mut floats);
        _ = values.set(floats);
        Ok(())
    }

    /// For each token of the pass, the cosines and then the sines.
    pub fn angles(&self, step: &mut Step) -> Rows {
        let angles = step.rows(step.pass.tokens(), self.width());
        if step.peaks.is_some() {
            return angles;
        }
        let mut buffer = [0.0; BUFFER_FLOATS];
        let piece_tokens = BUFFER_FLOATS / angles.width;
        for start in (0..angles.count).step_by(piece_tokens) {
            let piece = angles.slice(start..angles.count.min(start + piece_tokens));
            let floats = &mut buffer[..piece.floats().len()];
            let runs = step.pass.runs_in(start..start + piece.count);
            let tokens = runs.flat_map(|(run, _)| (0..run.tokens).map(move |token| (run, token)));
            for (row, (run, token)) in floats.chunks_exact_mut(angles.width).zip(tokens) {
                let position = (run.position + token) / self.group_positions * self.group_positions;
                let place = self.axes.map(|_| step.pass.place(run.sequence, position));
                self.fill(row, place.unwrap_or([position; 3]));
            }
            step.ops.write(piece, floats);
        }
        angles
    }

    fn fill(&self, row: &mut [f32], place: [usize; 3]) {
        let [height, width] = self.axes.unwrap_or_default();
        let (cosines, sines) = row.split_at_mut(self.frequencies.len());
        let divisors = self
            .divisors
            .as_ref()
            .map(|(_, values)| values.get().expect("the constants were read"));
        for (pair, (cosine, sine)) in cosines.iter_mut().zip(sines).enumerate() {
            let frequency =
                self.frequencies[pair] / divisors.map_or(1.0, |divisors| divisors[pair]);
            let position =
                if pair < [0, height, width][pair % 3] { place[pair % 3] } else { place[0] };
            let angle = f64::from(position as f32 * frequency);
            (*cosine, *sine) =
                (angle.cos() as f32 * self.magnitude, angle.sin() as f32 * self.magnitude);
        }
    }
}

fn fraction(settings: &Settings, default: f32) -> Result<f32> {
    match settings.first_of(&FRACTION) {
        // Outside the sections, transformers takes null to mean the whole head.
        name @ Name("partial_rotary_factor", _) if settings.get(name) == Null => Ok(1.0),
        name => settings.positive(name, default),
    }
}

fn refuse_partial(settings: &Settings, head_width: usize) -> Result<()> {
    settings.refuse("partial rotation", settings.first_of(&FRACTION), &[Null, Number(1.0)])?;
    settings.refuse("partial rotation", ROTATED, &[Number(head_width as f64)])
}

/// transformers reads only one of the two sections, and looks in it for one for each kind of layer.
fn check_sections(settings: &Settings) -> Result<()> {
    let names @ [new, old] = [Name("rope_parameters", ""), Name("rope_scaling", "")];
    if settings.is_set(new) && settings.is_set(old) && settings.json(new.0) != settings.json(old.0)
    {
        return Err(settings.invalid(old, "left out, or the same as `rope_parameters`"));
    }
    let is_nested = |name: &Name| {
        settings.json(name.0).as_object().is_some_and(|it| it.values().any(|it| it.is_object()))
    };
    let nested = names.into_iter().find(is_nested);
    nested.map_or(Ok(()), |name| Err(settings.invalid(name, "the same for every layer")))
}

fn base(settings: &Settings, default: f32) -> Result<f32> {
    let names = [
        Name("rope_parameters.rope_theta", "rope.freq_base"),
        Name("rope_scaling.rope_theta", ""),
        Name("rope_theta", ""),
    ];
    settings.positive(settings.first_of(&names), default)
}

pub fn refuse_scaling(settings: &Settings) -> Result<()> {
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
    let is_off = settings.get(gguf_kind) == Text("none")
        || settings.get(settings.first_of(&kinds)) != Absent;
    for factor in [
        Name("rope_parameters.factor", "rope.scaling.factor"),
        Name("rope_scaling.factor", "rope.scale_linear"),
    ] {
        refuse(factor, &[Number(0.0), Number(1.0)])
            .or_else(|error| is_off.then_some(()).ok_or(error))?;
    }
    refuse(ATTENTION_FACTOR, &[Number(1.0)])?;
    check_sections(settings)
}
