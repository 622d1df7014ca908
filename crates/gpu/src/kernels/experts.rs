//! Launches `experts.wgsl`.

use std::mem::offset_of;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use spillway_formats::Matrix;
use spillway_ops::{
    Expert, MOST_EXPERTS, MOST_GROUPS, MOST_PICKS, Mixture, MixtureShape, Products, Rows, Score,
};
use spillway_scheduler::{Mailbox, Prediction};
use spillway_store::PARTS;

use super::bindings::experts::Arguments;
use super::{NONE, THREADS};
use crate::decoders::{Decoder, Product, Weights};
use crate::dense::PLANE_ALIGNMENT;
use crate::driver::BindGroup;
use crate::footprint::Footprint;
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

/// An expert's place, and the picks that one column of workgroups takes through it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Job {
    /// In bytes from the start of the bank.
    pub planes: [u32; PARTS],
    pub bank: u32,
    pub expert: u32,
    /// The pick itself for `matvec`; otherwise where its picks start among the sorted ones.
    pub first: u32,
    pub count: u32,
}

pub const JOB_WORDS: usize = size_of::<Job>() / 4;

/// What the shaders of a mixture need to know of [`Job`] and of `spillway_ops`.
pub const CONSTANTS: [(&str, usize); 11] = [
    ("JOB_WORDS", JOB_WORDS),
    ("JOB_BANK", offset_of!(Job, bank) / 4),
    ("JOB_EXPERT", offset_of!(Job, expert) / 4),
    ("JOB_FIRST", offset_of!(Job, first) / 4),
    ("JOB_COUNT", offset_of!(Job, count) / 4),
    ("MOST_EXPERTS", MOST_EXPERTS),
    ("MOST_GROUPS", MOST_GROUPS),
    ("MOST_PICKS", MOST_PICKS),
    ("SCORE_SOFTMAX", Score::Softmax as usize),
    ("SCORE_SIGMOID", Score::Sigmoid as usize),
    ("SCORE_SQRT_SOFTPLUS", Score::SqrtSoftplus as usize),
];

/// A run of jobs in the control buffer, of which those in `bank` are to be done.
pub struct Jobs<'a> {
    pub numbers: Range<usize>,
    pub bank: u32,
    pub weights: &'a BindGroup,
}

/// The products of a layer's gate, up and down.
pub fn products(mixture: &Mixture, footprint: &Footprint) -> [Product; 3] {
    // Experts that are used in place are aligned only as their files align them. The scales of
    // tiles and of tensors are no blocks, and may lie anywhere.
    let is_aligned = |matrix: Matrix| {
        let mut planes = matrix.planes.into_iter().zip(matrix.encoding.block_bytes());
        planes
            .all(|(plane, bytes)| bytes == 0 || plane.offset.is_multiple_of(PLANE_ALIGNMENT as u64))
    };
    let matrices = |expert: &Expert| [expert.gate, expert.up, expert.down];
    let aligned =
        footprint.caches.is_on_card() || mixture.experts.iter().flat_map(matrices).all(is_aligned);
    let decoders = matrices(&mixture.experts[0]).map(|matrix| Decoder::of(&matrix, aligned));
    decoders.map(|decoder| Product::new(Weights::Routed, decoder, footprint.hardware.integers))
}

impl Launcher<'_> {
    /// With a `table` it also makes a job for each pick. A gate and up of the same tokens, apart
    /// from the logits, may share the launch.
    pub fn pick(
        &mut self,
        mailbox: Mailbox,
        logits: Rows,
        table: Option<usize>,
        swiglu: Option<[Rows; 2]>,
    ) {
        let shape @ MixtureShape { router, .. } = &self.footprint.mixtures[mailbox.layer].0;
        assert!(shape.experts <= MOST_EXPERTS && shape.per_token <= shape.experts.min(MOST_PICKS));
        let vector = |vector| self.footprint.dense.vector(vector, shape.experts);
        let groups = router.groups.map_or([0; 3], |it| [it.count, it.kept, it.summed]);
        let [groups, kept_groups, summed] = groups.map(|count| count as u32);
        let mut arguments = Arguments {
            experts: mailbox.start as u32,
            ranks_logits: router.ranks_logits().into(),
            score: router.score as u32,
            selection_bias: router.selection_bias.map_or(NONE, vector),
            groups,
            kept_groups,
            summed,
            normalize: router.normalize.into(),
            router_scale: router.scale,
            expert_scales: router.expert_scales.map_or(NONE, vector),
            table: table.map_or(NONE, |table| table as u32),
            jobs: self.arena.layout.jobs as u32,
            ..self.mixture_arguments(shape, logits, shape.experts)
        };
        if let Some(both @ [gate, _]) = swiglu {
            [arguments.gate, arguments.up] =
                both.map(|rows| self.arena.address(rows, logits.count, gate.width));
            arguments.gate_width = gate.width as u32;
        }
        let grid = [1 + (arguments.gate_width as usize).div_ceil(THREADS), logits.count, 1];
        // Each expert is ranked against every other.
        let work = logits.floats().len() * logits.width + swiglu.map_or(0, |it| work::rows(it[0]));
        self.stream.dispatch(Shader::Route, Some(&self.mail.group), &arguments, grid, work);
    }

    /// Turns the jobs that [`Self::pick`] made for a few tokens into one for each expert.
    pub fn sort_picks(&mut self, picks: usize) {
        assert!(picks <= THREADS);
        let arguments = Arguments {
            picks: picks as u32,
            jobs: self.arena.layout.jobs as u32,
            sorted_picks: self.arena.layout.sorted_picks as u32,
            ..Arguments::default()
        };
        self.stream.dispatch(Shader::SortPicks, None, &arguments, [1; 3], picks * picks);
    }

    /// False if the router does not take `x`. Its rows lie in the working floats.
    pub fn pick_early(&mut self, Prediction { x, norm, router, mailbox }: Prediction) -> bool {
        let matrix = self.footprint.dense.matrices[router.0].0;
        if matrix.columns != x.width {
            return false;
        }
        let mut arena = self.arena.clone();
        arena.layout.weights = arena.layout.predicted;
        let normed = Rows { start: arena.work.start, ..x };
        let logits = Rows { start: normed.floats().end, count: 1, width: matrix.rows };
        arena.shares.scratch_floats = arena.work.end;
        let mut launcher = Launcher { stream: self.stream, arena: &arena, ..*self };
        launcher.products(&Products {
            x: norm.map_or(x, |_| normed),
            norm: norm.map(|norm| (x, norm)),
            outputs: std::array::from_fn(|index| (index == 0).then_some((logits, router))),
            sum: None,
        });
        launcher.pick(mailbox, logits, None, None);
        true
    }

    pub fn combine(&mut self, layer: usize, residual: Rows, scale: f32) {
        let (shape, _) = &self.footprint.mixtures[layer];
        let arguments = Arguments {
            outputs: self.arena.work.start as u32,
            scale,
            ..self.mixture_arguments(shape, residual, shape.expert.down.rows)
        };
        let grid = [residual.width.div_ceil(THREADS), residual.count, 1];
        let work = work::BYTE * 4 * shape.per_token * residual.floats().len();
        self.stream.dispatch(Shader::Combine, None, &arguments, grid, work);
    }

    fn mixture_arguments(&self, shape: &MixtureShape, rows: Rows, width: usize) -> Arguments {
        Arguments {
            rows: self.arena.address(rows, rows.count, width),
            width: width as u32,
            per_token: shape.per_token as u32,
            weights: self.arena.layout.weights as u32,
            ..Arguments::default()
        }
    }
}
