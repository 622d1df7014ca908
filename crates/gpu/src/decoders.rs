//! The block decoders in `kernels/blocks/`, and the products that are compiled around them.

use include_dir::{Dir, include_dir};
use spillway_formats::Encoding;
use spillway_formats::codebooks::Codebook;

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
    let words = |codebook| match codebook {
        Codebook::Nibbles(values) => {
            let value = |nibble: usize| u32::from(values[nibble].cast_unsigned());
            (0..256).map(|byte| value(byte % 16) | value(byte / 16) << 16).collect()
        }
        Codebook::Grid(words) => words.to_vec(),
    };
    Encoding::all().filter_map(|encoding| encoding.format().codebook).flat_map(words).collect()
}

const fn codebook_words(encodings: &[Encoding]) -> usize {
    let [first, rest @ ..] = encodings else { return 0 };
    codebook_words(rest)
        + match first.format().codebook {
            Some(Codebook::Nibbles(_)) => 256,
            Some(Codebook::Grid(words)) => words.len(),
            None => 0,
        }
}

/// A block decoder, and how it may load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Decoder {
    encoding: Encoding,
    aligned: bool,
}

impl Decoder {
    /// `aligned` says whether every plane starts at a multiple of sixteen bytes.
    pub fn new(encoding: Encoding, aligned: bool) -> Self {
        let run_bytes = encoding.row_bytes(encoding.block_weights().max(32))[0];
        let aligned = aligned && run_bytes.is_multiple_of(16);
        Self { encoding: encoding.representative(), aligned }
    }

    fn source(self) -> String {
        let shared = match (self.encoding, self.encoding.format().codebook) {
            (_, Some(Codebook::Nibbles(_))) => files!("blocks/coded"),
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
            Encoding::Float(_) => Self { floats: Some(decoder), ..Self::bare(weights, false) },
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

    pub fn source(self) -> String {
        let is_aligned = |decoder: Option<Decoder>| decoder.is_some_and(|decoder| decoder.aligned);
        let (codebook, words) = self.quants.and_then(Decoder::codebook).unwrap_or_default();
        [
            &*flags(&[
                ("INTEGERS", self.integers),
                ("QUANTS", self.quants.is_some()),
                ("FLOATS", self.floats.is_some()),
                ("QUANTS_ALIGNED", is_aligned(self.quants)),
                ("FLOATS_ALIGNED", is_aligned(self.floats)),
            ]),
            &constants(&[("CODEBOOK", codebook), ("CODEBOOK_WORDS", words)]),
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
