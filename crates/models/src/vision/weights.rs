//! Finds a tower's tensors, in a model's own files or in an `mmproj` file.

use std::collections::HashSet;
use std::ops::Range;

use spillway_formats::{Catalog, Error, Matrix, Result, is_calibration};

use super::Design;
use super::stage::COLUMN_STEP;
use crate::settings::Setting::{Absent, Flag, Null, Number, Text};
use crate::settings::{Name, Settings, Synonyms, spelling};

/// How the names of a tower's tensors start, after the `model.` that MLX leaves out.
const IN_FOLDER: [&str; 3] = ["visual.", "vision_tower.", "embed_vision."];
const IN_GGUF: [&str; 3] = ["v.", "mm.", "vision_tower."];
/// An `mmproj` file may have a projector for sound as well.
const FOR_SOUND: &str = "mm.a.";
const MAXIMUM_MLP_WIDTH: usize = 1 << 15;

/// The sizes that every tower has.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub mlp_width: usize,
    /// The side of a patch.
    pub patch_pixels: usize,
    /// The side of a token, in patches.
    pub merge: usize,
    pub epsilon: f32,
}

/// What the families call the sizes that they spell differently, and their own `merge`.
pub struct ShapeNames {
    pub layers: &'static str,
    pub heads: &'static str,
    pub activation: &'static str,
    pub merge: (&'static str, usize),
}

impl Shape {
    pub fn read(weights: &Weights, names: ShapeNames) -> Result<Self> {
        let settings = &weights.settings;
        let gelu = [Text("gelu_pytorch_tanh")];
        settings.refuse("another activation than GELU", Name(names.activation, ""), &gelu)?;
        settings.refuse("another activation than GELU", Name("", "use_silu"), &[Flag(false)])?;
        let plain = [Text("default"), Text("axial")];
        settings.refuse(
            "RoPE scaling",
            Name("vision_config.rope_parameters.rope_type", ""),
            &plain,
        )?;
        settings.refuse("RoPE scaling", Name("vision_config.rope_scaling", ""), &[Null])?;
        let count = |folder, gguf, most| settings.count(Name(folder, gguf), 1..=most);
        let merge = settings.first_of(&[
            Name(names.merge.0, "vision.spatial_merge_size"),
            Name("", "vision.projector.scale_factor"),
        ]);
        let epsilon = Name("vision_config.rms_norm_eps", "vision.attention.layer_norm_epsilon");
        let mlp_width = Name("vision_config.intermediate_size", "vision.feed_forward_length");
        // Each limit is several times what real towers have.
        let shape = Self {
            layers: count(names.layers, "vision.block_count", 128)?,
            width: count("vision_config.hidden_size", "vision.embedding_length", 8192)?,
            heads: count(names.heads, "vision.attention.head_count", 128)?,
            mlp_width: match weights.shape(Name("", "v.blk.0.ffn_up.weight")) {
                // Ollama does not state it.
                Some(&[rows @ 1..=MAXIMUM_MLP_WIDTH, _]) if !settings.is_set(mlp_width) => rows,
                _ => settings.count(mlp_width, 1..=MAXIMUM_MLP_WIDTH)?,
            },
            patch_pixels: count("vision_config.patch_size", "vision.patch_size", 32)?,
            merge: settings.optional_count(merge, 1..=4)?.unwrap_or(names.merge.1),
            epsilon: settings.positive(epsilon, 1e-6)?,
        };
        // A head has pairs that turn with the row, and as many that turn with the column.
        if !shape.width.is_multiple_of(COLUMN_STEP) || !shape.width.is_multiple_of(4 * shape.heads)
        {
            return Err(settings.beyond_limits(format_args!(
                "the vision tower must be a multiple of {COLUMN_STEP} wide, and its heads of 4, but \
                 it has {} heads in {}",
                shape.heads, shape.width
            )));
        }
        Ok(shape)
    }

    pub fn rotary_base(settings: &Settings, default: f32) -> Result<f32> {
        let names = ["vision_config.rope_parameters.rope_theta", "vision_config.rope_theta"];
        settings.positive(
            settings.first_of(&names.map(|name| Name(name, "vision.rope.freq_base"))),
            default,
        )
    }

    pub fn head_width(&self) -> usize {
        self.width / self.heads
    }
}

/// `x · weightᵀ + bias`. Here and in a [`Norm`], a vector is a matrix of one column.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub weight: Matrix,
    pub bias: Option<Matrix>,
}

impl Linear {
    pub fn slice(&self, outputs: Range<usize>) -> Self {
        let bias = self.bias.map(|bias| bias.slice(outputs.clone()));
        Self { weight: self.weight.slice(outputs), bias }
    }
}

/// A layer norm if it has a bias, and otherwise an RMS norm.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weight: Matrix,
    pub bias: Option<Matrix>,
}

