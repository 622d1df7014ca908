//! Where a tensor's bytes lie.

use std::ops::Range;

use crate::Encoding;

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
}

impl Matrix {
    /// Some of the rows: one expert of a stack, or one half of a fused projection.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        let mut planes = self.planes;
        for (plane, row_bytes) in planes.iter_mut().zip(self.encoding.row_bytes(self.columns)) {
            plane.offset += (rows.start * row_bytes) as u64;
            plane.bytes = rows.len() * row_bytes;
        }
        Self { rows: rows.len(), planes, ..*self }
    }

    /// Bytes in all planes.
    pub fn bytes(&self) -> usize {
        self.planes.iter().map(|plane| plane.bytes).sum()
    }
}
