//! One pass through the model, and its scratch memory.

use std::ops::Range;

use spillway_ops::{Norm, Operations, Rows};

use crate::blocks::Projection;

/// A run of tokens that go through the model together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass {
    /// The position of the first token.
    pub position: usize,
    pub tokens: usize,
    /// How many tokens go through the dense operations at a time; at least one.
    pub block_tokens: usize,
}

/// Rows start on a cache line.
const ALIGNMENT_FLOATS: usize = 16;

/// The operations, with a stack of scratch memory for their results.
pub struct Step<'a> {
    pub ops: &'a mut dyn Operations,
    pub pass: Pass,
    /// Only the scratch memory is being measured, so work that takes no more of it may be skipped.
    pub rehearsal: bool,
    pub peak_floats: usize,
    top_floats: usize,
}

impl<'a> Step<'a> {
    /// Starts the stack above `kept`.
    pub fn new(ops: &'a mut dyn Operations, pass: Pass, kept: Rows) -> Self {
        assert!(pass.block_tokens > 0, "a block needs at least one token");
        let end = kept.floats().end;
        Self { ops, pass, rehearsal: false, peak_floats: end, top_floats: end }
    }

    /// Rows with undefined contents, valid until the enclosing scope ends.
    pub fn rows(&mut self, count: usize, width: usize) -> Rows {
        let rows = Rows { start: self.top_floats.next_multiple_of(ALIGNMENT_FLOATS), count, width };
        self.top_floats = rows.floats().end;
        self.peak_floats = self.peak_floats.max(self.top_floats);
        rows
    }

    /// Frees the rows that `work` takes.
    pub fn scope<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let top_floats = self.top_floats;
        let result = work(self);
        self.top_floats = top_floats;
        result
    }

    /// Runs `work` on each block of the pass's tokens, in order and in a scope of its own.
    pub fn for_each_block(&mut self, mut work: impl FnMut(&mut Self, Range<usize>)) {
        let Pass { tokens, block_tokens, .. } = self.pass;
        // No block is larger than the first.
        let blocks = if self.rehearsal { 1 } else { usize::MAX };
        for start in (0..tokens).step_by(block_tokens).take(blocks) {
            self.scope(|step| work(step, start..start + block_tokens.min(tokens - start)));
        }
    }

    pub fn rms_norm(&mut self, x: Rows, norm: Norm) -> Rows {
        let out = self.rows(x.count, x.width);
        self.ops.rms_norm(out, x, norm);
        out
    }

    pub fn project(&mut self, x: Rows, projection: Projection) -> Rows {
        let out = self.rows(x.count, projection.outputs);
        self.ops.project(out, x, projection.matrix);
        out
    }

    /// `x *= factor`, as `x += (factor - 1) * copy`: back ends have no operation for what only
    /// one family needs, once a pass.
    pub fn scale(&mut self, x: Rows, factor: f32) {
        static ZEROS: [f32; 1 << 14] = [0.0; 1 << 14];
        let copy = self.rows(x.count, x.width);
        for start in copy.floats().step_by(ZEROS.len()) {
            let width = ZEROS.len().min(copy.floats().end - start);
            self.ops.write(Rows { start, count: 1, width }, &ZEROS[..width]);
        }
        self.ops.add_scaled(copy, x, 1.0);
        self.ops.add_scaled(x, copy, factor - 1.0);
    }
}
