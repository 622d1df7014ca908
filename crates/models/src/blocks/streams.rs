//! Hyper-connections: several residual streams, of which a block reads a gated mean.

use spillway_formats::Result;
use spillway_ops::{Activation, Norm, Operation, Rows, Rowwise};

use super::Projection;
use crate::loader::Loader;
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::Step;

const MAXIMUM_STREAMS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct StreamsConfig {
    pub streams: usize,
    rank: usize,
}

impl StreamsConfig {
    pub fn read(settings: &Settings) -> Result<Self> {
        Ok(Self {
            streams: settings
                .count(Name("hc_count", "hyper_connection.count"), 2..=MAXIMUM_STREAMS)?,
            rank: settings
                .count(Name("hc_lowrank", "hyper_connection.low_rank"), 1..=MAXIMUM_WIDTH)?,
        })
    }

    /// The connection whose tensors start with `stem`. The last one has nothing that `writes` back.
    pub fn load(self, loader: &mut Loader, stem: Name, writes: bool) -> Result<Connection> {
        let (Self { streams, rank }, all) = (self, self.streams * loader.width);
        loader.within(loader.full_name(stem), |loader| {
            let down = (Name("input_mix_weight_down.weight", "down.weight"), rank);
            let (down, write) = if writes {
                let write = (Name("block_inject_weight.weight", "inject.weight"), streams);
                // mlx-lm keeps both under the name of the first.
                let fused = if loader.has(write.0) { "" } else { down.0.0 };
                let [down, write] =
                    loader.projections(Name(fused, "down_inject.weight"), [down, write], all)?;
                (down, Some(write))
            } else {
                (loader.projection(down.0, rank, all)?, None)
            };
            Ok(Connection {
                streams,
                norm: loader.norm(Name("hc_norm.weight", "norm.weight"), all)?,
                up: loader.projection(
                    Name("input_mix_weight_up.weight", "up.weight"),
                    all,
                    rank,
                )?,
                down,
                write,
            })
        })
    }
}

#[derive(Debug)]
pub struct Connection {
    pub streams: usize,
    norm: Norm,
    down: Projection,
    up: Projection,
    write: Option<Projection>,
}

impl Connection {
    /// Puts a block's input into `out`, and the gates for its result into `write_gates`.
    pub fn read(&self, step: &mut Step, x: Rows, out: Rows, write_gates: Rows) {
        let normed = step.norm_groups(x, out.width, self.norm);
        let low = step.project(normed, self.down);
        if let Some(write) = self.write {
            step.ops.run(Operation::Project { out: write_gates, x: normed, matrix: write.matrix });
        }
        let scale = (self.streams as f32).recip();
        step.ops.rowwise(low, Rowwise::Activate { activation: Activation::Silu, scale });
        let gates = step.project(low, self.up);
        step.ops.rowwise(out, Rowwise::MergeStreams { streams: normed, gates });
    }

    pub fn write(&self, step: &mut Step, x: Rows, from: Rows, gates: Rows) {
        let gate_scale = (self.streams as f32).recip();
        step.ops.rowwise(x, Rowwise::AddToStreams { from, gates, gate_scale, scale: 2.0 });
    }
}
