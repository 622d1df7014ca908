//! The launch geometry of the matrix products. It does not affect the result.

use spillway_formats::Encoding;

use super::THREADS;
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

/// Up to this many tokens go through `matvec`. Each reads the weights for itself, but together, so
/// that all but one find them in the device's cache.
pub const FEW_TOKENS: usize = 8;

/// The rows of one matrix in a launch. Deep threads keep them within a grid.
pub const MOST_ROWS: usize = 1 << 18;

/// Fewer rows than this would leave too much of a tile idle.
pub const FEWEST_TILE_ROWS: usize = ROWS / 2;

/// The rows that a thread takes at once in integers.
const INTEGER_DEPTH: usize = 4;
/// A thread takes more rows only while the launch keeps this many workgroups. On an H100 a token
/// takes 2% longer at 384 or 1,024.
const BUSY_WORKGROUPS: usize = 128;

/// How a matrix's rows are divided among workgroups.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub code: u32,
    pub groups: usize,
}

impl Geometry {
    pub fn tiled(encoding: Encoding, rows: usize) -> Self {
        Self::new(encoding, rows, ROWS)
    }

    /// For `matvec` on so many `members`.
    pub fn single(encoding: Encoding, shape: [usize; 2], members: usize, integers: bool) -> Self {
        let [rows, columns] = shape;
        let teams = THREADS / (columns / RUN).next_power_of_two().clamp(FEWEST_LANES, MOST_LANES);
        let least = if integers { INTEGER_DEPTH } else { 1 };
        let depth = (rows * members / teams / BUSY_WORKGROUPS).clamp(least, MOST_DEPTH);
        Self::new(encoding, rows, teams << depth.ilog2())
    }

    fn new(encoding: Encoding, rows: usize, group_rows: usize) -> Self {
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

pub fn shader(product: Product, tiled: bool) -> Shader {
    if tiled { Shader::Matmul(product) } else { Shader::Matvec(product) }
}
