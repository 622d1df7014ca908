//! The weights that stay on the device, packed into as few buffers as can be bound.

use std::ops::Range;

use spillway_formats::{Encoding, Extent, Matrix, Tiles};
use spillway_ops::{Manifest, MatrixId, Result, VectorId};
use spillway_store::{ALIGNMENT, Files};

use crate::driver::{BindGroup, Buffer};
use crate::footprint::too_large;
use crate::kernels::product::MOST_ROWS;
use crate::stream::{CHUNK_BYTES, Stream};

/// Planes start on multiples of this, for the kernels' widest loads.
pub const PLANE_ALIGNMENT: usize = 16;

/// Rows of a matrix that lie in one bank.
#[derive(Clone, Debug)]
pub struct Piece {
    pub rows: Range<usize>,
    pub bank: usize,
    pub planes: [usize; 3],
}

/// Where every dense weight goes.
#[derive(Clone)]
pub struct DensePlan {
    pub bank_bytes: Vec<usize>,
    pub vector_bytes: usize,
    /// Host memory for the largest vector, encoded and decoded.
    pub loading_bytes: usize,
    pub matrices: Vec<(Matrix, Vec<Piece>)>,
    vectors: Vec<Range<usize>>,
}

impl DensePlan {
    pub fn new(manifest: &Manifest, limit_bytes: usize) -> Result<Self> {
        let mut bank_bytes = Vec::new();
        let mut matrices = Vec::new();
        for matrix in &manifest.matrices {
            matrices.push((*matrix, place(matrix, &mut bank_bytes, limit_bytes)?));
        }
        if manifest.grouped.iter().any(|grouped| matrices[grouped.matrix.0].1.len() > 1) {
            return Err(too_large("a matrix"));
        }
        let (mut vectors, mut end) = (Vec::new(), 0);
        for vector in &manifest.vectors {
            vectors.push(end..end + vector.floats());
            end += vector.floats();
        }
        let loading_bytes = 8 * vectors.iter().map(Range::len).max().unwrap_or(0);
        let loading_bytes = loading_bytes.max(manifest.gathering_bytes());
        Ok(Self { bank_bytes, vector_bytes: 4 * end, loading_bytes, matrices, vectors })
    }

    pub fn vector_floats(&self, vector: VectorId) -> usize {
        self.vectors[vector.0].len()
    }

    /// Where a vector starts. It must have `floats` elements.
    pub fn vector(&self, vector: VectorId, floats: usize) -> u32 {
        assert_eq!(self.vector_floats(vector), floats);
        self.vectors[vector.0].start as u32
    }
}

/// Appends `matrix` to the banks, in pieces only if it does not fit one bank or one grid.
fn place(matrix: &Matrix, bank_bytes: &mut Vec<usize>, limit_bytes: usize) -> Result<Vec<Piece>> {
    let row_bytes: usize = matrix.encoding.row_bytes(matrix.columns).iter().sum();
    let most_rows = (limit_bytes.saturating_sub(3 * PLANE_ALIGNMENT) / row_bytes).min(MOST_ROWS);
    // Every piece starts at the same place in a tile, and so has the matrix's encoding.
    let most_rows = match matrix.encoding {
        Encoding::Fp8(Some(tiles)) if most_rows < matrix.rows => {
            most_rows - usize::from(Tiles { lead: 0, ..tiles }.starting_at(most_rows).lead)
        }
        _ => most_rows,
    };
    if most_rows == 0 {
        return Err(too_large("a matrix"));
    }
    let mut pieces = Vec::new();
    for start in (0..matrix.rows).step_by(most_rows) {
        let rows = start..matrix.rows.min(start + most_rows);
        let planes = matrix.slice(rows.clone()).planes;
        let sizes = planes.map(|plane| plane.bytes.next_multiple_of(PLANE_ALIGNMENT));
        if bank_bytes.last().is_none_or(|used| used + sizes.iter().sum::<usize>() > limit_bytes) {
            bank_bytes.push(0);
        }
        let bank = bank_bytes.len() - 1;
        let planes = sizes.map(|bytes| {
            bank_bytes[bank] += bytes;
            bank_bytes[bank] - bytes
        });
        pieces.push(Piece { rows, bank, planes });
    }
    Ok(pieces)
}

/// The dense weights on the device.
pub struct Dense {
    pub banks: Vec<BindGroup>,
    pub vectors: Buffer,
}

impl Dense {
    pub fn load(
        stream: &mut Stream,
        plan: &DensePlan,
        manifest: &Manifest,
        files: &Files,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Self> {
        let allocate = |&bytes: &usize| stream.context.allocate(bytes);
        let banks = plan.bank_bytes.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let vectors = stream.context.allocate(plan.vector_bytes)?;

        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        for (id, (matrix, pieces)) in plan.matrices.iter().enumerate() {
            for piece in pieces {
                if let Some(gathered) = manifest.gathered(MatrixId(id)) {
                    gathered.read(files, |offset, bytes| {
                        stream.upload(&banks[piece.bank], piece.planes[0] + offset, bytes);
                        stream.check()
                    })?;
                    continue;
                }
                let planes = matrix.slice(piece.rows.clone()).planes;
                for (plane, offset) in planes.into_iter().zip(piece.planes) {
                    upload_extent(stream, files, plane, (&banks[piece.bank], offset), &mut bytes)?;
                }
            }
            progress(matrix.bytes());
        }
        for (vector, place) in manifest.vectors.iter().zip(&plan.vectors) {
            stream.upload(&vectors, 4 * place.start, bytemuck::cast_slice(&vector.read(files)?));
            progress(vector.stored_bytes());
        }
        stream.finish()?;
        let banks =
            banks.iter().map(|bank| stream.context.bind_weights(bank)).collect::<Result<_>>()?;
        Ok(Self { banks, vectors })
    }
}

fn upload_extent(
    stream: &mut Stream,
    files: &Files,
    extent: Extent,
    (buffer, offset): (&Buffer, usize),
    bytes: &mut Vec<u8>,
) -> Result<()> {
    // Short of a chunk, so that it is one read even from an unaligned offset.
    const STEP_BYTES: usize = CHUNK_BYTES - ALIGNMENT;
    for done in (0..extent.bytes).step_by(STEP_BYTES) {
        bytes.resize(STEP_BYTES.min(extent.bytes - done), 0);
        let step = Extent { offset: extent.offset + done as u64, bytes: bytes.len(), ..extent };
        files.read(step, bytes)?;
        stream.upload(buffer, offset + done, bytes);
        stream.check()?;
    }
    Ok(())
}
