//! The launch geometry of `matmul.wgsl`. It does not affect the result.

/// Rows in a tile, and threads in a workgroup.
pub const ROWS: usize = 128;

/// Vectors in a tile: a thread has four. An expert gets about a hundred tokens of a long prompt.
pub const TILE: usize = ROWS / 4;

pub const CONSTANTS: [(&str, usize); 2] = [("THREADS", ROWS), ("TILE", TILE)];
