//! The block decoders in `kernels/blocks/`, and the products that are compiled around them.

use include_dir::{Dir, include_dir};
use spillway_formats::codebooks::{Codebook, iq1, iq2};
use spillway_formats::{Encoding, Float, Matrix, TensorScale, TileScale, Tiles};

use crate::kernels::product::RUN;
use crate::shaders::{constants, files, flags};

/// An encoding's decoder is the file here that is named for it.
static BLOCKS: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/kernels/blocks");

fn source_of(encoding: Encoding) -> Option<&'static str> {
    BLOCKS.get_file(encoding.file_stem() + ".wgsl")?.contents_utf8()
}

pub fn exists(encoding: Encoding) -> bool {
    // A matrix's code can give an affine group up to eight runs.
    source_of(encoding).is_some() && matches!(encoding.block_weights(), 1 | 32 | 64 | 128 | 256)
}

/// The codebooks come first in the control buffer, in the order of their encodings.
pub const CODEBOOK_WORDS: usize = codebook_words(Encoding::BLOCKS);

pub fn codebooks() -> Vec<u32> {
    Encoding::BLOCKS.iter().flat_map(|&encoding| codebook(encoding)).collect()
}

/// In the form that `coded.wgsl` or `grids.wgsl` describes.
fn codebook(encoding: Encoding) -> Vec<u32> {
    match (encoding.format().codebook, points_of_eight(encoding)) {
        (_, Some(points)) => {
            let word = |pair: &[u16]| {
                let digits = u32::from(pair[0]) | u32::from(pair[1]) << 16;
                (0..16).map(|at| (digits >> (2 * at) & 3) << (at % 4 * 8 + at / 4 * 2)).sum()
            };
            points.chunks(2).map(word).collect()
        }
        (Some(Codebook::Nibbles(values)), _) => {
            let value = |nibble: usize| u32::from(values[nibble].cast_unsigned());
            let shift = if encoding.block_bytes()[1] > 0 { 8 } else { 16 };
            (0..256).map(|byte| value(byte % 16) | value(byte / 16) << shift).collect()
        }
        (Some(Codebook::Grid(words)), _) => words.to_vec(),
        (None, _) => Vec::new(),
    }
}

/// The grids that are kept as digits. Spelled out, they would not fit in a workgroup's memory.
const fn points_of_eight(encoding: Encoding) -> Option<&'static [u16]> {
    match encoding {
        Encoding::Iq1S | Encoding::Iq1M => Some(&iq1::POINTS),
        Encoding::Iq2Xxs => Some(&iq2::XXS),
        Encoding::Iq2Xs => Some(&iq2::XS),
        Encoding::Iq2S => Some(&iq2::S),
        _ => None,
    }
}

const fn codebook_words(encodings: &[Encoding]) -> usize {
    let [first, rest @ ..] = encodings else { return 0 };
    codebook_words(rest)
        + match (first.format().codebook, points_of_eight(*first)) {
            (_, Some(points)) => points.len() / 2,
            (Some(Codebook::Nibbles(_)), _) => 256,
            (Some(Codebook::Grid(words)), _) => words.len(),
            (None, _) => 0,
        }
}

/// A block decoder, and how it may load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Decoder {
    encoding: Encoding,
    /// Every block starts at a multiple of so many bytes.
    alignment: usize,
    scale: Option<TensorScale>,
}

impl Decoder {
    /// `aligned` says whether every plane of blocks starts at a multiple of sixteen bytes.
    pub fn new(encoding: Encoding, aligned: bool) -> Self {
        // The shape of FP8's tiles is compiled in, since a launch has no room for it.
        let encoding = if encoding.is_float() { encoding } else { encoding.representative() };
        let bytes = encoding.row_bytes(encoding.block_weights().max(RUN))[0];
        let fits = |alignment: &usize| aligned && bytes.is_multiple_of(*alignment);
        Self { encoding, alignment: [16, 4, 2].into_iter().find(fits).unwrap_or(1), scale: None }
    }

    pub fn of(matrix: &Matrix, aligned: bool) -> Self {
        Self { scale: matrix.scale, ..Self::new(matrix.encoding, aligned) }
    }

    fn source(self) -> String {
        let shared = match (self.encoding, self.encoding.format().codebook) {
            (_, Some(Codebook::Nibbles(_))) => files!("blocks/coded"),
            (_, Some(Codebook::Grid(_))) => files!("blocks/grids"),
            (Encoding::Fp8(tiles), _) => &tile_constants(tiles),
            (Encoding::Affine { .. }, _) => files!("blocks/affine"),
            (Encoding::Float(float), _) if float.bytes() == 2 => files!("blocks/float16"),
            _ => "",
        };
        [shared, source_of(self.encoding).expect("the device checked the encodings")].concat()
    }

