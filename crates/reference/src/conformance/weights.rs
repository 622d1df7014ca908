//! Seeded random weights, laid out as awkwardly as a real file may be.

use std::path::PathBuf;
use std::sync::Arc;

use half::{bf16, f16};
use spillway_formats::{Encoding, Extent, FileId, Float, Matrix};
use spillway_ops::{
    Expert, Manifest, MatrixId, Mixture, MixtureId, Norm, State, StateId, Transform, Vector,
    VectorId,
};
use spillway_store::Files;
use tempfile::TempDir;

const FLOATS: [Float; 3] = [Float::F32, Float::F16, Float::Bf16];

/// Every encoding that a back end must read.
pub fn encodings() -> Vec<Encoding> {
    use Encoding::{Affine, Mxfp4Planar};
    let mut all = FLOATS.map(Encoding::Float).to_vec();
    all.extend(Encoding::GGUF_BLOCKS);
    all.push(Mxfp4Planar);
    for (bits, group) in [(4, 32), (4, 64), (4, 128), (8, 32), (8, 64), (8, 128)] {
        all.extend(FLOATS.map(|float| Affine { bits, group, float }));
    }
    all
}

/// A manifest and the two files behind it, built up one tensor at a time.
pub struct Weights {
    pub manifest: Manifest,
    random: fastrand::Rng,
    contents: [Vec<u8>; 2],
    folder: TempDir,
}

impl Weights {
    pub fn new(seed: u64) -> Self {
        Self {
            manifest: Manifest::default(),
            random: fastrand::Rng::with_seed(seed),
            contents: Default::default(),
            folder: TempDir::new().expect("a temporary folder"),
        }
    }

    /// Uniform in `-bound..bound`.
    pub fn floats(&mut self, count: usize, bound: f32) -> Vec<f32> {
        (0..count).map(|_| (2.0 * self.random.f32() - 1.0) * bound).collect()
    }

    pub fn dense(&mut self, rows: usize, columns: usize, encoding: Encoding) -> MatrixId {
        let matrix = self.matrix(rows, columns, encoding);
        self.manifest.matrices.push(matrix);
        MatrixId(self.manifest.matrices.len() - 1)
    }

    /// Before the transform, the elements have a spread of about `1 / sqrt(columns)`.
    pub fn vector(&mut self, rows: usize, columns: usize, transform: Transform) -> VectorId {
        let float = FLOATS[self.manifest.vectors.len() % FLOATS.len()];
        let source = self.matrix(rows, columns, Encoding::Float(float));
        self.manifest.vectors.push(Vector { source, transform });
        VectorId(self.manifest.vectors.len() - 1)
    }

    /// The epsilon is large, so that leaving it out shows.
    pub fn norm(&mut self, width: usize) -> Norm {
        Norm { weight: self.vector(width / 4, 4, Transform::PlusOne), epsilon: 1e-2 }
    }

    pub fn state(&mut self, state: State) -> StateId {
        self.manifest.states.push(state);
        StateId(self.manifest.states.len() - 1)
    }

    /// An expert whose `encodings` are those of gate, up and down.
    pub fn expert(&mut self, width: usize, hidden: usize, encodings: [Encoding; 3]) -> Expert {
        Expert {
            gate: self.matrix(hidden, width, encodings[0]),
            up: self.matrix(hidden, width, encodings[1]),
            down: self.matrix(width, hidden, encodings[2]),
        }
    }

    pub fn mixture(&mut self, mixture: Mixture) -> MixtureId {
        self.manifest.mixtures.push(mixture);
        MixtureId(self.manifest.mixtures.len() - 1)
    }

    /// Writes the files and opens them.
    pub fn open(&self) -> Arc<Files> {
        self.write_files(usize::MAX);
        Arc::new(Files::open(&self.paths()).expect("files that were just written"))
    }

    /// Rewrites each file in place, cut to at most `limit_bytes`.
    pub fn write_files(&self, limit_bytes: usize) {
        for (path, bytes) in self.paths().iter().zip(&self.contents) {
            std::fs::write(path, &bytes[..bytes.len().min(limit_bytes)]).expect("room on the disk");
        }
    }

