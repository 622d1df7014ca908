//! Launches the operations on one row at a time.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Rows, Rowwise, VectorId};

use super::code::Kernel;
use super::mirrors::{Activation, Kind};
use super::{Launcher, THREADS};
use crate::driver::Address;

/// A longer run is shared by a block instead of a warp. This changes its rounding.
const WARP_RUN: usize = 512;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Operand {
    start: Address,
    stride: u32,
    width: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    x: Address,
    first: Operand,
    second: Operand,
    items: u32,
    width: u32,
    kind: u32,
    activation: u32,
    run: u32,
    from_column: u32,
    to_column: u32,
    columns: u32,
    centered: u32,
    team: u32,
    scale: f32,
    gate_scale: f32,
    epsilon: f32,
    value: f32,
}

impl Launcher {
    pub fn rowwise(&mut self, x: Rows, operation: Rowwise) {
        let arguments = self.rowwise_arguments(x, operation);
        let threads = arguments.items as usize * arguments.team.max(1) as usize;
        let kernel = if arguments.team == 0 { Kernel::Rowwise } else { Kernel::RowwiseRuns };
        self.launch(kernel, [threads.div_ceil(THREADS), 1, 1], &arguments);
    }

    fn rowwise_arguments(&self, x: Rows, operation: Rowwise) -> Arguments {
        let [first, second] = operation.inputs().map(|rows| {
            rows.map_or(Operand::zeroed(), |rows| {
                assert!(rows.count == 1 || rows.count == x.count);
                let width = rows.width as u32;
                let stride = if rows.count == 1 { 0 } else { width };
                Operand { start: self.floats(rows), stride, width }
            })
        });
        let vector = |vector: VectorId| Operand {
            start: self.dense.vector(vector),
            stride: 0,
            width: self.dense.vector_floats(vector) as u32,
        };
        let floats = |kind: Kind| Arguments {
            x: self.floats(x),
            first,
            second,
            items: x.floats().len() as u32,
            width: x.width as u32,
            kind: kind as u32,
            ..Arguments::zeroed()
        };
        let runs = |kind: Kind, per_row: usize, run: usize| Arguments {
            items: (x.count * per_row) as u32,
            width: per_row as u32,
            run: run as u32,
            team: if run <= WARP_RUN { 32 } else { THREADS as u32 },
            ..floats(kind)
        };
        match operation {
            Rowwise::Fill(value) => Arguments { value, ..floats(Kind::Fill) },
            Rowwise::Scale(scale) => Arguments { scale, ..floats(Kind::Scale) },
            Rowwise::AddVector(id) => Arguments { first: vector(id), ..floats(Kind::Add) },
            Rowwise::MultiplyVector(id) => {
                Arguments { first: vector(id), ..floats(Kind::Multiply) }
            }
            Rowwise::Add(_) => floats(Kind::Add),
            Rowwise::Multiply(_) => floats(Kind::Multiply),
            Rowwise::Repeat(_) => floats(Kind::Repeat),
            Rowwise::Activate { activation, scale } => {
                let activation = Activation::from(activation) as u32;
                Arguments { activation, scale, ..floats(Kind::Activate) }
            }
            Rowwise::Copy { parts, from_column, to_column, columns, .. } => {
                let [run, from_column, to_column, columns] =
                    [x.width / parts, from_column, to_column, columns].map(|count| count as u32);
                Arguments { run, from_column, to_column, columns, ..floats(Kind::Copy) }
            }
            Rowwise::MergeStreams { .. } => floats(Kind::MergeStreams),
            Rowwise::AddToStreams { gate_scale, scale, .. } => {
                Arguments { gate_scale, scale, ..floats(Kind::AddToStreams) }
            }
            Rowwise::Softmax { columns } => {
                Arguments { columns: columns as u32, ..runs(Kind::Softmax, 1, x.width) }
            }
            Rowwise::Normalize { group, centered, weight, epsilon, .. } => Arguments {
                second: weight.map_or(second, vector),
                centered: centered.into(),
                epsilon,
                ..runs(Kind::Normalize, x.width / group, group)
            },
            Rowwise::MatchStreams { keys, .. } => {
                runs(Kind::MatchStreams, x.width, keys.width / x.width)
            }
        }
    }
}
