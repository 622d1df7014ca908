//! Launches `experts.wgsl`, and the products between its two kernels.
//!
//! The working floats hold each pick's output, and after those each pick's gate and up.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use spillway_formats::Matrix;
use spillway_ops::{Expert, Mixture, Rows};
use spillway_store::PARTS;
use wgpu::BindGroup;

use super::product::{self, Tasks};
use super::{NONE, matvec};
use crate::backend::Launcher;
use crate::dense::PLANE_ALIGNMENT;
use crate::footprint::ControlLayout;
use crate::shaders::{Decoder, Shader};

const THREADS: usize = 256;

/// An expert's place, and the picks that one row of workgroups takes through it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Job {
    /// In bytes from the start of the bank.
    pub planes: [u32; PARTS],
    pub bank: u32,
    /// The pick itself for `matvec`; for `matmul`, where its picks start among the sorted ones.
    pub first: u32,
    pub count: u32,
}

pub const JOB_WORDS: usize = size_of::<Job>() / 4;

pub const JOB_CONSTANTS: [(&str, usize); 4] = [
    ("JOB_WORDS", JOB_WORDS),
    ("JOB_BANK", offset_of!(Job, bank) / 4),
    ("JOB_FIRST", offset_of!(Job, first) / 4),
    ("JOB_COUNT", offset_of!(Job, count) / 4),
];

/// A run of jobs in the control buffer, of which those in `bank` are to be done.
#[derive(Clone, Copy)]
pub struct Jobs {
    pub start: usize,
    pub count: usize,
    pub bank: u32,
}

/// What a layer's experts have in common.
pub struct Shape {
    /// The first, for its sizes and encodings.
    pub expert: Expert,
    pub experts: usize,
    pub per_token: usize,
    pub normalize: bool,
    /// For gate, up and down.
    pub decoders: [Decoder; 3],
}

impl Shape {
    /// Experts that are used `in_place` are aligned only as their files align them.
    pub fn new(mixture: &Mixture, in_place: bool) -> Self {
        let projections = |expert: &Expert| [expert.gate, expert.up, expert.down];
        let is_aligned = |matrix: Matrix| {
            let offsets = matrix.planes.map(|plane| if plane.bytes > 0 { plane.offset } else { 0 });
            offsets.iter().all(|offset| offset.is_multiple_of(PLANE_ALIGNMENT as u64))
        };
        let aligned = !in_place || mixture.experts.iter().flat_map(projections).all(is_aligned);
        let expert = mixture.experts[0];
        Self {
            expert,
            experts: mixture.experts.len(),
            per_token: mixture.experts_per_token,
            normalize: mixture.normalize,
            decoders: projections(&expert).map(|matrix| Decoder::new(matrix.encoding, aligned)),
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    rows: u32,
    width: u32,
    per_token: u32,
    weights: u32,
    experts: u32,
    normalize: u32,
    table: u32,
    jobs: u32,
    outputs: u32,
    scale: f32,
}

impl Launcher<'_> {
    /// Writes the picks' experts at `log`. With a `table`, it also makes a job for each pick.
    pub fn route(
        &mut self,
        shape: &Shape,
        logits: Rows,
        layout: ControlLayout,
        log: usize,
        table: Option<usize>,
    ) {
        assert!(shape.experts <= 1024 && shape.per_token <= shape.experts.min(32));
        let arguments = Arguments {
            experts: log as u32,
            normalize: u32::from(shape.normalize),
            table: table.map_or(NONE, |table| table as u32),
            jobs: layout.jobs as u32,
            ..self.mixture_arguments(shape, logits, shape.experts, layout)
        };
        self.stream.dispatch(Shader::Route, None, &arguments, [1, logits.count, 1]);
    }

    pub fn run_experts(
        &mut self,
        shape: &Shape,
        x: Rows,
        layout: ControlLayout,
        jobs: Jobs,
        bank: &BindGroup,
    ) {
        let Expert { gate, up, down } = &shape.expert;
        let outputs = self.arena.work.start;
        let hidden = (outputs + x.count * shape.per_token * down.rows) as u32;
        let hidden_stride = 2 * gate.rows as u32;
        let for_jobs = |matrix, projection| product::Arguments {
            jobs: jobs.start as u32,
            sorted_picks: layout.sorted_picks as u32,
            bank: jobs.bank,
            projection,
            ..product::Arguments::new(matrix)
        };
        let input = self.arena.address(x, x.count, gate.columns);
        let inward = |matrix, projection| product::Arguments {
            input,
            members_per_input: shape.per_token as u32,
            output: hidden + projection * gate.rows as u32,
            output_stride: hidden_stride,
            ..for_jobs(matrix, projection)
        };
        let outward = product::Arguments {
            input: hidden,
            input_stride: hidden_stride,
            up: gate.rows as u32,
            output: outputs as u32,
            ..for_jobs(down, 2)
        };

        let tasks =
            Tasks { tiled: x.count > matvec::MOST_TOKENS, count: jobs.count, projections: 1 };
        if gate.encoding == up.encoding {
            self.product(
                shape.decoders[0],
                bank,
                inward(gate, 0),
                Tasks { projections: 2, ..tasks },
            );
        } else {
            self.product(shape.decoders[0], bank, inward(gate, 0), tasks);
            self.product(shape.decoders[1], bank, inward(up, 1), tasks);
        }
        self.product(shape.decoders[2], bank, outward, tasks);
    }

    pub fn combine(&mut self, shape: &Shape, residual: Rows, layout: ControlLayout, scale: f32) {
        let arguments = Arguments {
            outputs: self.arena.work.start as u32,
            scale,
            ..self.mixture_arguments(shape, residual, shape.expert.down.rows, layout)
        };
        let grid = [residual.width.div_ceil(THREADS), residual.count, 1];
        self.stream.dispatch(Shader::Combine, None, &arguments, grid);
    }

    fn mixture_arguments(
        &self,
        shape: &Shape,
        rows: Rows,
        width: usize,
        layout: ControlLayout,
    ) -> Arguments {
        Arguments {
            rows: self.arena.address(rows, rows.count, width),
            width: width as u32,
            per_token: shape.per_token as u32,
            weights: layout.weights as u32,
            ..Arguments::zeroed()
        }
    }
}