    fn paths(&self) -> Vec<PathBuf> {
        vec![self.folder.path().join("first"), self.folder.path().join("second")]
    }

    /// Weights with a spread of about `1 / sqrt(columns)`, so that outputs are as large as inputs.
    fn matrix(&mut self, rows: usize, columns: usize, encoding: Encoding) -> Matrix {
        assert!(columns.is_multiple_of(encoding.block_weights()));
        let spread = 1.0 / (columns as f32).sqrt();
        let mut planes: [Vec<u8>; 3] = Default::default();
        for _ in 0..rows * columns / encoding.block_weights() {
            self.push_block(&mut planes, encoding, spread);
        }
        Matrix { rows, columns, encoding, planes: planes.map(|bytes| self.place(&bytes)) }
    }

    /// Random quants, under scales that keep the weights near zero on average.
    fn push_block(&mut self, planes: &mut [Vec<u8>; 3], encoding: Encoding, spread: f32) {
        let [quants, scales, biases] = planes;
        let start = quants.len();
        quants.resize(start + encoding.block_bytes()[0], 0);
        let block = &mut quants[start..];
        self.random.fill(block);
        let sign = if self.random.bool() { 1.0 } else { -1.0 };
        let size = sign * spread * (0.5 + self.random.f32());
        // MXFP4's doubled values have a spread of 5.9.
        let exponent = (128.0 + (size.abs() / 5.9).log2()).round() as u8;
        let mut set = |offset: usize, float: Float, value: f32| {
            block[offset..][..float.bytes()]
                .copy_from_slice(&encode(float, value)[..float.bytes()]);
        };
        match encoding {
            Encoding::Float(float) => set(0, float, size),
            Encoding::Q8_0 => set(0, Float::F16, size / 74.0),
            Encoding::Q4_0 => set(0, Float::F16, size / 4.6),
            Encoding::Q5_0 => set(0, Float::F16, size / 9.2),
            Encoding::Q2K => {
                set(80, Float::F16, size / 14.0);
                set(82, Float::F16, size / 9.4);
            }
            Encoding::Q3K => set(108, Float::F16, size / 43.0),
            Encoding::Iq3S => set(0, Float::F16, size / 145.0),
            Encoding::Iq4Nl => set(0, Float::F16, size / 67.0),
            Encoding::Iq4Xs => set(0, Float::F16, size / 1240.0),
            Encoding::Mxfp4 => block[0] = exponent,
            Encoding::Mxfp4Planar => scales.push(exponent),
            Encoding::Q6K => set(208, Float::F16, size / 1400.0),
            Encoding::Q5_1 | Encoding::Q4K | Encoding::Q5K => {
                let (scale, minimum) = match encoding {
                    Encoding::Q5_1 => (size / 9.2, -size * 1.7),
                    Encoding::Q4K => (size / 260.0, size / 35.0),
                    _ => (size / 530.0, size / 35.0),
                };
                set(0, Float::F16, scale);
                set(2, Float::F16, minimum);
            }
            Encoding::Affine { bits, float, .. } => {
                let scale = size * 3.4 / (1u32 << bits) as f32;
                scales.extend(&encode(float, scale)[..float.bytes()]);
                biases.extend(&encode(float, -size * 1.6)[..float.bytes()]);
            }
        }
    }

    /// Appends `bytes` to either file, mostly at an unaligned offset.
    fn place(&mut self, bytes: &[u8]) -> Extent {
        if bytes.is_empty() {
            return Extent::default();
        }
        let file = self.random.usize(..self.contents.len());
        let contents = &mut self.contents[file];
        // The gap reads as NaN in every float type.
        contents.resize(contents.len() + self.random.usize(..8), 0xff);
        let offset = contents.len() as u64;
        contents.extend(bytes);
        Extent { file: FileId(file as u32), offset, bytes: bytes.len() }
    }
}

fn encode(float: Float, value: f32) -> [u8; 4] {
    match float {
        Float::F32 => value.to_le_bytes(),
        Float::F16 => u32::from(f16::from_f32(value).to_bits()).to_le_bytes(),
        Float::Bf16 => u32::from(bf16::from_f32(value).to_bits()).to_le_bytes(),
    }
}
