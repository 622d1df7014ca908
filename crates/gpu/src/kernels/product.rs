//! Launches the matrix products.

use bytemuck::{Pod, Zeroable};
use spillway_formats::{Encoding, Float, Matrix};
use spillway_ops::{MatrixId, Rows};
use wgpu::BindGroup;

use super::{NONE, matmul, matvec};
use crate::backend::Launcher;
use crate::dense::Dense;
use crate::shaders::{Decoder, Shader};

pub const CONSTANTS: [(&str, usize); 2] =
    [("FLOAT_F32", Float::F32 as usize), ("FLOAT_BF16", Float::Bf16 as usize)];

/// Weights in a run.
const RUN: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Arguments {
    pub planes: [u32; 3],
    pub rows: u32,
    pub runs: u32,
    pub input: u32,
    pub input_stride: u32,
    pub members_per_input: u32,
    pub output: u32,
    pub output_stride: u32,
    pub up: u32,
    pub tokens: u32,
    pub jobs: u32,
    pub sorted_picks: u32,
    pub bank: u32,
    pub projection: u32,
    pub lanes: u32,
    pub depth: u32,
    pub group_shift: u32,
    pub float_type: u32,
    pub one: f32,
}

impl Arguments {
    /// Packed rows in and out, and no jobs.
    pub fn new(matrix: &Matrix) -> Self {
        assert!(matrix.columns.is_multiple_of(RUN));
        let (group_shift, float_type) = match matrix.encoding {
            Encoding::Affine { group, float, .. } => ((group as usize / RUN).ilog2(), float as u32),
            _ => (0, 0),
        };
        Self {
            rows: matrix.rows as u32,
            runs: (matrix.columns / RUN) as u32,
            input_stride: matrix.columns as u32,
            members_per_input: 1,
            output_stride: matrix.rows as u32,
            jobs: NONE,
            group_shift,
            float_type,
            one: 1.0,
            ..Self::zeroed()
        }
    }
}

/// The second and third dimensions of a product's grid.
#[derive(Clone, Copy)]
pub struct Tasks {
    /// Whether each is a tile of vectors, and not one vector.
    pub tiled: bool,
    pub count: usize,
    pub projections: usize,
}

impl Launcher<'_> {
    pub fn project(&mut self, out: Rows, x: Rows, matrix: MatrixId, dense: &Dense) {
        let (matrix, pieces) = &self.footprint.dense.matrices[matrix.0];
        let tokens = x.count;
        let input = self.arena.address(x, tokens, matrix.columns);
        let output = self.arena.address(out, tokens, matrix.rows);
        // A few rows would leave most of a tile idle.
        let tiled = tokens > matvec::MOST_TOKENS && matrix.rows > matmul::ROWS / 2;
        let count = if tiled { tokens.div_ceil(matmul::TILE) } else { tokens };
        for piece in pieces {
            let arguments = Arguments {
                planes: piece.planes.map(|offset| offset as u32),
                rows: piece.rows.len() as u32,
                input,
                output: output + piece.rows.start as u32,
                tokens: tokens as u32,
                ..Arguments::new(matrix)
            };
            let (decoder, bank) = (Decoder::new(matrix.encoding, true), &dense.banks[piece.bank]);
            self.product(decoder, bank, arguments, Tasks { tiled, count, projections: 1 });
        }
    }

    pub fn product(
        &mut self,
        decoder: Decoder,
        bank: &BindGroup,
        arguments: Arguments,
        tasks: Tasks,
    ) {
        let Tasks { tiled, count, projections } = tasks;
        let rows = arguments.rows as usize;
        if tiled {
            let grid = [rows.div_ceil(matmul::ROWS), count, projections];
            return self.stream.dispatch(Shader::Matmul(decoder), Some(bank), &arguments, grid);
        }
        let matvec::Geometry { lanes, depth, groups } =
            matvec::Geometry::new(rows, arguments.runs as usize, count * projections);
        let arguments = Arguments { lanes: lanes as u32, depth: depth as u32, ..arguments };
        let grid = [groups, count, projections];
        self.stream.dispatch(Shader::Matvec(decoder), Some(bank), &arguments, grid);
    }
}
