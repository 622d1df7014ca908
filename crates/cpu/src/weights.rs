//! The dense weights, in anonymous memory where expert traffic cannot evict them.

use std::ops::Range;

use spillway_formats::Matrix;
use spillway_ops::{Manifest, MatrixId, Norm, Result, VectorId};
use spillway_store::{Files, Region};

use crate::kernels::elementwise::rms_norm;
use crate::kernels::product::Weights;
use crate::kernels::simd::Isa;
use crate::memory::{room, touch};
use crate::pool::Pool;

pub struct Dense {
    region: Region,
    matrices: Vec<(Matrix, [Range<usize>; 3])>,
    vectors: Vec<Range<usize>>,
}

impl Dense {
    pub fn bytes(manifest: &Manifest) -> usize {
        let planes = manifest.matrices.iter().flat_map(|matrix| matrix.planes);
        let vectors = manifest.vectors.iter().map(|vector| room::<f32>(vector.floats()));
        planes.map(|plane| room::<u8>(plane.bytes)).chain(vectors).sum()
    }

    pub fn load(
        manifest: &Manifest,
        files: &Files,
        pool: &mut Pool,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Self> {
        let mut region = Region::new(Self::bytes(manifest))?;
        touch(pool, &mut region);
        let mut used = 0;
        let mut place = |bytes: usize| {
            used += room::<u8>(bytes);
            let start = used - room::<u8>(bytes);
            start..start + bytes
        };
        let (mut matrices, mut vectors) = (Vec::new(), Vec::new());
        for (id, matrix) in manifest.matrices.iter().enumerate() {
            let places = matrix.planes.map(|plane| place(plane.bytes));
            if let Some(gathered) = manifest.gathered(MatrixId(id)) {
                gathered.read(files, |offset, bytes| {
                    region[places[0].start + offset..][..bytes.len()].copy_from_slice(bytes);
                    Ok(())
                })?;
            } else {
                for (plane, bytes) in matrix.planes.into_iter().zip(places.clone()) {
                    files.read(plane, &mut region[bytes])?;
                }
            }
            matrices.push((*matrix, places));
            progress(matrix.bytes());
        }
        let mut staging = Vec::new();
        for vector in &manifest.vectors {
            let bytes = place(4 * vector.floats());
            let floats = bytemuck::cast_slice_mut(&mut region[bytes.clone()]);
            vector.read_into(files, &mut staging, floats)?;
            vectors.push(bytes);
            progress(vector.stored_bytes());
        }
        Ok(Self { region, matrices, vectors })
    }

    pub fn matrix(&self, id: MatrixId) -> Weights<'_> {
        let (matrix, places) = &self.matrices[id.0];
        Weights::new(matrix, places.clone().map(|bytes| &self.region[bytes]))
    }

    pub fn vector(&self, id: VectorId) -> &[f32] {
        bytemuck::cast_slice(&self.region[self.vectors[id.0].clone()])
    }

    pub fn normalize<S: Isa>(&self, isa: S, x: &mut [f32], norm: Norm) {
        rms_norm(isa, x, self.vector(norm.weight), norm.epsilon);
    }
}
