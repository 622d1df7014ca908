//! Groups of positions that a layer keeps as one row each, and picks among.

use std::ops::Range;

use spillway_ops::{
    Blocks, Latents, Norm, Operation, Picking, Pooling, Rows, State, StateId, VectorId,
};

use crate::loader::Loader;
use crate::step::{Run, Step};

/// Makes one row of each group's, by a softmax over the group in every column.
#[derive(Debug)]
pub struct Pooler {
    width: usize,
    group_positions: usize,
    bias: Option<VectorId>,
    state: StateId,
}

impl Pooler {
    /// If the groups overlap, the inputs and the bias's rows are twice as wide as the result.
    pub fn new(
        loader: &mut Loader,
        width: usize,
        group_positions: usize,
        overlaps: bool,
        bias: Option<VectorId>,
    ) -> Self {
        let parts = 1 + usize::from(overlaps);
        let state = loader.state(Pooling::ring(parts * width, parts * group_positions));
        Self { width, group_positions, bias, state }
    }

    /// A token that ends a group gets the group's row, and any other zeros.
    pub fn pool(&self, step: &mut Step, values: Rows, gates: Rows, block: Range<usize>) -> Rows {
        let Self { width, group_positions, bias, state } = *self;
        let out = step.rows(values.count, width);
        for (Run { sequence, position, .. }, rows) in step.pass.runs_in(block) {
            let [out, values, gates] = [out, values, gates].map(|all| all.slice(rows.clone()));
            let pooling =
                Pooling { values, gates, bias, group_positions, state, sequence, position };
            step.ops.run(Operation::Pool(out, pooling));
        }
        out
    }
}

/// The rows of a sequence's complete groups. Later layers may share them.
#[derive(Clone, Copy, Debug)]
pub struct CompressedRows {
    pub state: StateId,
    pub group_positions: usize,
}

impl CompressedRows {
    pub fn new(loader: &mut Loader, width: usize, group_positions: usize) -> Self {
        Self { state: loader.state(State::Latents { width, group_positions }), group_positions }
    }

    /// Keeps the row of each token that ends a group, after any norm and rotation.
    pub fn store(
        self,
        step: &mut Step,
        rows: Rows,
        norm: Option<Norm>,
        angles: Rows,
        block: Range<usize>,
    ) {
        for (Run { sequence, position, .. }, tokens) in step.pass.runs_in(block) {
            let all = Latents { rows, norm, angles, state: self.state, sequence, position };
            step.ops.run(Operation::Remember(Latents { position, ..all.slice(tokens) }));
        }
    }

    /// Puts the numbers of the rows that best match each token's weighted `queries` in `out`.
    pub fn pick(
        self,
        step: &mut Step,
        out: Rows,
        queries: Rows,
        weights: Rows,
        blocks: Blocks,
        block: Range<usize>,
    ) {
        for (Run { sequence, position, .. }, rows) in step.pass.runs_in(block) {
            let [out, queries, weights] =
                [out, queries, weights].map(|all| all.slice(rows.clone()));
            let (blocks, state) = (blocks.slice(rows), self.state);
            let picking = Picking { queries, weights, blocks, state, sequence, position };
            step.ops.run(Operation::Pick(out, picking));
        }
    }
}
