//! Matrices whose rows are in groups, each of which meets its own part of the input.

use half::{bf16, f16};
use spillway_formats::{Encoding, Float, Matrix};
use spillway_store::Files;

use crate::{MatrixId, Result};

/// The most groups in a matrix.
pub const MOST_MATRIX_GROUPS: usize = 256;

/// A dense matrix for [`crate::Operation::ProjectGroups`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grouped {
    pub matrix: MatrixId,
    pub groups: usize,
    /// If the files do not have the matrix as it is used. Its planes then give only its size.
    pub gathered: Option<Gathered>,
}

/// A matrix that is put together as it is loaded, from the same rows of each group of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gathered {
    pub source: Matrix,
    pub groups: usize,
    /// Within each group.
    pub first_row: usize,
    pub rows: usize,
    /// Whether each group's rows become its columns.
    pub transposed: bool,
}

impl Gathered {
    /// Floats stay as they are. Blocks cannot be transposed, and `f16` is finer than any of them.
    fn float(&self) -> Float {
        match self.source {
            Matrix { encoding: Encoding::Float(float), scale: None, .. } => float,
            _ => Float::F16,
        }
    }

    pub fn matrix(&self) -> Matrix {
        let (rows, columns) = (self.rows, self.source.columns);
        let (rows, columns) = if self.transposed { (columns, rows) } else { (rows, columns) };
        Matrix::new(self.groups * rows, columns, Encoding::Float(self.float()))
    }

    /// The host's memory for [`Self::read`]: a group as it is stored, as floats, and as it is kept.
    pub fn loading_bytes(&self) -> usize {
        3 * size_of::<f32>() * self.rows * self.source.columns
    }

    /// Gives `sink` the bytes of each group, with their offset in the matrix.
    pub fn read(
        &self,
        files: &Files,
        mut sink: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (rows, columns, float) = (self.rows, self.source.columns, self.float());
        let (mut staging, mut floats) = (Vec::new(), vec![0.0; rows * columns]);
        let mut bytes = Vec::with_capacity(self.matrix().bytes() / self.groups);
        for group in 0..self.groups {
            let start = group * (self.source.rows / self.groups) + self.first_row;
            files.read_floats(
                &self.source.slice(start..start + rows),
                &mut staging,
                &mut floats,
            )?;
            bytes.clear();
            for at in 0..floats.len() {
                let weight =
                    floats[if self.transposed { at % rows * columns + at / rows } else { at }];
                match float {
                    Float::F32 => bytes.extend(weight.to_le_bytes()),
                    Float::F16 => bytes.extend(f16::from_f32(weight).to_le_bytes()),
                    Float::Bf16 => bytes.extend(bf16::from_f32(weight).to_le_bytes()),
                }
            }
            sink(group * bytes.len(), &bytes)?;
        }
        Ok(())
    }
}
