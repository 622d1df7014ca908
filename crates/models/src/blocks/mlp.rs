//! A dense feed-forward block, whose weights stay in memory.

use spillway_formats::Result;
use spillway_ops::{Activation, Operation, Rows, Rowwise};

use super::{Projection, layer_count};
use crate::loader::Loader;
use crate::settings::Setting::{Absent, Number};
use crate::settings::{Name, Settings};
use crate::step::Step;

/// The gate, up and down of a layer's own MLP.
pub const MLP: [Name; 3] = [
    Name("mlp.gate_proj.weight", "ffn_gate.weight"),
    Name("mlp.up_proj.weight", "ffn_up.weight"),
    Name("mlp.down_proj.weight", "ffn_down.weight"),
];

/// What the gates and ups of every SwiGLU are clamped to. A GGUF has that for each layer, and for
/// routed experts and other MLPs apart. There, zero turns it off.
pub fn swiglu_limit(settings: &Settings, default: f32) -> Result<Option<f32>> {
    let Some(gguf) = settings.gguf() else {
        return settings.positive(Name("swiglu_limit", ""), default).map(Some);
    };
    let layers = layer_count(settings)?;
    let limit_of = |name: Name, absent: f32| {
        let listed = gguf.floats(&settings.key(name)).unwrap_or_default();
        let limit = match (settings.get(name), listed.get(..layers)) {
            (Absent, _) => absent,
            (Number(limit), _) => limit as f32,
            (_, Some(limits)) if limits.iter().all(|&limit| limit == limits[0]) => limits[0],
            _ => f32::NAN,
        };
        let is_valid = limit == 0.0 || limit > 1e-6 && limit.is_finite();
        let invalid = || settings.invalid(name, "zero or one number above it, for every layer");
        is_valid.then_some(limit).ok_or_else(invalid)
    };
    let (limit, shared) =
        (limit_of(Name("", "swiglu_clamp_exp"), 0.0)?, Name("", "swiglu_clamp_shexp"));
    if limit_of(shared, limit)? != limit {
        return Err(settings.invalid(shared, format_args!("{limit}, as for the routed experts")));
    }
    Ok((limit > 0.0).then_some(limit))
}

/// `down(activation(gate(x)) * up(x))`.
#[derive(Debug)]
pub struct Mlp {
    gate: Projection,
    up: Projection,
    down: Projection,
    activation: Activation,
    limit: Option<f32>,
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
            limit: None,
        })
    }

    /// With a [limit](swiglu_limit), the activation is [`Rowwise::ClampedSwiglu`].
    pub fn clamped(self, limit: Option<f32>) -> Self {
        Self { limit, ..self }
    }

    pub fn forward(&self, step: &mut Step, x: Rows) -> Rows {
        let (gate, up) = (step.project(x, self.gate), step.project(x, self.up));
        match (self.activation, self.limit) {
            (_, Some(limit)) => step.ops.rowwise(gate, Rowwise::ClampedSwiglu { up, limit }),
            (Activation::Silu, None) => step.ops.run(Operation::Swiglu { gate, up }),
            (activation, None) => {
                step.ops.rowwise(gate, Rowwise::Activate { activation, scale: 1.0 });
                step.ops.rowwise(gate, Rowwise::Multiply(up));
            }
        }
        step.project(gate, self.down)
    }
}
