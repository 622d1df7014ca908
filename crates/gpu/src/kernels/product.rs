//! The launch geometry of the matrix products. It does not affect the result.

use spillway_formats::{Encoding, Float};

use super::THREADS;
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

/// The matrices of one launch, and the rows of each. Deep threads keep them within a grid.
pub const MOST_PARTS: usize = spillway_ops::MOST_PRODUCTS;
pub const MOST_ROWS: usize = 1 << 18;

/// Rows and members in a tile. An expert gets about a hundred tokens of a long prompt.
const TILE_ROWS: usize = THREADS / 2;
pub const TILE: usize = THREADS / 4;
/// Fewer rows than this would leave too much of a tile idle.
pub const FEWEST_TILE_ROWS: usize = TILE_ROWS / 2;

/// `matvec`: the threads that share a row, and the rows that each thread visits.
const FEWEST_LANES: usize = 16;
const MOST_LANES: usize = THREADS / 4;
const MOST_DEPTH: usize = 8;
/// The rows that a thread takes at once in integers.
const INTEGER_DEPTH: usize = 4;
/// A thread takes more rows only while the launch keeps this many workgroups. On an H100 a token
/// takes 2% longer at 384 or 1,024.
const BUSY_WORKGROUPS: usize = 128;

/// A matrix's code is a byte. Its low bits are the logarithm of the rows of a workgroup. For affine
/// encodings, that of the runs in a group follows, and the type of the factors. The last says floats.
const CODE_GROUP: usize = 3;
const CODE_FLOAT_TYPE: usize = 5;
const CODE_FLOATS: usize = 7;

pub const CONSTANTS: [(&str, usize); 11] = [
    ("FLOAT_F32", Float::F32 as usize),
    ("FLOAT_BF16", Float::Bf16 as usize),
    ("CODE_ROWS_MASK", (1 << CODE_GROUP) - 1),
    ("CODE_GROUP", CODE_GROUP),
    ("CODE_FLOAT_TYPE", CODE_FLOAT_TYPE),
    ("CODE_FLOATS", CODE_FLOATS),
    ("ROWS", TILE_ROWS),
    ("TILE", TILE),
    ("FEWEST_LANES", FEWEST_LANES),
    ("MOST_LANES", MOST_LANES),
    ("MOST_DEPTH", MOST_DEPTH),
];

/// How a matrix's rows are divided among workgroups.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub code: u8,
    pub groups: usize,
}

impl Geometry {
    pub fn tiled(encoding: Encoding, rows: usize) -> Self {
        Self::new(encoding, rows, TILE_ROWS)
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
            Encoding::Float(_) => 1 << CODE_FLOATS,
            Encoding::Affine { group, float, .. } => {
                (group as usize / RUN).ilog2() << CODE_GROUP | (float as u32) << CODE_FLOAT_TYPE
            }
            _ => 0,
        };
        Self { code: (code | group_rows.ilog2()) as u8, groups: rows.div_ceil(group_rows) }
    }
}

pub fn shader(product: Product, tiled: bool) -> Shader {
    if tiled { Shader::Matmul(product) } else { Shader::Matvec(product) }
}
