//! Launches `elementwise.wgsl`.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Norm, Rows};

use super::NONE;
use crate::backend::Launcher;
use crate::shaders::Shader;

const THREADS: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    out: u32,
    other: u32,
    width: u32,
    extra: u32,
    factor: f32,
}

impl Launcher<'_> {
    pub fn rms_norm(&mut self, out: Rows, x: Rows, norm: Norm) {
        let weight = self.footprint.dense.vector(norm.weight, out.width);
        let arguments = self.rowwise(out, x, weight, norm.epsilon);
        self.stream.dispatch(Shader::RmsNorm, None, &arguments, [1, out.count, 1]);
    }

    /// `x += factor * y`, where the factor is the sigmoid of `gate` if there is one.
    pub fn add(&mut self, x: Rows, y: Rows, scale: f32, gate: Option<Rows>) {
        let gate = gate.map_or(NONE, |gate| self.arena.address(gate, x.count, 1));
        self.stream.dispatch(Shader::Add, None, &self.rowwise(x, y, gate, scale), grid(x));
    }

    pub fn swiglu(&mut self, gate: Rows, up: Rows) {
        self.stream.dispatch(Shader::Swiglu, None, &self.rowwise(gate, up, NONE, 0.0), grid(gate));
    }

    fn rowwise(&self, out: Rows, other: Rows, extra: u32, factor: f32) -> Arguments {
        let address = |rows| self.arena.address(rows, out.count, out.width);
        Arguments {
            out: address(out),
            other: address(other),
            width: out.width as u32,
            extra,
            factor,
        }
    }
}

fn grid(rows: Rows) -> [usize; 3] {
    [rows.width.div_ceil(THREADS), rows.count, 1]
}
