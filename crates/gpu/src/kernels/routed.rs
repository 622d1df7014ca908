//! Launches the products around `routed.wgsl`.
//!
//! The working floats hold each pick's output, and after those each pick's gate and up. For several
//! tokens in integers, the rounded inputs hold the tokens, and after those each pick's hidden floats.

use spillway_formats::Matrix;
use spillway_ops::{Expert, Gating, MixtureShape, Rows, batches};

use super::NONE;
use super::bindings::routed::{
    Arguments, GATING_CLAMPED, GATING_CLAMPED_SILU, GATING_GELU, GATING_SILU, GATING_SOFTCAPPED,
};
use super::experts::{JOB_WORDS, Jobs};
use super::product::{Geometry, Kind, RUN, RUN_QUADS};
use crate::decoders::{Product, Weights};
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

impl Launcher<'_> {
    /// A job of [`Kind::Single`] is one pick. The others have picks that are sorted by expert.
    pub fn kind_of_experts(&self, layer: usize, x: Rows) -> Kind {
        Kind::for_experts(&self.footprint.mixtures[layer].1, x.count)
    }

    /// Comes before the first [`Self::run_experts`] of sorted picks.
    pub fn ready_for_experts(&mut self, layer: usize, x: Rows) {
        if self.footprint.mixtures[layer].1[..2].iter().any(|product| product.integers) {
            self.ready(x, None, true);
        }
    }

    /// Each step runs for all the banks at once. With `is_beside`, the first joins the last launch.
    pub fn run_experts(&mut self, layer: usize, x: Rows, jobs: &[Jobs], is_beside: bool) {
        let (shape, products) = &self.footprint.mixtures[layer];
        let Expert { gate, up, down } = &shape.expert;
        let kind = self.kind_of_experts(layer, x);
        let (outputs, layout) = (self.arena.work.start, self.arena.layout);
        let hidden = (outputs + x.count * shape.per_token * down.rows) as u32;
        let common = Arguments {
            sorted_picks: layout.sorted_picks as u32,
            gating: NONE,
            one: 1.0,
            ..Arguments::default()
        };
        let [gate_biases, up_biases, down_biases] = self.biases(shape);
        let inward = Arguments {
            runs: (gate.columns / RUN) as u32,
            input: self.arena.address(x, x.count, gate.columns),
            input_stride: gate.columns as u32,
            picks_per_input: shape.per_token as u32,
            output: hidden,
            output_stride: 2 * gate.rows as u32,
            interleaved: u32::from(shape.interleaved),
            first_biases: gate_biases,
            second_biases: up_biases,
            bias_stride: (gate.rows as u32) << u32::from(shape.interleaved),
            ..common
        };
        let (gating, slope, limit) = match shape.gating {
            Gating::Silu => (GATING_SILU, 0.0, 0.0),
            Gating::Gelu => (GATING_GELU, 0.0, 0.0),
            Gating::Clamped { slope, limit } => (GATING_CLAMPED, slope, limit),
            Gating::ClampedSilu { limit } => (GATING_CLAMPED_SILU, 1.0, limit),
            Gating::Softcapped { gate_cap, up_cap } => (GATING_SOFTCAPPED, gate_cap, up_cap),
        };
        let outward = Arguments {
            runs: (down.columns / RUN) as u32,
            projection: 2,
            input: hidden,
            input_stride: inward.output_stride,
            picks_per_input: 1,
            rounded: (x.count * gate.columns / RUN * RUN_QUADS) as u32,
            gating: gating as u32,
            slope,
            limit,
            output: outputs as u32,
            output_stride: down.rows as u32,
            first_biases: down_biases,
            bias_stride: down.rows as u32,
            ..common
        };

        // The gate and the up may share a dispatch.
        let at_once = self.stream.at_once(2 * job_work(gate, kind), 1);
        let pieces = || {
            jobs.iter().flat_map(|jobs| {
                batches(jobs.numbers.len(), at_once).map(move |some| {
                    let first = layout.jobs + (jobs.numbers.start + some.start) * JOB_WORDS;
                    (jobs, first as u32, some.len())
                })
            })
        };
        // A resident layer gives every bank all the jobs.
        let members = jobs.last().map_or(0, |jobs| jobs.numbers.end);
        let launch = |launcher: &mut Self, matrix: &Matrix, arguments: Arguments, layers, joins| {
            let product = products[arguments.projection as usize];
            let shape = [matrix.rows, matrix.columns];
            let Geometry { code, groups } =
                Geometry::new(kind, matrix.encoding, shape, members * layers, product.integers);
            for (number, (&Jobs { bank, weights, .. }, jobs, count)) in pieces().enumerate() {
                let arguments =
                    Arguments { rows: matrix.rows as u32, code, jobs, bank, ..arguments };
                let (grid, work) =
                    ([count, groups, layers], count * layers * job_work(matrix, kind));
                let stream = launcher.stream.beside(joins || number > 0);
                stream.dispatch(kind.shader(product), Some(weights), &arguments, grid, work);
            }
        };
        if (gate.encoding, products[0]) == (up.encoding, products[1]) {
            launch(self, gate, inward, 2, is_beside);
        } else {
            launch(self, gate, inward, 1, is_beside);
            let inward = Arguments { projection: 1, first_biases: up_biases, ..inward };
            launch(self, up, inward, 1, true);
        }
        let (readied, picks) =
            (pieces().filter(|_| kind != Kind::Single), x.count.min(kind.tokens()));
        for (number, (&Jobs { bank, .. }, jobs, count)) in readied.enumerate() {
            let integers = products[2].integers;
            let shader = Shader::Ready(Product::bare(Weights::Routed, integers));
            let arguments = Arguments { keep: u32::from(!integers), jobs, bank, ..outward };
            let (grid, work) = ([count, picks, 1], work::FLOAT * count * picks * down.columns);
            self.stream.beside(number > 0).dispatch(shader, None, &arguments, grid, work);
        }
        launch(self, down, outward, 1, false);
    }

    /// Where those of the gate, up and down are among the vectors.
    fn biases(&self, shape: &MixtureShape) -> [u32; 3] {
        let Some(biases) = shape.biases else { return [NONE; 3] };
        let vector = |vector, rows| self.footprint.dense.vector(vector, shape.experts * rows);
        let (hidden, down) = (shape.expert.gate.rows, vector(biases.down, shape.expert.down.rows));
        let gate = vector(biases.gate, hidden << usize::from(shape.interleaved));
        [
            gate,
            if shape.interleaved { gate + hidden as u32 } else { vector(biases.up, hidden) },
            down,
        ]
    }
}

/// As if it had all the picks that it can.
fn job_work(matrix: &Matrix, kind: Kind) -> usize {
    work::product(matrix.rows * matrix.columns, kind != Kind::Single) * kind.tokens()
}
