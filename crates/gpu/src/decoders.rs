//! The block decoders in `kernels/blocks/`, and the products that are compiled around them.

use spillway_formats::codebooks::{IQ3_GRID, IQ4_VALUES, MXFP4_VALUES};
use spillway_formats::{Encoding, Float};

use crate::shaders::{constants, files, flags};

/// Where each codebook is in the control buffer, and its words.
const IQ4_CODEBOOK: (usize, usize) = (0, 256);
const MXFP4_CODEBOOK: (usize, usize) = (256, 256);
const IQ3_CODEBOOK: (usize, usize) = (512, 512);
pub const CODEBOOK_WORDS: usize = IQ3_CODEBOOK.0 + IQ3_CODEBOOK.1;

/// The start of the control buffer.
pub fn codebooks() -> Vec<u32> {
    let by_byte = |values: [i8; 16]| {
        let value = move |nibble: usize| u32::from(values[nibble].cast_unsigned());
        (0..256).map(move |byte| value(byte % 16) | value(byte / 16) << 16)
    };
    by_byte(IQ4_VALUES).chain(by_byte(MXFP4_VALUES)).chain(IQ3_GRID).collect()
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
        let encoding = match encoding {
            // One shader serves every group size and float type.
            Encoding::Affine { bits, .. } => {
                Encoding::Affine { bits, group: 32, float: Float::F32 }
            }
            other => other,
        };
        Self { encoding, aligned: aligned && run_bytes.is_multiple_of(16) }
    }

    fn source(self) -> String {
        use Encoding::*;
        let encoding = self.encoding;
        let (flag, decoder) = match encoding {
            Float(self::Float::F32) => (None, files!("blocks/f32")),
            Float(float) => (Some(("BRAIN", float == self::Float::Bf16)), files!("blocks/f16")),
            Q8_0 => (None, files!("blocks/q8_0")),
            Q4_0 => (None, files!("blocks/q4_0")),
            Q5_0 | Q5_1 => (Some(("BIASED", encoding == Q5_1)), files!("blocks/q5")),
            Q2K => (None, files!("blocks/q2_k")),
            Q3K => (None, files!("blocks/q3_k")),
            Q4K | Q5K => (Some(("FIFTH_BITS", encoding == Q5K)), files!("blocks/q4_k")),
            Q6K => (None, files!("blocks/q6_k")),
            Iq3S => (None, files!("blocks/iq3_s")),
            Iq4Nl | Iq4Xs => {
                (Some(("EIGHT_RUNS", encoding == Iq4Xs)), files!("blocks/coded", "blocks/iq4"))
            }
            Mxfp4 | Mxfp4Planar => {
                (Some(("PLANAR", encoding == Mxfp4Planar)), files!("blocks/coded", "blocks/mxfp4"))
            }
            Affine { bits, .. } => (Some(("NIBBLES", bits == 4)), files!("blocks/affine")),
        };
        flags(flag.as_slice()) + decoder
    }

    fn codebook(self) -> Option<(usize, usize)> {
        match self.encoding {
            Encoding::Iq4Nl | Encoding::Iq4Xs => Some(IQ4_CODEBOOK),
            Encoding::Mxfp4 | Encoding::Mxfp4Planar => Some(MXFP4_CODEBOOK),
            Encoding::Iq3S => Some(IQ3_CODEBOOK),
            _ => None,
        }
    }
}

/// Where a product's weights are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Weights {
    Dense,
    Routed,
    Scratch,
}

/// What a product is compiled for. `matvec` can have a quantized format and a float format at once,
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
