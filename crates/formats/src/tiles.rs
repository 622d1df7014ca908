//! The scales of FP8 weights, each of which covers a rectangle of the matrix.

use std::fmt;
use std::ops::Range;

use crate::{Encoding, Float};

/// How a matrix is cut into tiles, whose scales are its second plane, row of tiles after row. The
/// tiles at its edges may be partial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiles {
    /// The logarithm of a tile's rows: up to 8, or [`Self::WHOLE`].
    pub row_shift: u8,
    /// The logarithm of a tile's columns: 5 to 8, or [`Self::WHOLE`].
    pub column_shift: u8,
    /// The rows of the first tiles that lie before the matrix, which is then a slice of another.
    pub lead: u8,
    pub scale: TileScale,
}

/// The form of a tile's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TileScale {
    Float(Float),
    /// A byte that stands for `2^(byte - 127)`.
    Exponent,
}

impl TileScale {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Float(float) => float.bytes(),
            Self::Exponent => 1,
        }
    }
}

impl Tiles {
    /// The shift of tiles that reach from one edge of any matrix to the other.
    pub const WHOLE: u8 = 31;
    pub const MXFP8: Self = Self::new(0, 5, TileScale::Exponent);

    /// One of each kind that is published.
    pub(crate) const PUBLISHED: [Self; 4] = [
        Self::MXFP8,
        Self::new(7, 7, TileScale::Float(Float::F32)),
        Self::new(0, Self::WHOLE, TileScale::Float(Float::Bf16)),
        Self::new(Self::WHOLE, Self::WHOLE, TileScale::Float(Float::F16)),
    ];

    pub const fn new(row_shift: u8, column_shift: u8, scale: TileScale) -> Self {
        Self { row_shift, column_shift, lead: 0, scale }
    }

    /// The tiles that lie side by side in a matrix of `columns`.
    #[inline]
    pub fn across(self, columns: usize) -> usize {
        columns.div_ceil(1 << self.column_shift)
    }

    /// Where the scales of some `rows` lie in their plane.
    #[inline]
    pub fn scale_bytes(self, rows: Range<usize>, columns: usize) -> Range<usize> {
        let row_bytes = self.across(columns) * self.scale.bytes();
        if self.row_shift == Self::WHOLE {
            return 0..row_bytes;
        }
        let [start, end] = [rows.start, rows.end].map(|row| row + usize::from(self.lead));
        (start >> self.row_shift) * row_bytes..end.div_ceil(1 << self.row_shift) * row_bytes
    }

    /// The tiles of the rows from `row` on.
    #[inline]
    pub fn starting_at(self, row: usize) -> Self {
        if self.row_shift == Self::WHOLE {
            return self;
        }
        Self { lead: ((row + usize::from(self.lead)) % (1 << self.row_shift)) as u8, ..self }
    }
}

impl fmt::Display for Tiles {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::MXFP8 {
            return formatter.pad("MXFP8");
        }
        let side = |shift: u8| {
            if shift == Self::WHOLE { "all".into() } else { (1_u32 << shift).to_string() }
        };
        let covered = match (self.row_shift, self.column_shift) {
            (Self::WHOLE, Self::WHOLE) => "matrix".into(),
            (0, Self::WHOLE) => "row".into(),
            (rows, columns) => format!("{} x {}", side(rows), side(columns)),
        };
        let scale = match self.scale {
            TileScale::Float(float) => Encoding::Float(float).format().name,
            TileScale::Exponent => "E8M0",
        };
        formatter.pad(&format!("FP8 ({scale} scale per {covered})"))
    }
}
