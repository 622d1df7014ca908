//! The ways in which a row of weights is stored.

use std::fmt;

/// A floating-point element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }
}

/// How weights are stored. A row is always a whole number of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    Float(Float),
    Q8_0,
    Q4_0,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq3S,
    Iq4Nl,
    Iq4Xs,
    /// As GGUF has it: an exponent, then the nibbles as in Q4_0.
    Mxfp4,
    /// As safetensors files have it: the nibbles in order, and the exponents in a second plane.
    Mxfp4Planar,
    /// MLX's `scale * q + bias`, with `bits` of 4 or 8 and a `group` of 32, 64 or 128.
    /// The quants, the scales and the biases are three planes; the last two hold `float`s.
    Affine {
        bits: u8,
        group: u16,
        float: Float,
    },
}

impl Encoding {
    /// GGUF's quantized encodings.
    pub const GGUF_BLOCKS: [Self; 13] = {
        use Encoding::*;
        [Q8_0, Q4_0, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, Iq3S, Iq4Nl, Iq4Xs, Mxfp4]
    };

    /// Weights in one block.
    pub const fn block_weights(self) -> usize {
        match self {
            Self::Float(_) => 1,
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 | Self::Q5_1 => 32,
            Self::Iq4Nl | Self::Mxfp4 | Self::Mxfp4Planar => 32,
            Self::Q2K | Self::Q3K | Self::Q4K | Self::Q5K | Self::Q6K => 256,
            Self::Iq3S | Self::Iq4Xs => 256,
            Self::Affine { group, .. } => group as usize,
        }
    }

    /// Bytes that one block takes in each plane; zero for a plane that the encoding lacks.
    pub const fn block_bytes(self) -> [usize; 3] {
        match self {
            Self::Float(float) => [float.bytes(), 0, 0],
            Self::Q8_0 => [34, 0, 0],
            Self::Q4_0 | Self::Iq4Nl => [18, 0, 0],
            Self::Q5_0 => [22, 0, 0],
            Self::Q5_1 => [24, 0, 0],
            Self::Q2K => [84, 0, 0],
            Self::Q3K | Self::Iq3S => [110, 0, 0],
            Self::Q4K => [144, 0, 0],
            Self::Q5K => [176, 0, 0],
            Self::Q6K => [210, 0, 0],
            Self::Iq4Xs => [136, 0, 0],
            Self::Mxfp4 => [17, 0, 0],
            Self::Mxfp4Planar => [16, 1, 0],
            Self::Affine { bits, group, float } => {
                [group as usize * bits as usize / 8, float.bytes(), float.bytes()]
            }
        }
    }

    /// Bytes that a row of `columns` weights takes in each plane.
    pub fn row_bytes(self, columns: usize) -> [usize; 3] {
        self.block_bytes().map(|bytes| columns / self.block_weights() * bytes)
    }
}

impl fmt::Display for Float {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::F32 => "F32",
            Self::F16 => "F16",
            Self::Bf16 => "BF16",
        })
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(float) => float.fmt(formatter),
            Self::Q8_0 => formatter.pad("Q8_0"),
            Self::Q4_0 => formatter.pad("Q4_0"),
            Self::Q5_0 => formatter.pad("Q5_0"),
            Self::Q5_1 => formatter.pad("Q5_1"),
            Self::Q2K => formatter.pad("Q2_K"),
            Self::Q3K => formatter.pad("Q3_K"),
            Self::Q4K => formatter.pad("Q4_K"),
            Self::Q5K => formatter.pad("Q5_K"),
            Self::Q6K => formatter.pad("Q6_K"),
            Self::Iq3S => formatter.pad("IQ3_S"),
            Self::Iq4Nl => formatter.pad("IQ4_NL"),
            Self::Iq4Xs => formatter.pad("IQ4_XS"),
            Self::Mxfp4 => formatter.pad("MXFP4"),
            Self::Mxfp4Planar => formatter.pad("MXFP4 (safetensors)"),
            Self::Affine { bits, group, float } => {
                formatter.pad(&format!("MLX {bits}-bit (groups of {group}, {float} scales)"))
            }
        }
    }
}
