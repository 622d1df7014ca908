//! Launches the operations on one row at a time.

use spillway_ops::{Rows, Rowwise, VectorId, shortlist};

use super::Launcher;
use super::bindings::{Depth, Kind, MIXED_STREAMS, Operand, Rowwise as Arguments, THREADS};
use super::code::Kernel;

/// A longer run is shared by a block instead of a warp. This changes its rounding.
const WARP_RUN: usize = 512;

const _: () = assert!(MIXED_STREAMS == spillway_ops::MIXED_STREAMS);

impl Launcher {
    pub fn rowwise(&mut self, x: Rows, operation: Rowwise) {
        if let Rowwise::AttendStreams { streams, chosen, last, query, to } = operation {
            let width = self.dense.vector_floats(query);
            assert!((to + 1) * width <= x.width && chosen >> (streams.width / width) == 0);
            let arguments = Depth {
                out: self.floats(x) + (4 * to * width) as u64,
                streams: self.floats(streams),
                last: last.map_or(0, |last| self.floats(last)),
                query: self.dense.vector(query),
                out_stride: x.width as u32,
                streams_stride: streams.width as u32,
                width: width as u32,
                chosen,
            };
            return self.launch(Kernel::ATTEND_STREAMS, [x.count, 1, 1], &arguments);
        }
        let arguments = self.rowwise_arguments(x, operation);
        let threads = arguments.items as usize * arguments.team.max(1) as usize;
        let kernel = match operation {
            Rowwise::Shortlist(_) => Kernel::SHORTLIST,
            Rowwise::WeighStreams { .. } => Kernel::WEIGH_STREAMS,
            Rowwise::MixStreams { .. } => Kernel::MIX_STREAMS,
            _ if arguments.team == 0 => Kernel::ROWWISE,
            _ => Kernel::ROWWISE_RUNS,
        };
        self.launch(kernel, [threads.div_ceil(THREADS), 1, 1], &arguments);
    }

    fn rowwise_arguments(&self, x: Rows, operation: Rowwise) -> Arguments {
        let [first, second] = operation.inputs().map(|rows| {
            rows.map_or(Operand::default(), |rows| {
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
            kind,
            ..Arguments::default()
        };
        let runs = |kind: Kind, per_row: usize, run: usize| Arguments {
            items: (x.count * per_row) as u32,
            width: per_row as u32,
            run: run as u32,
            team: if run <= WARP_RUN { 32 } else { THREADS as u32 },
            ..floats(kind)
        };
        match operation {
            Rowwise::Fill(value) => Arguments { value, ..floats(Kind::FILL) },
            Rowwise::Scale(scale) => Arguments { scale, ..floats(Kind::SCALE) },
            Rowwise::AddVector(id) => Arguments { first: vector(id), ..floats(Kind::ADD) },
            Rowwise::MultiplyVector(id) => {
                Arguments { first: vector(id), ..floats(Kind::MULTIPLY) }
            }
            Rowwise::Add(_) => floats(Kind::ADD),
            Rowwise::Multiply(_) => floats(Kind::MULTIPLY),
            Rowwise::Gate(_) => floats(Kind::GATE),
            Rowwise::BlendPair { .. } => floats(Kind::BLEND_PAIR),
            Rowwise::AttendStreams { .. } => unreachable!("it has a kernel of its own"),
            Rowwise::Clip { group, limit, weight, .. } => Arguments {
                second: weight.map_or(second, vector),
                value: limit,
                ..runs(Kind::CLIP, x.width / group, group)
            },
            Rowwise::Repeat(_) => floats(Kind::REPEAT),
            Rowwise::Activate { activation, scale } => {
                Arguments { activation: activation.into(), scale, ..floats(Kind::ACTIVATE) }
            }
            Rowwise::Copy { parts, from_column, to_column, columns, .. } => {
                let [run, from_column, to_column, columns] =
                    [x.width / parts, from_column, to_column, columns].map(|count| count as u32);
                Arguments { run, from_column, to_column, columns, ..floats(Kind::COPY) }
            }
            Rowwise::Rotate { head_width, .. } => {
                Arguments { run: head_width as u32, ..floats(Kind::ROTATE) }
            }
            Rowwise::MergeStreams { .. } => floats(Kind::MERGE_STREAMS),
            Rowwise::AddToStreams { gate_scale, scale, .. } => {
                Arguments { gate_scale, scale, ..floats(Kind::ADD_TO_STREAMS) }
            }
            Rowwise::ClampedSwiglu { limit, .. } => {
                Arguments { value: limit, ..floats(Kind::CLAMPED_SWIGLU) }
            }
            Rowwise::WeighStreams { scales, biases, iterations, epsilon } => Arguments {
                first: vector(scales),
                second: vector(biases),
                items: x.count as u32,
                run: iterations as u32,
                epsilon,
                ..floats(Kind::default())
            },
            Rowwise::SumStreams { .. } => floats(Kind::SUM_STREAMS),
            Rowwise::MixStreams { from, .. } => Arguments {
                items: (x.count * from.width) as u32,
                width: from.width as u32,
                ..floats(Kind::default())
            },
            Rowwise::Softmax { columns } => {
                Arguments { columns: columns as u32, ..runs(Kind::SOFTMAX, 1, x.width) }
            }
            Rowwise::Normalize { group, centered, weight, epsilon, .. } => Arguments {
                second: weight.map_or(second, vector),
                centered: centered.into(),
                epsilon,
                ..runs(Kind::NORMALIZE, x.width / group, group)
            },
            Rowwise::Shortlist(_) => {
                Arguments { team: 0, ..runs(Kind::SHORTLIST, x.width / shortlist::ENTRY, 0) }
            }
            Rowwise::MatchStreams { keys, .. } => {
                runs(Kind::MATCH_STREAMS, x.width, keys.width / x.width)
            }
        }
    }
}
