//! The vision towers, which turn an image into rows of the decoder's input.
//!
//! A tower uses each weight once for an image, and spends far longer computing with it than reading
//! it. So it is never resident: its weights pass through the scratch memory, a layer at a time.

mod attention;
mod gemma;
mod patches;
mod processor;
mod qwen;
mod stage;
mod weights;

use std::fmt::Debug;
use std::ops::ControlFlow;

use spillway_formats::{Catalog, Source};
use spillway_ops::{Operation, Operations, Rows};

use self::patches::Patches;
use self::processor::{Levels, Processor};
use self::stage::{Halt, Host, Stage};
use self::weights::{Shape, Weights};
use crate::Error;
use crate::emitter::Emitter;
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};

pub use stage::Read;

/// An image's tokens, which the decoder reads row after row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
}

impl Grid {
    pub fn tokens(self) -> usize {
        self.rows * self.columns
    }
}

/// The control tokens that stand for an image.
#[derive(Clone, Copy, Debug)]
pub struct Markers {
    /// A chat template writes it once, and it is repeated for each of the image's tokens.
    pub placeholder: &'static str,
    /// What goes before and after those, unless the template writes it.
    pub around: Option<[&'static str; 2]>,
}

/// The memory that encoding an image takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub scratch_floats: usize,
    /// Besides the pixels and the result.
    pub host_bytes: usize,
}

/// What one family's tower does in its own way.
trait Encoder: Debug + Send + Sync {
    /// As the family's image processor chooses it, if `tokens` is the most that is wanted.
    fn grid(&self, width: usize, height: usize, tokens: Option<usize>) -> Grid;

    /// No such grid has more tokens.
    fn most_tokens(&self, tokens: Option<usize>) -> usize;

    fn forward(&self, stage: &mut Stage, patches: &Patches) -> Result<Rows, Halt>;
}

struct Design {
    /// The decoders that take it.
    architectures: &'static [&'static str],
    /// Its name in an `mmproj` file.
    projector: &'static str,
    markers: Markers,
    /// Is given the decoder's width.
    load: fn(&mut Weights, &Processor, usize) -> spillway_formats::Result<Parts>,
}

type Parts = (Shape, Levels, Box<dyn Encoder>);

static DESIGNS: [Design; 2] = [qwen::DESIGN, gemma::DESIGN];

/// A vision tower's structure. Like a [`crate::Model`], it holds no weights.
#[derive(Debug)]
pub struct Tower {
    encoder: Box<dyn Encoder>,
    shape: Shape,
    levels: Levels,
    markers: Markers,
    width: usize,
    weight_bytes: usize,
}

impl Tower {
    /// Whether the family of the model in `catalog` has a tower.
    pub fn is_possible(catalog: &Catalog) -> bool {
        design(catalog).is_some()
    }

    /// Whether the decoder's own files are where to look for it: a folder, or one of Ollama's GGUFs.
    pub fn is_inside(catalog: &Catalog) -> bool {
        matches!(catalog.source(), Source::Folder(_))
            || catalog.names().any(|name| name.starts_with("v."))
    }

    /// The tower for the decoder in `catalog`. `source` is that same catalogue, or an `mmproj` file.
    /// It checks every tensor's shape, and reads no weights.
    pub fn new(catalog: &Catalog, source: &Catalog) -> Result<Self, Error> {
        let design = design(catalog).ok_or_else(|| {
            let (cause, fix) = ("is of a family that reads no images", "Use it with text");
            spillway_formats::Error::unsupported(catalog.path(), cause, fix)
        })?;
        let name = Name("hidden_size", "embedding_length");
        let width = Settings::new(catalog.source())?.count(name, 1..=MAXIMUM_WIDTH)?;
        let mut weights = Weights::new(source, design, width)?;
        crate::unread::refuse_transforms(source.source(), &weights.settings)?;
        let processor = Processor::read(source.source())?;
        let (shape, levels, encoder) = (design.load)(&mut weights, &processor, width)?;
        processor.check(shape.patch_pixels, shape.merge)?;
        Ok(Self {
            encoder,
            shape,
            levels,
            markers: design.markers,
            width,
            weight_bytes: weights.finish()?,
        })
    }

    /// The floats that it makes for a token.
    pub fn width(&self) -> usize {
        self.width
    }

    pub fn markers(&self) -> Markers {
        self.markers
    }

    /// The size of the tensors that it uses.
    pub fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    /// The side of a token's square of pixels.
    pub fn token_pixels(&self) -> usize {
        self.shape.patch_pixels * self.shape.merge
    }

    /// The tokens for an image whose sides are within 200 times each other. `tokens` is the most
    /// that are wanted; by default, the model's.
    pub fn grid(&self, width: usize, height: usize, tokens: Option<usize>) -> Grid {
        self.encoder.grid(width, height, tokens)
    }

    /// No such grid has more tokens.
    pub fn most_tokens(&self, tokens: Option<usize>) -> usize {
        self.encoder.most_tokens(tokens)
    }

    /// What [`Self::encode`] takes for any grid of up to so many tokens.
    pub fn footprint(&self, tokens: usize) -> Footprint {
        let mut stage = Stage::new(Emitter::rehearsal(), None, self.shape.epsilon);
        let patches =
            Patches::new((self.shape, self.levels), Grid { rows: 1, columns: tokens }, &[]);
        let finished = self.encoder.forward(&mut stage, &patches);
        debug_assert!(finished.is_ok());
        stage.footprint()
    }

    /// Fills `out` with a row for each token of `grid`. `pixels` are red, green and blue bytes, at
    /// [`Self::token_pixels`] to a token. `after_layer` may stop it.
    pub fn encode(
        &self,
        (ops, read): (&mut dyn Operations, Read),
        (grid, pixels): (Grid, &[u8]),
        after_layer: &mut dyn FnMut() -> ControlFlow<()>,
        out: &mut [f32],
    ) -> spillway_ops::Result<ControlFlow<()>> {
        assert_eq!(pixels.len(), 3 * grid.tokens() * self.token_pixels().pow(2));
        let host = Some(Host { read, after_layer });
        let mut stage = Stage::new(Emitter::new(ops), host, self.shape.epsilon);
        let patches = Patches::new((self.shape, self.levels), grid, pixels);
        stage.ops.run(Operation::BeginPass { tokens: grid.tokens() });
        let rows = self.encoder.forward(&mut stage, &patches);
        stage.ops.run(Operation::EndPass);
        match rows {
            Ok(rows) => stage.ops.read(rows, out).map(ControlFlow::Continue),
            Err(Halt::Stopped) => Ok(ControlFlow::Break(())),
            Err(Halt::Failed(error)) => Err(error),
        }
    }
}

/// Whether models of this architecture may have a tower.
pub fn is_possible(architecture: &str) -> bool {
    DESIGNS.iter().any(|design| design.architectures.contains(&architecture))
}

fn design(catalog: &Catalog) -> Option<&'static Design> {
    let architecture = Settings::new(catalog.source()).ok()?.architecture;
    DESIGNS.iter().find(|design| design.architectures.contains(&architecture))
}
