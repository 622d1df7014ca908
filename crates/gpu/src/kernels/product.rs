//! The launch geometry of the matrix products. It does not affect the result.

use std::ops::Range;

use spillway_formats::{Encoding, Matrix};

use super::THREADS;
pub use super::bindings::matmul_few::FEW_TOKENS;
use super::bindings::matmul_narrow::SIDE;
pub use super::bindings::product::TILE;
use super::bindings::product::{
    CODE_FLOAT_TYPE, CODE_FLOATS, CODE_GROUP, FEWEST_LANES, MOST_DEPTH, MOST_LANES, ROWS,
};
use crate::decoders::Product;
use crate::shaders::Shader;

/// Weights in a run.
pub const RUN: usize = 32;
/// Elements of the rounded inputs for a run, and their size.
pub const RUN_QUADS: usize = 3;
pub const QUAD_BYTES: usize = 16;

/// The rows of one matrix in a launch. Deep threads keep them within a grid.
pub const MOST_ROWS: usize = 1 << 18;

/// Fewer rows than this would leave too much of a tile idle.
const FEWEST_TILE_ROWS: usize = ROWS / 2;
/// Floats of these numbers of rows take the narrow tiles, since the others would not fill a device.
const NARROW_ROWS: Range<usize> = SIDE / 2..4 * ROWS + 1;

/// The rows that a thread takes at once in integers.
const INTEGER_DEPTH: usize = 4;
/// A thread takes more rows only while the launch keeps this many workgroups. On an H100 a token
/// takes 2% longer at 384 or 1,024.
const BUSY_WORKGROUPS: usize = 128;

/// The kernel that a product goes through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Each token reads the weights for itself, but together, so most find them in the device's cache.
    Single,
    /// An expert is read and decoded once for the few tokens that picked it.
    Few,
    Tiled,
    Narrow,
}

impl Kind {
    pub fn for_experts(products: &[Product; 3], tokens: usize) -> Self {
        match tokens {
            _ if tokens > FEW_TOKENS => Self::Tiled,
            2.. if products.iter().all(|product| product.integers) => Self::Few,
            _ => Self::Single,
        }
    }

    /// For a dense matrix and more than [`FEW_TOKENS`].
    pub fn for_many_tokens(matrix: &Matrix) -> Self {
        match matrix.encoding {
            Encoding::Float(_) | Encoding::Fp8(_) if NARROW_ROWS.contains(&matrix.rows) => {
                Self::Narrow
            }
            _ if matrix.rows >= FEWEST_TILE_ROWS => Self::Tiled,
            _ => Self::Single,
        }
    }

    pub fn shader(self, product: Product) -> Shader {
        match self {
            Self::Single => Shader::Matvec(product),
            Self::Few => Shader::Few(product),
            Self::Tiled => Shader::Matmul(product),
            Self::Narrow => Shader::Narrow(product),
        }
    }

    /// The tokens of one workgroup.
    pub fn tokens(self) -> usize {
        match self {
            Self::Single => 1,
            Self::Few => FEW_TOKENS,
            Self::Tiled => TILE,
            Self::Narrow => SIDE,
        }
    }
}

/// How a matrix's rows are divided among workgroups.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub code: u32,
    pub groups: usize,
}

impl Geometry {
    /// For a product with so many `members`.
    pub fn new(
        kind: Kind,
        encoding: Encoding,
        [rows, columns]: [usize; 2],
        members: usize,
        integers: bool,
    ) -> Self {
        let teams = THREADS / (columns / RUN).next_power_of_two().clamp(FEWEST_LANES, MOST_LANES);
        let least = if integers { INTEGER_DEPTH } else { 1 };
        let depth = (rows * members / teams / BUSY_WORKGROUPS).clamp(least, MOST_DEPTH);
        let group_rows = match kind {
            Kind::Single => teams << depth.ilog2(),
            Kind::Few => teams * INTEGER_DEPTH,
            Kind::Tiled => ROWS,
            Kind::Narrow => SIDE,
        };
        let code = match encoding {
            Encoding::Float(_) | Encoding::Fp8(_) => 1 << CODE_FLOATS,
            Encoding::Affine { group, float, .. } => {
                (group as usize / RUN).ilog2() << CODE_GROUP | (float as u32) << CODE_FLOAT_TYPE
            }
            _ => 0,
        };
        Self { code: code | group_rows.ilog2(), groups: rows.div_ceil(group_rows) }
    }
}