pub struct Weights<'a> {
    pub settings: Settings<'a>,
    /// Whether the family's linear layers and norms have biases.
    pub biased: bool,
    pub synonyms: Synonyms,
    catalog: &'a Catalog,
    prefix: String,
    used: HashSet<&'a str>,
    bytes: usize,
}

impl<'a> Weights<'a> {
    /// Refuses files that have no tower of this `design` for a decoder that is so wide.
    pub(super) fn new(catalog: &'a Catalog, design: &Design, decoder_width: usize) -> Result<Self> {
        let settings = Settings::new(catalog.source())?;
        let (prefix, used) = (String::new(), HashSet::new());
        let weights =
            Self { settings, biased: false, synonyms: &[], catalog, prefix, used, bytes: 0 };
        let refusal = |cause, fix| Err(Error::unsupported(catalog.path(), cause, fix));
        if !catalog.names().any(|name| weights.is_of_tower(name)) {
            let fix = "Use a version of the model that has one";
            return refusal("has no vision tower", fix);
        }
        let kind = [Name("", "vision.projector_type"), Name("", "projector_type")];
        let kind = settings.get(settings.first_of(&kind));
        let outputs = settings.get(Name("", "vision.projection_dim"));
        // Ollama keeps the tower in the decoder's file.
        let is_of_kind =
            kind == Text(design.projector) || design.architectures.contains(&settings.architecture);
        let fits = is_of_kind && [Absent, Number(decoder_width as f64)].contains(&outputs);
        if settings.gguf().is_some() && !fits {
            let fix = "Use the mmproj file that was published with this one";
            return refusal("is the vision tower of another model", fix);
        }
        Ok(weights)
    }

    /// Makes names relative to `prefix`.
    pub fn enter(&mut self, prefix: Name) {
        self.prefix = self.pick(prefix).to_owned();
    }

    /// Runs `load` for each layer, with names relative to `stem` and its number.
    pub fn layers<T>(
        &mut self,
        stem: Name,
        layers: usize,
        mut load: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let root = self.prefix.clone();
        let layer = |layer| {
            self.prefix = format!("{root}{}.{layer}.", self.pick(stem));
            load(self)
        };
        let loaded = (0..layers).map(layer).collect();
        self.prefix = root;
        loaded
    }

    pub fn shape(&self, name: Name) -> Option<&'a [usize]> {
        self.catalog.shape(&self.full_name(self.pick(name)))
    }

    pub fn tensor(&mut self, name: Name, shape: &[usize]) -> Result<Matrix> {
        self.find(self.pick(name), shape)
    }

    pub fn vector(&mut self, name: Name, floats: usize) -> Result<Matrix> {
        self.tensor(name, &[floats, 1])
    }

    pub fn linear(&mut self, stem: Name, outputs: usize, inputs: usize) -> Result<Linear> {
        let weight = self.find(&format!("{}.weight", self.pick(stem)), &[outputs, inputs])?;
        Ok(Linear { weight, bias: self.bias(stem, outputs)? })
    }

    pub fn norm(&mut self, stem: Name, width: usize) -> Result<Norm> {
        let Linear { weight, bias } = self.linear(stem, width, 1)?;
        Ok(Norm { weight, bias })
    }

    pub fn bias(&mut self, stem: Name, floats: usize) -> Result<Option<Matrix>> {
        let name = format!("{}.bias", self.pick(stem));
        self.biased.then(|| self.find(&name, &[floats, 1])).transpose()
    }

    /// The bytes that were found. As in the decoder, a tensor that nothing asked for is refused.
    pub fn finish(self) -> Result<usize> {
        let is_used = |name: &str| self.used.contains(name) || is_calibration(name);
        match self.catalog.names().find(|name| self.is_of_tower(name) && !is_used(name)) {
            None => Ok(self.bytes),
            Some(name) => {
                let cause = format!("tensor `{name}` belongs to a feature that is not supported");
                Err(Error::unsupported(self.catalog.path(), cause, "Use the model with text"))
            }
        }
    }

    fn find(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let name = self.full_name(name);
        let matrix = self.catalog.matrix(&name, shape)?;
        self.used.extend(self.catalog.parts_of(&name));
        self.bytes += matrix.bytes();
        Ok(matrix)
    }

    /// transformers keeps the tower under `model.`, and mlx-vlm does not.
    fn full_name(&self, name: &str) -> String {
        let bare = spelling(self.catalog, format!("{}{name}", self.prefix), self.synonyms);
        spelling(self.catalog, bare, &[("", "model.")])
    }

    fn pick(&self, name: Name) -> &'static str {
        if self.settings.gguf().is_some() { name.1 } else { name.0 }
    }

    fn is_of_tower(&self, name: &str) -> bool {
        let starts = if self.settings.gguf().is_some() { &IN_GGUF[..] } else { &IN_FOLDER };
        let name = name.strip_prefix("model.").unwrap_or(name);
        starts.iter().any(|start| name.starts_with(start)) && !name.starts_with(FOR_SOUND)
    }
}
