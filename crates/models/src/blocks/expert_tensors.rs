//! Finds a layer's routed experts in the model's files.

use spillway_formats::{Error, Matrix, Result};
use spillway_ops::{Expert, ExpertBiases};

use crate::loader::Loader;
use crate::settings::Name;

/// A way to store a layer's experts, with the names of the tensors. A stack has every expert's matrix.
#[derive(Clone, Copy, Debug)]
pub enum ExpertTensors {
    /// Stacks of gates, ups and downs.
    Apart([&'static str; 3]),
    /// A stack of gates with each one's up after it, and a stack of downs.
    Fused([&'static str; 2]),
    /// The same, but the rows of a gate and its up alternate.
    Interleaved([&'static str; 2]),
    /// This prefix, the expert's number, and `gate_proj`, `up_proj` or `down_proj`.
    OneByOne(&'static str),
    /// The same, with `w1`, `w3` or `w2`.
    Numbered(&'static str),
}

/// llama.cpp has the same names for every family. Ollama may leave a draft head's experts unstacked.
const IN_GGUF: [ExpertTensors; 3] = [
    ExpertTensors::Apart(["ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"]),
    ExpertTensors::Fused(["ffn_gate_up_exps.weight", "ffn_down_exps.weight"]),
    ExpertTensors::OneByOne("mlp.experts"),
];

fn full_name(loader: &Loader, name: &'static str) -> String {
    loader.full_name(Name(name, name))
}

impl ExpertTensors {
    /// The way that this layer is stored, or else the first one, so that an error can name it.
    pub fn detect(loader: &Loader, in_folders: &[Self]) -> Self {
        let ways = if loader.is_gguf() { &IN_GGUF } else { in_folders };
        let is_present = |way: &&Self| {
            loader.catalog.contains(&match **way {
                Self::Apart([gate, ..]) | Self::Fused([gate, _]) | Self::Interleaved([gate, _]) => {
                    full_name(loader, gate)
                }
                Self::OneByOne(prefix) => full_name(loader, prefix) + ".0.down_proj.weight",
                Self::Numbered(prefix) => full_name(loader, prefix) + ".0.w2.weight",
            })
        };
        *ways.iter().find(is_present).unwrap_or(&ways[0])
    }

    /// `count` experts whose gates have `inner` rows.
    pub fn experts(self, loader: &mut Loader, count: usize, inner: usize) -> Result<Vec<Expert>> {
        let width = loader.width;
        if let Self::Interleaved([both, _]) = self
            && both.ends_with("gate_up_proj")
        {
            refuse_transposed(loader, both, [count, width, 2 * inner])?;
        }
        let mut stack = |name, [rows, columns]: [usize; 2], parts| {
            loader.find_stack(&full_name(loader, name), [count, rows, columns], parts)
        };
        let (downs, pairs): (_, Vec<[Matrix; 2]>) = match self {
            Self::Apart([gate, up, down]) => {
                let downs = stack(down, [width, inner], 1)?;
                let (gates, ups) = (stack(gate, [inner, width], 1)?, stack(up, [inner, width], 1)?);
                (downs, gates.into_iter().zip(ups).map(Into::into).collect())
            }
            Self::Fused([both, down]) => {
                let downs = stack(down, [width, inner], 1)?;
                (downs, stack(both, [2 * inner, width], 2)?.as_chunks().0.to_vec())
            }
            // Its halves are not the gate and up, so they cannot have scales of their own.
            Self::Interleaved([both, down]) => {
                let (downs, both) =
                    (stack(down, [width, inner], 1)?, stack(both, [2 * inner, width], 1)?);
                let halves = |both: &Matrix| [0, inner].map(|row| both.slice(row..row + inner));
                (downs, both.iter().map(halves).collect())
            }
            Self::OneByOne(prefix) => {
                return one_by_one(
                    loader,
                    (prefix, ["gate_proj", "up_proj", "down_proj"]),
                    count,
                    inner,
                );
            }
            Self::Numbered(prefix) => {
                return one_by_one(loader, (prefix, ["w1", "w3", "w2"]), count, inner);
            }
        };
        Ok(pairs
            .into_iter()
            .zip(downs)
            .map(|([gate, up], down)| Expert { gate, up, down })
            .collect())
    }

    /// Their biases, in a model that has them.
    pub fn biases(
        self,
        loader: &mut Loader,
        count: usize,
        inner: usize,
    ) -> Result<Option<ExpertBiases>> {
        let (width, has_biases) = (loader.width, loader.has_biases);
        let mut bias = |name, rows| loader.bias(Name(name, name), &[count, rows]);
        let (gate, up, down) = match self {
            Self::Apart([gate, up, down]) => (bias(gate, inner)?, bias(up, inner)?, down),
            Self::Interleaved([both, down]) => {
                bias(both, 2 * inner).map(|both| (both, both, down))?
            }
            Self::Fused(_) | Self::OneByOne(_) | Self::Numbered(_) if has_biases => {
                let cause = "experts with biases must be in stacks of gates, ups and downs";
                return Err(loader.settings.beyond_limits(cause));
            }
            Self::Fused(_) | Self::OneByOne(_) | Self::Numbered(_) => return Ok(None),
        };
        let all = gate.zip(up).zip(bias(down, width)?);
        Ok(all.map(|((gate, up), down)| ExpertBiases { gate, up, down }))
    }
}

/// transformers keeps gpt-oss's experts with a column for each output, unless they are MXFP4.
fn refuse_transposed(loader: &Loader, name: &'static str, shape: [usize; 3]) -> Result<()> {
    let name = full_name(loader, name);
    let stack = loader.catalog.stack(&name, shape, 1);
    if !stack.is_ok_and(|stack| stack[0].encoding.is_float()) {
        return Ok(());
    }
    let cause = format!("tensor `{name}` holds its experts transposed, which is not supported");
    let fix = "Use the MXFP4 original, or a GGUF or MLX conversion";
    Err(Error::unsupported(loader.catalog.path(), cause, fix))
}

fn one_by_one(
    loader: &mut Loader,
    (prefix, [gate, up, down]): (&'static str, [&str; 3]),
    count: usize,
    inner: usize,
) -> Result<Vec<Expert>> {
    let (prefix, width) = (full_name(loader, prefix), loader.width);
    let encodings =
        |expert: &Expert| [expert.gate, expert.up, expert.down].map(|it| (it.encoding, it.scale));
    let mut experts: Vec<Expert> = Vec::with_capacity(count);
    for index in 0..count {
        let mut find = |part: &str, shape: [usize; 2]| -> Result<Matrix> {
            loader.find(format!("{prefix}.{index}.{part}.weight"), &shape)
        };
        let expert = Expert {
            gate: find(gate, [inner, width])?,
            up: find(up, [inner, width])?,
            down: find(down, [width, inner])?,
        };
        if experts.first().is_some_and(|first| encodings(first) != encodings(&expert)) {
            let cause = format!("`{prefix}.{index}` is encoded unlike its layer's first expert");
            let fix = "Convert the model with one encoding for each layer's experts";
            return Err(Error::unsupported(loader.catalog.path(), cause, fix));
        }
        experts.push(expert);
    }
    Ok(experts)
}
