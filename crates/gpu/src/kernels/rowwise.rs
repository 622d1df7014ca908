//! Launches `rowwise.wgsl`.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Activation, Rows, Rowwise, VectorId};

use super::{NONE, THREADS};
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

/// Workgroups in a row of the grid. Some operations need more than one row can have.
const GRID_WIDTH: usize = 1 << 15;

/// What `change` does to a float.
#[derive(Clone, Copy)]
enum Kind {
    Replace,
    Add,
    Multiply,
    Sigmoid,
    Silu,
    Gelu,
    MergeStreams,
    AddToStreams,
}

pub const CONSTANTS: [(&str, usize); 9] = [
    ("GRID_WIDTH", GRID_WIDTH),
    ("REPLACE", Kind::Replace as usize),
    ("ADD", Kind::Add as usize),
    ("MULTIPLY", Kind::Multiply as usize),
    ("SIGMOID", Kind::Sigmoid as usize),
    ("SILU", Kind::Silu as usize),
    ("GELU", Kind::Gelu as usize),
    ("MERGE_STREAMS", Kind::MergeStreams as usize),
    ("ADD_TO_STREAMS", Kind::AddToStreams as usize),
];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    kind: u32,
    rows: u32,
    width: u32,
    x: u32,
    x_stride: u32,
    first: u32,
    first_stride: u32,
    second: u32,
    vector: u32,
    period: u32,
    streams: u32,
    centered: u32,
    scalar: f32,
    gate_scale: f32,
}

impl Launcher<'_> {
    pub fn rowwise(&mut self, x: Rows, operation: Rowwise) {
        if x.floats().is_empty() {
            return;
        }
        let (shader, arguments) = self.rowwise_arguments(x, operation);
        let rows = arguments.rows as usize;
        let groups = match shader {
            Shader::Change => (rows * arguments.width as usize).div_ceil(THREADS),
            _ => rows,
        };
        let grid = [groups.min(GRID_WIDTH), groups.div_ceil(GRID_WIDTH), 1];
        self.stream.dispatch(
            shader,
            None,
            &arguments,
            grid,
            work::FLOAT * rows * arguments.width as usize,
        );
    }

    fn rowwise_arguments(&self, x: Rows, operation: Rowwise) -> (Shader, Arguments) {
        let [first, second] =
            operation.inputs().map(|rows| rows.map_or(NONE, |rows| self.arena.start(rows)));
        let plain = Arguments {
            rows: x.count as u32,
            width: x.width as u32,
            x: self.arena.start(x),
            x_stride: x.width as u32,
            first,
            second,
            vector: NONE,
            ..Arguments::zeroed()
        };
        let has_width = |rows: Rows, width| assert_eq!((rows.count, rows.width), (x.count, width));
        let change =
            |kind, arguments| (Shader::Change, Arguments { kind: kind as u32, ..arguments });
        let with_scalar = |scalar| Arguments { scalar, ..plain };
        let with_vector = |vector: VectorId| {
            let period = self.footprint.dense.vector_floats(vector);
            let vector = self.footprint.dense.vector(vector, period);
            Arguments { vector, period: quotient(period, 1), ..plain }
        };
        let with_rows = |rows: Rows| {
            assert!(rows.count == 1 || rows.count == x.count);
            let first_stride = if rows.count == 1 { 0 } else { rows.width as u32 };
            let streams = quotient(x.width, rows.width);
            Arguments { first_stride, period: rows.width as u32, streams, ..plain }
        };
        // The rows as `parts` times as many shorter ones.
        let cut = |parts: u32, arguments: Arguments| Arguments {
            rows: plain.rows * parts,
            width: plain.width / parts,
            x_stride: plain.width / parts,
            ..arguments
        };
        match operation {
            Rowwise::Fill(value) => change(Kind::Replace, with_scalar(value)),
            Rowwise::Scale(factor) => change(Kind::Multiply, with_scalar(factor)),
            Rowwise::AddVector(vector) => change(Kind::Add, with_vector(vector)),
            Rowwise::MultiplyVector(vector) => change(Kind::Multiply, with_vector(vector)),
            Rowwise::Add(rows) => change(Kind::Add, with_rows(rows)),
            Rowwise::Multiply(rows) => change(Kind::Multiply, with_rows(rows)),
            Rowwise::Repeat(rows) => change(Kind::Replace, with_rows(rows)),
            Rowwise::Activate { activation, scale } => match activation {
                Activation::Sigmoid => change(Kind::Sigmoid, with_scalar(scale)),
                Activation::Silu => change(Kind::Silu, with_scalar(scale)),
                Activation::Gelu => change(Kind::Gelu, with_scalar(scale)),
            },
            Rowwise::Copy { from, parts, from_column, to_column, columns } => {
                has_width(from, from.width);
                let [x_stride, first_stride] = [x, from].map(|rows| quotient(rows.width, parts));
                assert!(to_column + columns <= x_stride as usize);
                assert!(from_column + columns <= first_stride as usize);
                let arguments = Arguments {
                    width: columns as u32,
                    x: plain.x + to_column as u32,
                    first: first + from_column as u32,
                    first_stride,
                    period: first_stride,
                    ..cut(parts as u32, plain)
                };
                change(Kind::Replace, arguments)
            }
            Rowwise::MergeStreams { streams, gates } => {
                has_width(streams, gates.width);
                has_width(gates, streams.width);
                let streams = quotient(streams.width, x.width);
                change(Kind::MergeStreams, Arguments { streams, ..plain })
            }
            Rowwise::AddToStreams { from, gates, gate_scale, scale } => {
                let arguments = Arguments { scalar: scale, gate_scale, ..with_rows(from) };
                has_width(gates, arguments.streams as usize);
                change(Kind::AddToStreams, arguments)
            }
            Rowwise::Softmax { columns } => {
                assert!(columns <= x.width);
                (Shader::Softmax, Arguments { period: columns as u32, ..plain })
            }
            Rowwise::Normalize { from, group, centered, weight, epsilon } => {
                has_width(from, x.width);
                let (streams, centered) = (quotient(x.width, group), u32::from(centered));
                let weighted = weight.map_or(plain, with_vector);
                let arguments = Arguments { streams, centered, scalar: epsilon, ..weighted };
                (Shader::Normalize, cut(streams, arguments))
            }
            Rowwise::MatchStreams { keys, queries } => {
                has_width(keys, queries.width);
                has_width(queries, keys.width);
                let period = quotient(keys.width, x.width);
                (Shader::MatchStreams, cut(plain.width, Arguments { period, ..plain }))
            }
        }
    }
}

/// Kernels divide by this, and rely on there being no remainder.
fn quotient(whole: usize, divisor: usize) -> u32 {
    assert!(whole > 0 && whole.is_multiple_of(divisor));
    (whole / divisor) as u32
}
