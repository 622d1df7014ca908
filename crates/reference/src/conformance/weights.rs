//! Seeded random weights, laid out as awkwardly as a real file may be.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use half::{bf16, f16};
use spillway_formats::codebooks::e4m3;
use spillway_formats::{
    BlockFactor, Encoding, Extent, FileId, Float, Matrix, TensorScale, TileScale, Tiles, dequantize,
};
use spillway_ops::{
    Expert, Manifest, MatrixId, Mixture, MixtureId, Norm, State, StateId, Transform, Vector,
    VectorId,
};
use spillway_store::Files;
use tempfile::TempDir;

/// The weights from which an encoding's spread is estimated.
const SAMPLE_WEIGHTS: usize = 8192;
/// That of E4M3 values, if every code is as likely.
const E4M3_SPREAD: f32 = 100.0;

/// Every encoding, but with only the usual group size and float type for each affine width, and
/// without FP8's scales for whole rows.
pub fn usual_encodings() -> impl Iterator<Item = Encoding> {
    Encoding::all().filter(|encoding| match *encoding {
        Encoding::Affine { group, float, .. } => (group, float) == (64, Float::Bf16),
        Encoding::Fp8(Some(tiles)) => tiles.column_shift != Tiles::WHOLE,
        _ => true,
    })
}

/// A manifest and the two files behind it, built up one tensor at a time.
pub struct Weights {
    pub manifest: Manifest,
    /// What the next dense matrices and experts get, each with a value of its own.
    pub tensor_scale: Option<TensorScale>,
    random: fastrand::Rng,
    unit_factors: HashMap<Encoding, [f32; 2]>,
    contents: [Vec<u8>; 2],
    folder: TempDir,
}

impl Weights {
    pub fn new(seed: u64) -> Self {
        Self {
            manifest: Manifest::default(),
            tensor_scale: None,
            random: fastrand::Rng::with_seed(seed),
            unit_factors: HashMap::new(),
            contents: Default::default(),
            folder: TempDir::new().expect("a temporary folder"),
        }
    }

    /// Uniform in `-bound..bound`.
    pub fn floats(&mut self, count: usize, bound: f32) -> Vec<f32> {
        (0..count).map(|_| (2.0 * self.random.f32() - 1.0) * bound).collect()
    }

    pub fn dense(&mut self, rows: usize, columns: usize, encoding: Encoding) -> MatrixId {
        let matrix = self.scaled_matrix(rows, columns, encoding);
        self.manifest.matrices.push(matrix);
        MatrixId(self.manifest.matrices.len() - 1)
    }

    /// Before the transform, the elements have a spread of about `1 / sqrt(columns)`.
    pub fn vector(&mut self, rows: usize, columns: usize, transform: Transform) -> VectorId {
        let float = Float::ALL[self.manifest.vectors.len() % Float::ALL.len()];
        let source = self.matrix(rows, columns, Encoding::Float(float));
        self.manifest.vectors.push(Vector { sources: vec![source], transform });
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
            gate: self.scaled_matrix(hidden, width, encodings[0]),
            up: self.scaled_matrix(hidden, width, encodings[1]),
            down: self.scaled_matrix(width, hidden, encodings[2]),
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
        self.try_write_files(limit_bytes).expect("room on the disk");
    }

    /// Cuts files that are open, and says whether it could. On Windows the store must keep it out.
    pub fn cut_open_files(&self, limit_bytes: usize) -> bool {
        let outcome = self.try_write_files(limit_bytes);
        assert_eq!(outcome.is_err(), cfg!(windows), "a write to an open file gave {outcome:?}");
        outcome.is_ok()
    }

    fn try_write_files(&self, limit_bytes: usize) -> std::io::Result<()> {
        self.paths().iter().zip(&self.contents).try_for_each(|(path, bytes)| {
            let bytes = &bytes[..bytes.len().min(limit_bytes)];
            // Another back end may have it open.
            let is_written = std::fs::read(path).is_ok_and(|found| found == bytes);
            if is_written { Ok(()) } else { std::fs::write(path, bytes) }
        })
    }

    fn paths(&self) -> Vec<PathBuf> {
        vec![self.folder.path().join("first"), self.folder.path().join("second")]
    }

    fn scaled_matrix(&mut self, rows: usize, columns: usize, encoding: Encoding) -> Matrix {
        let mut matrix =
            Matrix { scale: self.tensor_scale, ..self.matrix(rows, columns, encoding) };
        if let Some(scale) = matrix.scale {
            // Far enough from one that leaving it out, or turning it over, shows.
            let value = [0.5, 1.3][self.random.usize(..2)] + 0.3 * self.random.f32();
            matrix.planes[2] = self.place(&(value / scale.constant()).to_le_bytes());
        }
        matrix
    }