    /// Where its codebook starts in the control buffer, and its words.
    fn codebook(self) -> Option<(usize, usize)> {
        let index = Encoding::BLOCKS.iter().position(|&encoding| encoding == self.encoding)?;
        Some((codebook_words(&Encoding::BLOCKS[..index]), codebook_words(&[self.encoding])))
    }
}

/// For `f8_e4m3.wgsl`.
fn tile_constants(tiles: Option<Tiles>) -> String {
    let scale_bytes = tiles.map_or(0, |tiles| tiles.scale.bytes());
    let Tiles { row_shift, column_shift, lead, scale } = tiles.unwrap_or(Tiles::MXFP8);
    let float = if let TileScale::Float(float) = scale { float } else { Float::F32 };
    constants(&[
        ("SCALE_BYTES", scale_bytes),
        ("SCALE_TYPE", float as usize),
        ("ROW_SHIFT", row_shift.into()),
        ("RUN_SHIFT", usize::from(column_shift) - RUN.ilog2() as usize),
        ("LEAD", lead.into()),
    ])
}

/// For `tensor_scale`.
fn scale_constant(name: &str, decoder: Option<Decoder>) -> String {
    let scale = decoder.and_then(|decoder| decoder.scale);
    let constant = scale.map_or(0.0, TensorScale::constant);
    let divides = u8::from(scale == Some(TensorScale::Divisor));
    format!("const {name} = vec2<f32>({constant:e}, {divides});\n")
}

/// Where a product's weights are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Weights {
    Dense,
    Routed,
    Scratch,
}

/// What a product is compiled for. `matvec` can have a quantized and a float encoding at once,
/// since a layer's small matrices are often floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub weights: Weights,
    /// Whether quantized weights meet rounded inputs.
    pub integers: bool,
    quants: Option<Decoder>,
    floats: Option<Decoder>,
}

/// What stands for a decoder that a product never calls.
const NO_QUANTS: &str = "const HALVES = false; const BIASED = false;
    fn decode(planes: vec4<u32>, run: u32) -> Quants { return Quants(); }";
const NO_FLOATS: &str = "fn decode_floats(planes: vec4<u32>, run: u32) -> Run { return Run(); }";

impl Product {
    /// `integers` says whether the device takes quantized weights in integers.
    pub fn new(weights: Weights, decoder: Decoder, integers: bool) -> Self {
        match decoder.encoding {
            Encoding::Float(_) | Encoding::Fp8(_) => {
                Self { floats: Some(decoder), ..Self::bare(weights, false) }
            }
            _ => Self { quants: Some(decoder), ..Self::bare(weights, integers) },
        }
    }

    /// With no decoder, for making inputs ready.
    pub fn bare(weights: Weights, integers: bool) -> Self {
        Self { weights, integers, quants: None, floats: None }
    }

    /// The product that can do the work of both, if there is one.
    pub fn with(self, other: Self) -> Option<Self> {
        let either = |own: Option<Decoder>, other: Option<Decoder>| {
            own.zip(other).is_none_or(|(own, other)| own == other).then_some(own.or(other))
        };
        Some(Self {
            weights: self.weights,
            integers: self.integers || other.integers,
            quants: either(self.quants, other.quants)?,
            floats: either(self.floats, other.floats)?,
        })
    }

    /// Whether its quants have one scale for a run, and at most a small codebook.
    pub fn is_plain(self) -> bool {
        self.quants.is_some_and(|quants| {
            quants.codebook().is_none_or(|(_, words)| words <= 256)
                && !quants.source().contains("const HALVES = true;")
        })
    }

    pub fn source(self) -> String {
        let alignment = |decoder: Option<Decoder>| decoder.map_or(1, |decoder| decoder.alignment);
        let (codebook, words) = self.quants.and_then(Decoder::codebook).unwrap_or_default();
        [
            &*flags(&[
                ("INTEGERS", self.integers),
                ("QUANTS", self.quants.is_some()),
                ("FLOATS", self.floats.is_some()),
                ("FLOATS_ALIGNED", alignment(self.floats) == 16),
            ]),
            &constants(&[("CODEBOOK", codebook), ("CODEBOOK_WORDS", words)]),
            &constants(&[("QUANTS_ALIGNMENT", alignment(self.quants))]),
            &scale_constant("QUANTS_SCALE", self.quants),
            &scale_constant("FLOATS_SCALE", self.floats),
            match self.weights {
                Weights::Dense => files!("reduce", "product", "dense", "blocks/common"),
                Weights::Routed => files!("product", "routed", "blocks/common"),
                Weights::Scratch => files!("reduce", "product", "dense", "blocks/scratch"),
            },
            &self.quants.map_or(NO_QUANTS.into(), Decoder::source),
            &self.floats.map_or(NO_FLOATS.into(), Decoder::source),
        ]
        .concat()
    }
}
