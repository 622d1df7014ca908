//! Loading the reference.

use std::sync::Arc;

use spillway_formats::{Encoding, Matrix};
use spillway_ops::{
    Backend, Costs, Device, Gathered, MOST_SEQUENCES, Manifest, MatrixId, Result, Shares, Vector,
};
use spillway_store::{Files, Index, Slots};

use crate::backend::Scalar;

/// The plainest code that computes every operation. It holds the dense weights as `f32`, caches no
/// expert, and leaves its index's counters and trace empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

impl Device for Reference {
    fn backend(&self) -> &'static str {
        "reference"
    }

    fn description(&self) -> String {
        "scalar code".into()
    }

    fn numerics(&self) -> String {
        "reference".into()
    }

    fn decodes(&self, encoding: Encoding) -> bool {
        encoding.is_float() || Encoding::all().any(|known| known == encoding)
    }

    /// Rough: enough for a planner to work with, and no promise about memory.
    fn costs(&self, manifest: &Manifest) -> Result<Costs> {
        self.check_encodings(manifest)?;
        let matrices = manifest.matrices.iter().map(|matrix| matrix.rows * matrix.columns);
        let floats = matrices.chain(manifest.vectors.iter().map(Vector::floats)).sum::<usize>();
        let state_bytes = |positions| -> u64 {
            manifest.states.iter().map(|state| state.bytes(positions) as u64).sum()
        };
        Ok(Costs {
            dense_bytes: 4 * floats as u64,
            recurrent_bytes: state_bytes(0),
            position_bytes: manifest.states.iter().map(|it| 2 * it.position_bytes() as u64).sum(),
            position_step: 1,
            slot_bytes: Slots::for_reads(&manifest.layout(), 1).mean_bytes() as u64,
            minimum_slots: 1,
            maximum_tokens: 1 << 20,
            maximum_scratch_floats: 1 << 30,
            block_tokens: 16,
            ..Costs::default()
        })
    }

    fn load(
        self: Box<Self>,
        manifest: &Manifest,
        files: Arc<Files>,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Box<dyn Backend>> {
        let mut matrices = Vec::new();
        for (id, matrix) in manifest.matrices.iter().enumerate() {
            matrices.push(match manifest.gathered(MatrixId(id)) {
                Some(gathered) => gather(&files, &gathered)?,
                None => read_floats(&files, matrix)?,
            });
            progress(matrix.bytes());
        }
        let mut vectors = Vec::new();
        for vector in &manifest.vectors {
            vectors.push(vector.read(&files)?);
            progress(vector.stored_bytes());
        }
        Ok(Box::new(Scalar {
            index: Index::without_slots(manifest.layout()),
            manifest: manifest.clone(),
            files,
            matrices,
            vectors,
            states: vec![vec![Vec::new(); manifest.states.len()]; MOST_SEQUENCES],
            scratch: Vec::new(),
            shares: Shares::default(),
            ceiling,
            pass_tokens: None,
            route: None,
        }))
    }
}

fn gather(files: &Files, gathered: &Gathered) -> Result<Vec<f32>> {
    let (matrix, mut bytes) = (gathered.matrix(), Vec::new());
    gathered.read(files, |_, group| {
        bytes.extend_from_slice(group);
        Ok(())
    })?;
    let mut floats = vec![0.0; matrix.rows * matrix.columns];
    matrix.dequantize([&bytes, &[], &[]], &mut floats);
    Ok(floats)
}

pub fn read_floats(files: &Files, matrix: &Matrix) -> Result<Vec<f32>> {
    let mut floats = vec![0.0; matrix.rows * matrix.columns];
    files.read_floats(matrix, &mut Vec::new(), &mut floats)?;
    Ok(floats)
}
