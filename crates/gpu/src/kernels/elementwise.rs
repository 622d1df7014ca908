//! Launches `elementwise.wgsl`.

use spillway_ops::{Factor, Norm, Rows};

use super::bindings::elementwise::Arguments;
use super::{NONE, THREADS};
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

impl Launcher<'_> {
    pub fn rms_norm(&mut self, out: Rows, x: Rows, norm: Norm) {
        let weight = self.footprint.dense.vector(norm.weight, out.width);
        let arguments = self.elementwise(out, x, weight, norm.epsilon);
        self.stream.dispatch(Shader::RmsNorm, None, &arguments, [1, out.count, 1], work::rows(out));
    }

    /// The gates, or `NONE` and the scale.
    pub fn factor(&self, factor: Factor, rows: usize) -> (u32, f32) {
        match factor {
            Factor::Scale(scale) => (NONE, scale),
            Factor::Gate(gate) => (self.arena.address(gate, rows, 1), 1.0),
        }
    }

    /// `x += factor * y`.
    pub fn add(&mut self, x: Rows, y: Rows, factor: Factor) {
        let (gate, scale) = self.factor(factor, x.count);
        let arguments = self.elementwise(x, y, gate, scale);
        self.stream.dispatch(Shader::Add, None, &arguments, grid(x), work::rows(x));
    }

    pub fn swiglu(&mut self, gate: Rows, up: Rows) {
        let arguments = self.elementwise(gate, up, NONE, 0.0);
        self.stream.dispatch(Shader::Swiglu, None, &arguments, grid(gate), work::rows(gate));
    }

    fn elementwise(&self, out: Rows, other: Rows, extra: u32, factor: f32) -> Arguments {
        let address = |rows| self.arena.address(rows, out.count, out.width);
        let width = out.width as u32;
        Arguments { out: address(out), other: address(other), width, extra, factor }
    }
}

fn grid(rows: Rows) -> [usize; 3] {
    [rows.width.div_ceil(THREADS), rows.count, 1]
}
