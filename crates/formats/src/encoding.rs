//! The table of encodings: the ways in which a row of weights is stored.
//!
//! The arithmetic is in one decoder for each back end. Every list of encodings comes from here.

use std::fmt;

use crate::Tiles;
use crate::codebooks::{
    Codebook, IQ1_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID,
    IQ4_VALUES, MXFP4_VALUES,
};

/// Makes a variant of [`Encoding`] and a [`Format`] of each row.
macro_rules! encodings {
    ($($(#[$doc:meta])* $variant:ident: $name:literal, $gguf_id:expr, $weights:literal, $bytes:expr, $factors:expr, $codebook:expr;)*) => {
        /// How weights are stored. A row of weights is always a whole number of blocks.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Encoding {
            Float(Float),
            /// An E4M3 byte for each weight. With tiles, the second plane has their scales.
            Fp8(Option<Tiles>),
            /// MLX's `scale * quant + bias`, in three planes. The scales and biases are `float`s.
            Affine { bits: u8, group: u16, float: Float },
            $($(#[$doc])* $variant,)*
        }

        impl Encoding {
            /// The quantized encodings that have no parameters.
            pub const BLOCKS: &[Self] = &[$(Self::$variant),*];

            #[inline]
            pub const fn format(self) -> Format {
                match self {
                    Self::Float(float) => float.format(),
                    Self::Fp8(tiles) => Format::fp8(tiles.is_some()),
                    Self::Affine { bits, group, float } => Format::affine(bits, group, float),
                    $(Self::$variant => const {
                        Format {
                            name: $name,
                            gguf_id: $gguf_id,
                            block_weights: $weights,
                            block_bytes: $bytes,
                            factors: $factors,
                            codebook: $codebook,
                        }
                    },)*
                }
            }
        }
    };
}

encodings! {
    //           name            GGUF id   weights  bytes        factors              codebook
    Q8_0:        "Q8_0",         Some(8),  32,      [34, 0, 0],  scale(0),            None;
    Q2_0:        "Q2_0",         Some(42), 64,      [18, 0, 0],  scale(0),            None;
    Q4_0:        "Q4_0",         Some(2),  32,      [18, 0, 0],  scale(0),            None;
    Q4_1:        "Q4_1",         Some(3),  32,      [20, 0, 0],  scale_and_bias(0),   None;
    Q5_0:        "Q5_0",         Some(6),  32,      [22, 0, 0],  scale(0),            None;
    Q5_1:        "Q5_1",         Some(7),  32,      [24, 0, 0],  scale_and_bias(0),   None;
    Q2K:         "Q2_K",         Some(10), 256,     [84, 0, 0],  scale_and_bias(80),  None;
    Q3K:         "Q3_K",         Some(11), 256,     [110, 0, 0], scale(108),          None;
    Q4K:         "Q4_K",         Some(12), 256,     [144, 0, 0], scale_and_bias(0),   None;
    Q5K:         "Q5_K",         Some(13), 256,     [176, 0, 0], scale_and_bias(0),   None;
    Q6K:         "Q6_K",         Some(14), 256,     [210, 0, 0], scale(208),          None;
    Iq1S:        "IQ1_S",        Some(19), 256,     [50, 0, 0],  scale(0),            grid(&IQ1_GRID);
    Iq1M:        "IQ1_M",        Some(29), 256,     [56, 0, 0],  scattered(48),       grid(&IQ1_GRID);
    Iq2Xxs:      "IQ2_XXS",      Some(16), 256,     [66, 0, 0],  scale(0),            grid(&IQ2_XXS_GRID);
    Iq2Xs:       "IQ2_XS",       Some(17), 256,     [74, 0, 0],  scale(0),            grid(&IQ2_XS_GRID);
    Iq2S:        "IQ2_S",        Some(22), 256,     [82, 0, 0],  scale(0),            grid(&IQ2_S_GRID);
    Iq3Xxs:      "IQ3_XXS",      Some(18), 256,     [98, 0, 0],  scale(0),            grid(&IQ3_XXS_GRID);
    Iq3S:        "IQ3_S",        Some(21), 256,     [110, 0, 0], scale(0),            grid(&IQ3_S_GRID);
    Iq4Nl:       "IQ4_NL",       Some(20), 32,      [18, 0, 0],  scale(0),            nibbles(&IQ4_VALUES);
    Iq4Xs:       "IQ4_XS",       Some(23), 256,     [136, 0, 0], scale(0),            nibbles(&IQ4_VALUES);
    Mxfp4:       "MXFP4",        Some(39), 32,      [17, 0, 0],  exponent_in(0),      nibbles(&MXFP4_VALUES);
    /// MXFP4 as safetensors files have it.
    Mxfp4Planar: "MXFP4_PLANAR", None,     32,      [16, 1, 0],  exponent_in(1),      nibbles(&MXFP4_VALUES);
    Nvfp4:       "NVFP4",        Some(40), 64,      [36, 0, 0],  small_floats(0, 4),  nibbles(&MXFP4_VALUES);
    /// NVFP4 as safetensors files have it.
    Nvfp4Planar: "NVFP4_PLANAR", None,     32,      [16, 2, 0],  small_floats(1, 2),  nibbles(&MXFP4_VALUES);
}

/// The widths and the group sizes of [`Encoding::Affine`] that are read.
pub(crate) const AFFINE_BITS: [u8; 6] = [2, 3, 4, 5, 6, 8];
pub(crate) const AFFINE_GROUPS: [u16; 3] = [32, 64, 128];

/// GGUF's types that have no row, so that a refusal can name them.
pub(crate) const OTHER_GGUF_TYPES: &[(u32, &str)] = &[(34, "TQ1_0"), (35, "TQ2_0"), (41, "Q1_0")];

/// A floating-point element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    #[inline]
    const fn format(self) -> Format {
        let (name, gguf_id) = match self {
            Self::F32 => ("F32", 0),
            Self::F16 => ("F16", 1),
            Self::Bf16 => ("BF16", 30),
        };
        Format {
            name,
            gguf_id: Some(gguf_id),
            block_weights: 1,
            block_bytes: [self.bytes(), 0, 0],
            factors: [Some(BlockFactor::Float { plane: 0, start: 0, float: self }), None],
            codebook: None,
        }
    }
}

/// A row of the table.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub name: &'static str,
    pub gguf_id: Option<u32>,
    pub block_weights: usize,
    /// In each plane; zero for a plane that the encoding lacks.
    pub block_bytes: [usize; 3],
    /// A block's scale, and its bias if it has one. Its weights are linear in both, and its other
    /// bytes may have any value.
    pub factors: [Option<BlockFactor>; 2],
    pub codebook: Option<Codebook>,
}

impl Format {
    /// Tiles are no blocks of a row, so their scales do not appear here.
    #[inline]
    const fn fp8(has_tiles: bool) -> Self {
        Self {
            name: "F8_E4M3",
            gguf_id: if has_tiles { None } else { Some(43) },
            block_weights: 1,
            block_bytes: [1, 0, 0],
            factors: [None; 2],
            codebook: None,
        }
    }

    #[inline]
    const fn affine(bits: u8, group: u16, float: Float) -> Self {
        Self {
            name: "AFFINE",
            gguf_id: None,
            block_weights: group as usize,
            block_bytes: [group as usize * bits as usize / 8, float.bytes(), float.bytes()],
            factors: [
                Some(BlockFactor::Float { plane: 1, start: 0, float }),
                Some(BlockFactor::Float { plane: 2, start: 0, float }),
            ],
            codebook: None,
        }
    }
}

/// Where a block keeps a scale or a bias, and in which form.
#[derive(Clone, Copy, Debug)]
pub enum BlockFactor {
    Float {
        plane: usize,
        start: usize,
        float: Float,
    },
    /// The block's first byte in this plane, which stands for `2^(byte - 127)`.
    Exponent {
        plane: usize,
    },
    /// An `f16` in the top nibbles of four 16-bit words from byte `start` on, its lowest bits first.
    Scattered {
        start: usize,
    },
    /// The block's first `count` bytes in this plane: an E4M3 scale for every 16 weights.
    SmallFloats {
        plane: usize,
        count: usize,
    },
}

/// An `f16` at byte `start`.
const fn scale(start: usize) -> [Option<BlockFactor>; 2] {
    [Some(BlockFactor::Float { plane: 0, start, float: Float::F16 }), None]
}

const fn scale_and_bias(start: usize) -> [Option<BlockFactor>; 2] {
    [scale(start)[0], scale(start + 2)[0]]
}

const fn exponent_in(plane: usize) -> [Option<BlockFactor>; 2] {
    [Some(BlockFactor::Exponent { plane }), None]
}

const fn scattered(start: usize) -> [Option<BlockFactor>; 2] {
    [Some(BlockFactor::Scattered { start }), None]
}

const fn small_floats(plane: usize, count: usize) -> [Option<BlockFactor>; 2] {
    [Some(BlockFactor::SmallFloats { plane, count }), None]
}

const fn nibbles(values: &'static [i8; 16]) -> Option<Codebook> {
    Some(Codebook::Nibbles(values))
}

const fn grid(words: &'static [u32]) -> Option<Codebook> {
    Some(Codebook::Grid(words))
}

impl Encoding {
    /// Every encoding that is read, but only the published kinds of [`Tiles`].
    pub fn all() -> impl Iterator<Item = Self> {
        let affine = AFFINE_BITS.into_iter().flat_map(|bits| {
            let floats = move |group| Float::ALL.map(|float| Self::Affine { bits, group, float });
            AFFINE_GROUPS.into_iter().flat_map(floats)
        });
        let fp8 = [None].into_iter().chain(Tiles::PUBLISHED.map(Some)).map(Self::Fp8);
        let floats = Float::ALL.map(Self::Float).into_iter().chain(fp8);
        floats.chain(Self::BLOCKS.iter().copied()).chain(affine)
    }

    /// Whether the weights meet `f32` activations on every back end.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::Float(_) | Self::Fp8(_))
    }

    /// The encoding that GGUF, or safetensors, calls `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::in_gguf().find(|encoding| encoding.format().name == name)
    }

    pub(crate) fn in_gguf() -> impl Iterator<Item = Self> {
        Self::all().filter(|encoding| encoding.format().gguf_id.is_some())
    }

    #[inline]
    pub const fn block_weights(self) -> usize {
        self.format().block_weights
    }

    #[inline]
    pub const fn block_bytes(self) -> [usize; 3] {
        self.format().block_bytes
    }

    /// Bytes that a row of `columns` weights needs in each plane.
    pub fn row_bytes(self, columns: usize) -> [usize; 3] {
        self.plane_bytes(1, columns)
    }

    /// The same for so many `rows`, which share the scales of their tiles.
    pub fn plane_bytes(self, rows: usize, columns: usize) -> [usize; 3] {
        match self {
            Self::Fp8(Some(tiles)) => [rows * columns, tiles.scale_bytes(0..rows, columns).end, 0],
            _ => self.block_bytes().map(|bytes| rows * (columns / self.block_weights() * bytes)),
        }
    }

    /// One encoding for all that a GPU decodes with the same code. There, the size of an affine
    /// group or a tile, and the type of its factors, are arguments.
    pub const fn representative(self) -> Self {
        match self {
            Self::Affine { bits, .. } => Self::Affine { bits, group: 32, float: Float::F32 },
            Self::Fp8(_) => Self::Fp8(None),
            other => other,
        }
    }

    /// What the GPU back ends call the file with that code, such as `q4_k` or `affine4`.
    pub fn file_stem(self) -> String {
        let name = self.format().name.to_lowercase();
        if let Self::Affine { bits, .. } = self { format!("{name}{bits}") } else { name }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Affine { bits, group, float } => {
                let float = Self::Float(float);
                formatter.pad(&format!("MLX {bits}-bit (groups of {group}, {float} scales)"))
            }
            Self::Fp8(Some(tiles)) => fmt::Display::fmt(&tiles, formatter),
            _ => formatter.pad(self.format().name),
        }
    }
}
