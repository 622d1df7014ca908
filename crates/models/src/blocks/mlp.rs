//! A dense feed-forward block, whose weights stay in memory.

use spillway_formats::Result;
use spillway_ops::{Activation, Operation, Rows, Rowwise};

use super::Projection;
use crate::loader::Loader;
use crate::settings::Name;
use crate::step::Step;

/// The gate, up and down of a layer's own MLP.
pub const MLP: [Name; 3] = [
    Name("mlp.gate_proj.weight", "ffn_gate.weight"),
    Name("mlp.up_proj.weight", "ffn_up.weight"),
    Name("mlp.down_proj.weight", "ffn_down.weight"),
];

/// `down(activation(gate(x)) * up(x))`.
#[derive(Debug)]
pub struct Mlp {
    gate: Projection,
    up: Projection,
    down: Projection,
    activation: Activation,
}

impl Mlp {
    pub fn load(
        loader: &mut Loader,
        [gate, up, down]: [Name; 3],
        inner_width: usize,
        activation: Activation,
    ) -> Result<Self> {
        Ok(Self {
            gate: loader.projection(gate, inner_width, loader.width)?,
            up: loader.projection(up, inner_width, loader.width)?,
            down: loader.projection(down, loader.width, inner_width)?,
            activation,
        })
    }

    pub fn forward(&self, step: &mut Step, x: Rows) -> Rows {
        let (gate, up) = (step.project(x, self.gate), step.project(x, self.up));
        match self.activation {
            Activation::Silu => step.ops.run(Operation::Swiglu { gate, up }),
            activation => {
                step.ops.rowwise(gate, Rowwise::Activate { activation, scale: 1.0 });
                step.ops.rowwise(gate, Rowwise::Multiply(up));
            }
        }
        step.project(gate, self.down)
    }
}
