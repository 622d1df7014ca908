//! The launch geometry of `matmul.wgsl`. It does not affect the result.

const THREADS: usize = 64;

/// Vectors in a tile. An expert gets about a hundred tokens of a long prompt.
pub const TILE: usize = 32;

/// Rows in a tile.
pub const ROWS: usize = 2 * THREADS;

pub const CONSTANTS: [(&str, usize); 2] = [("THREADS", THREADS), ("TILE", TILE)];
