//! Where a tensor's bytes lie.

use std::ops::Range;

use crate::{Encoding, dequantize};

/// An index into a model's list of weight files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId(pub u32);

/// A run of bytes in one file, at any alignment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub file: FileId,
    pub offset: u64,
    pub bytes: usize,
}

/// Row-major weights in a model's files. It maps `columns` inputs to `rows` outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub encoding: Encoding,
    /// The weights, then the scales and biases if they lie apart. Unused planes are empty.
    pub planes: [Extent; 3],
    /// If there is one, the third plane is a single `f32`. An affine matrix has none.
    pub scale: Option<TensorScale>,
}

/// What one number does to every weight of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TensorScale {
    Factor,
    Divisor,
    /// MLX and Inkling keep the largest weight, which the largest NVFP4 value under the largest scale stands for.
    Largest,
}

impl TensorScale {
    pub const BYTES: usize = 4;
    pub const LARGEST_NVFP4: f32 = 6.0 * 448.0;

    /// The weights are multiplied by this, and by the number or, if it is a divisor, its reciprocal.
    pub const fn constant(self) -> f32 {
        if matches!(self, Self::Largest) { 1.0 / Self::LARGEST_NVFP4 } else { 1.0 }
    }
}

impl Matrix {
    /// One whose planes all lie at the start of the first file.
    pub fn new(rows: usize, columns: usize, encoding: Encoding) -> Self {
        let plane = |bytes| Extent { bytes, ..Extent::default() };
        let planes = encoding.plane_bytes(rows, columns).map(plane);
        Self { rows, columns, encoding, planes, scale: None }
    }

    /// Some of the rows: one half of a fused projection, or one row of a table.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        let (encoding, bytes) = self.locate(rows.clone());
        let mut planes = self.planes;
        for (plane, bytes) in planes.iter_mut().zip(bytes) {
            plane.offset += bytes.start as u64;
            plane.bytes = bytes.len();
        }
        Self { rows: rows.len(), encoding, planes, ..*self }
    }

    /// The encoding of some `rows`, and what they need of each plane.
    fn locate(&self, rows: Range<usize>) -> (Encoding, [Range<usize>; 3]) {
        let mut encoding = self.encoding;
        let mut bytes = encoding.row_bytes(self.columns).map(|it| rows.start * it..rows.end * it);
        if let Encoding::Fp8(Some(tiles)) = &mut encoding {
            bytes[1] = tiles.scale_bytes(rows.clone(), self.columns);
            *tiles = tiles.starting_at(rows.start);
        }
        if self.scale.is_some() {
            bytes[2] = 0..TensorScale::BYTES;
        }
        (encoding, bytes)
    }

    /// What the tensor's scale multiplies the weights by, given the bytes of the planes.
    pub fn factor(&self, planes: [&[u8]; 3]) -> Option<f32> {
        let value = || f32::from_le_bytes(*planes[2].first_chunk().expect("a plane for the scale"));
        self.scale.map(|scale| match scale {
            TensorScale::Divisor => scale.constant() / value(),
            _ => scale.constant() * value(),
        })
    }

    /// Decodes every weight from the bytes of the planes.
    pub fn dequantize(&self, planes: [&[u8]; 3], out: &mut [f32]) {
        for (row, out) in out.chunks_mut(self.columns.max(1)).enumerate() {
            let (encoding, bytes) = self.locate(row..row + 1);
            dequantize(encoding, [0, 1, 2].map(|at| &planes[at][bytes[at].clone()]), out);
        }
        if let Some(factor) = self.factor(planes) {
            out.iter_mut().for_each(|weight| *weight *= factor);
        }
    }

    /// Bytes in all planes.
    pub fn bytes(&self) -> usize {
        self.planes.iter().map(|plane| plane.bytes).sum()
    }
}
