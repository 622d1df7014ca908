//! The launch geometry of `matvec.wgsl`. It does not affect the result.

const THREADS: usize = 128;
/// The lanes whose runs the threads fetch with one load each, and with four.
const FEWEST_LANES: usize = THREADS / 8;
const MOST_LANES: usize = THREADS / 2;
const MOST_DEPTH: usize = 8;

/// A thread takes more rows only while the launch keeps this many workgroups. On an H100 a token
/// takes about as long from 256 to 1,024.
const BUSY_WORKGROUPS: usize = 512;

/// Up to this many tokens each read the weights for themselves, mostly from the device's cache.
pub const MOST_TOKENS: usize = 8;

/// The rows of one launch. Deep threads keep them within a grid.
pub const MOST_ROWS: usize = 1 << 18;

pub const CONSTANTS: [(&str, usize); 4] = [
    ("THREADS", THREADS),
    ("FEWEST_LANES", FEWEST_LANES),
    ("MOST_LANES", MOST_LANES),
    ("MOST_DEPTH", MOST_DEPTH),
];

pub struct Geometry {
    pub lanes: usize,
    pub depth: usize,
    /// Workgroups for one vector.
    pub groups: usize,
}

impl Geometry {
    pub fn new(rows: usize, runs: usize, vectors: usize) -> Self {
        let lanes = runs.next_power_of_two().clamp(FEWEST_LANES, MOST_LANES);
        let teams = THREADS / lanes;
        let depth = (rows * vectors / teams / BUSY_WORKGROUPS).clamp(1, MOST_DEPTH);
        Self { lanes, depth, groups: rows.div_ceil(teams * depth) }
    }
}
