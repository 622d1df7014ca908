//! Launches `rowwise.wgsl`.

use spillway_ops::{
    Activation, MIXED_STREAMS, MOST_ATTENDED_STREAMS, Rows, Rowwise, STREAM_WEIGHTS, VectorId,
    shortlist,
};

use super::bindings::rowwise::{self as kind, Arguments, GRID_WIDTH};
use super::{NONE, THREADS};
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

// `streams.wgsl` has them in one vector.
const _: () = assert!(MIXED_STREAMS == 4);

impl Launcher<'_> {
    pub fn rowwise(&mut self, x: Rows, operation: Rowwise) {
        if x.floats().is_empty() {
            return;
        }
        let (shader, arguments) = self.rowwise_arguments(x, operation);
        let rows = arguments.rows as usize;
        let floats = rows * arguments.width as usize;
        let groups = match shader {
            Shader::Change | Shader::Rotate | Shader::SumStreams | Shader::MixStreams => {
                floats.div_ceil(THREADS)
            }
            Shader::Shortlist | Shader::WeighStreams => rows.div_ceil(THREADS),
            _ => rows,
        };
        let grid = [groups.min(GRID_WIDTH), groups.div_ceil(GRID_WIDTH), 1];
        self.stream.dispatch(shader, None, &arguments, grid, work::FLOAT * floats);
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
            ..Arguments::default()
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
            Rowwise::Fill(value) => change(kind::REPLACE, with_scalar(value)),
            Rowwise::Scale(factor) => change(kind::MULTIPLY, with_scalar(factor)),
            Rowwise::AddVector(vector) => change(kind::ADD, with_vector(vector)),
            Rowwise::MultiplyVector(vector) => change(kind::MULTIPLY, with_vector(vector)),
            Rowwise::Add(rows) => change(kind::ADD, with_rows(rows)),
            Rowwise::Multiply(rows) => change(kind::MULTIPLY, with_rows(rows)),
            Rowwise::Gate(rows) => change(kind::GATE, with_rows(rows)),
            Rowwise::BlendPair { pair, gains } => {
                has_width(pair, 2 * x.width);
                has_width(gains, x.width);
                change(kind::BLEND_PAIR, plain)
            }
            Rowwise::Clip { group, limit, weight, factors } => {
                factors.inspect(|&factors| has_width(factors, 1));
                let (streams, weighted) =
                    (quotient(x.width, group), weight.map_or(plain, with_vector));
                (Shader::Clip, cut(streams, Arguments { streams, scalar: limit, ..weighted }))
            }
            Rowwise::AttendStreams { streams, chosen, last, query, to } => {
                let width = self.footprint.dense.vector_floats(query);
                has_width(streams, streams.width);
                last.inspect(|&last| has_width(last, width));
                assert!((to + 1) * width <= x.width && chosen >> (streams.width / width) == 0);
                let arguments = Arguments {
                    width: width as u32,
                    x: plain.x + (to * width) as u32,
                    first_stride: streams.width as u32,
                    streams: chosen | u32::from(last.is_some()) << MOST_ATTENDED_STREAMS,
                    ..with_vector(query)
                };
                (Shader::AttendStreams, arguments)
            }
            Rowwise::Repeat(rows) => change(kind::REPLACE, with_rows(rows)),
            Rowwise::Activate { activation, scale } => match activation {
                Activation::Sigmoid => change(kind::SIGMOID, with_scalar(scale)),
                Activation::Silu => change(kind::SILU, with_scalar(scale)),
                Activation::Gelu => change(kind::GELU, with_scalar(scale)),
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
                change(kind::REPLACE, arguments)
            }
            Rowwise::Rotate { angles, head_width } => {
                has_width(angles, angles.width);
                let streams = quotient(x.width, head_width);
                let arguments = Arguments {
                    width: quotient(angles.width, 2),
                    x: plain.x + (head_width - angles.width) as u32,
                    first_stride: angles.width as u32,
                    streams,
                    ..cut(streams, plain)
                };
                (Shader::Rotate, arguments)
            }
            Rowwise::MergeStreams { streams, gates } => {
                has_width(streams, gates.width);
                has_width(gates, streams.width);
                let streams = quotient(streams.width, x.width);
                change(kind::MERGE_STREAMS, Arguments { streams, ..plain })
            }
            Rowwise::AddToStreams { from, gates, gate_scale, scale } => {
                let arguments = Arguments { scalar: scale, gate_scale, ..with_rows(from) };
                has_width(gates, arguments.streams as usize);
                change(kind::ADD_TO_STREAMS, arguments)
            }
            Rowwise::ClampedSwiglu { up, limit } => {
                change(kind::CLAMPED_SWIGLU, Arguments { scalar: limit, ..with_rows(up) })
            }
            Rowwise::WeighStreams { scales, biases, iterations, epsilon } => {
                assert!([MIXED_STREAMS, STREAM_WEIGHTS].contains(&x.width));
                let (second, period) =
                    (self.footprint.dense.vector(biases, x.width), iterations as u32);
                (
                    Shader::WeighStreams,
                    Arguments { second, period, scalar: epsilon, ..with_vector(scales) },
                )
            }
            Rowwise::SumStreams { streams, weights } => {
                has_width(streams, MIXED_STREAMS * x.width);
                has_width(weights, weights.width.max(MIXED_STREAMS));
                (Shader::SumStreams, Arguments { second_stride: weights.width as u32, ..plain })
            }
            Rowwise::MixStreams { from, weights } => {
                let (width, second_stride) =
                    (quotient(x.width, MIXED_STREAMS), STREAM_WEIGHTS as u32);
                has_width(from, width as usize);
                has_width(weights, STREAM_WEIGHTS);
                (Shader::MixStreams, Arguments { width, second_stride, ..plain })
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
                (Shader::NormalizeGroups, cut(streams, arguments))
            }
            Rowwise::Shortlist(from) => {
                has_width(from, from.width);
                let (streams, period) = (quotient(x.width, shortlist::ENTRY), from.width as u32);
                (Shader::Shortlist, cut(streams, Arguments { streams, period, ..plain }))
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
