//! The weights that stay on the card, in their file encoding.

use spillway_ops::{Manifest, MatrixId, Result, VectorId};
use spillway_store::Files;

use crate::driver::{Address, Span, Stream};
use crate::footprint::Packer;
use crate::kernels::code::Decoder;
use crate::kernels::product::Weights;

pub struct Dense {
    _memory: Span,
    pub matrices: Vec<Weights>,
    /// With their numbers of floats.
    vectors: Vec<(Address, usize)>,
    grids: Vec<(Decoder, Address)>,
}

impl Dense {
    pub fn load(
        stream: &Stream,
        manifest: &Manifest,
        files: &Files,
        bytes: usize,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Self> {
        let mut memory = Span::new(&stream.card, bytes, bytes)?;
        memory.grow(bytes)?;
        let (mut packer, mut matrices, mut vectors) = (Packer::default(), Vec::new(), Vec::new());
        let mut grids = Vec::new();
        for decoder in Decoder::all_of(manifest).into_iter().filter(|it| !it.grid().is_empty()) {
            let address = memory.at(packer.take(decoder.grid().len()));
            stream.copy(address, decoder.grid())?;
            grids.push((decoder, address));
        }
        for (id, matrix) in manifest.matrices.iter().enumerate() {
            let planes = matrix.planes.map(|plane| memory.at(packer.take(plane.bytes)));
            let gathered = manifest.gathered(MatrixId(id));
            if let Some(gathered) = gathered {
                gathered.read(files, |at, bytes| stream.copy(planes[0] + at as u64, bytes))?;
            }
            for (mut to, extent) in
                planes.into_iter().zip(matrix.planes).filter(|_| gathered.is_none())
            {
                let mut copied = Ok(());
                files.read_pieces(extent, |piece| {
                    if copied.is_ok() {
                        copied = stream.copy(to, piece);
                    }
                    to += piece.len() as u64;
                })?;
                copied?;
            }
            matrices.push(Weights::new(matrix, planes));
            progress(matrix.bytes());
        }
        for vector in &manifest.vectors {
            let floats = vector.read(files)?;
            let address = memory.at(packer.take(4 * floats.len()));
            stream.copy(address, bytemuck::cast_slice(&floats))?;
            vectors.push((address, floats.len()));
            progress(vector.stored_bytes());
        }
        Ok(Self { _memory: memory, matrices, vectors, grids })
    }

    /// Null if the decoder has none.
    pub fn grid(&self, decoder: Decoder) -> Address {
        self.grids.iter().find(|grid| grid.0 == decoder).map_or(0, |grid| grid.1)
    }

    pub fn vector(&self, vector: VectorId) -> Address {
        self.vectors[vector.0].0
    }

    /// Null if there is none.
    pub fn optional(&self, vector: Option<VectorId>) -> Address {
        vector.map_or(0, |vector| self.vector(vector))
    }

    pub fn vector_floats(&self, vector: VectorId) -> usize {
        self.vectors[vector.0].1
    }
}