    /// Weights with a spread of about `1 / sqrt(columns)`, so that outputs are as large as inputs.
    fn matrix(&mut self, rows: usize, columns: usize, encoding: Encoding) -> Matrix {
        assert!(columns.is_multiple_of(encoding.block_weights()));
        let spread = 1.0 / (columns as f32).sqrt();
        let size = |random: &mut fastrand::Rng| {
            let sign = if random.bool() { 1.0 } else { -1.0 };
            sign * spread * (0.5 + random.f32())
        };
        let matrix = Matrix::new(rows, columns, encoding);
        let planes = if let Encoding::Fp8(tiles) = encoding {
            random_fp8(&mut self.random, &matrix, tiles, size)
        } else {
            let unit = *self.unit_factors.entry(encoding).or_insert_with(|| unit_factors(encoding));
            random_blocks(&mut self.random, encoding, rows * columns, |random| {
                let size = size(random);
                unit.map(|factor| size * factor)
            })
        };
        Matrix { planes: planes.map(|bytes| self.place(&bytes)), ..matrix }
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

/// The planes of `matrix`, without NaN. `size` gives the spread of each tile, or of them all.
fn random_fp8(
    random: &mut fastrand::Rng,
    matrix: &Matrix,
    tiles: Option<Tiles>,
    size: impl Fn(&mut fastrand::Rng) -> f32,
) -> [Vec<u8>; 3] {
    let mut planes = matrix.planes.map(|plane| vec![0; plane.bytes]);
    let bound = if tiles.is_some() { f32::MAX } else { 2.0 * size(random).abs() };
    let codes = (0..0x7f).take_while(|&code| e4m3(code) <= bound).count() as u8;
    planes[0].fill_with(|| random.u8(..codes) | random.u8(..2) << 7);
    if let Some(Tiles { scale, .. }) = tiles {
        let factor = match scale {
            TileScale::Float(float) => BlockFactor::Float { plane: 1, start: 0, float },
            TileScale::Exponent => BlockFactor::Exponent { plane: 1 },
        };
        for bytes in planes[1].chunks_mut(scale.bytes()) {
            put_factor(bytes, factor, size(random) / E4M3_SPREAD);
        }
    }
    planes
}

/// So many `weights` with random quants. `factors` gives each block's scale and bias.
fn random_blocks(
    random: &mut fastrand::Rng,
    encoding: Encoding,
    weights: usize,
    mut factors: impl FnMut(&mut fastrand::Rng) -> [f32; 2],
) -> [Vec<u8>; 3] {
    let format = encoding.format();
    let mut planes = encoding.row_bytes(weights).map(|bytes| vec![0; bytes]);
    planes.iter_mut().for_each(|plane| random.fill(plane));
    for block in 0..weights / format.block_weights {
        for (factor, value) in format.factors.into_iter().flatten().zip(factors(random)) {
            let plane = match factor {
                BlockFactor::Float { plane, .. }
                | BlockFactor::Exponent { plane }
                | BlockFactor::SmallFloats { plane, .. } => plane,
                BlockFactor::Scattered { .. } => 0,
            };
            put_factor(&mut planes[plane][block * format.block_bytes[plane]..], factor, value);
        }
    }
    planes
}

/// Writes `value`, or something near it, into a block's bytes in the factor's plane.
fn put_factor(block: &mut [u8], factor: BlockFactor, value: f32) {
    let mut put = |start: usize, bytes: &[u8]| block[start..][..bytes.len()].copy_from_slice(bytes);
    match factor {
        BlockFactor::Float { start, float, .. } => match float {
            Float::F32 => put(start, &value.to_le_bytes()),
            Float::F16 => put(start, &f16::from_f32(value).to_le_bytes()),
            Float::Bf16 => put(start, &bf16::from_f32(value).to_le_bytes()),
        },
        BlockFactor::Exponent { .. } => block[0] = (127.0 + value.abs().log2()).round() as u8,
        BlockFactor::Scattered { start } => {
            let bits = f16::from_f32(value).to_bits();
            for nibble in 0..4 {
                let byte = &mut block[start + 2 * nibble + 1];
                *byte = *byte & 15 | ((bits >> (4 * nibble)) as u8) << 4;
            }
        }
        BlockFactor::SmallFloats { count, .. } => {
            let code = (1..0x7b).find(|&code| e4m3(code) >= value.abs()).unwrap_or(0x7b);
            // A block's scales differ, by the random bits that were there.
            block[..count].iter_mut().for_each(|byte| *byte = code - 1 + *byte % 4);
        }
    }
}

/// The scale and the bias under which random quants have a spread of one, around zero.
fn unit_factors(encoding: Encoding) -> [f32; 2] {
    let decoded = |factors: [f32; 2]| {
        let mut random = fastrand::Rng::with_seed(0);
        let planes = random_blocks(&mut random, encoding, SAMPLE_WEIGHTS, |_| factors);
        let mut weights = vec![0.0; SAMPLE_WEIGHTS];
        dequantize(encoding, planes.each_ref().map(Vec::as_slice), &mut weights);
        weights
    };
    let total = |factors| decoded(factors).iter().sum::<f32>();
    let has_bias = encoding.format().factors[1].is_some();
    let bias = if has_bias { -total([1.0, 0.0]) / total([0.0, 1.0]) } else { 0.0 };
    let squares: f32 = decoded([1.0, bias]).iter().map(|weight| weight * weight).sum();
    let spread = (squares / SAMPLE_WEIGHTS as f32).sqrt();
    [1.0 / spread, bias / spread]
}
