//! One pass through the model, and its scratch memory.

use std::ops::Range;

use spillway_ops::{Norm, Operations, Rows, SequenceId};

use crate::blocks::Projection;

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    pub sequence: SequenceId,
    /// The position of the first token.
    pub position: usize,
    pub tokens: usize,
}

/// The tokens that go through the model together, a row each: a chunk of one prompt, or the next
/// token of several sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass<'a> {
    pub runs: &'a [Run],
    /// How many tokens go through the dense operations at a time; at least one.
    pub block_tokens: usize,
}

impl<'a> Pass<'a> {
    pub fn tokens(self) -> usize {
        self.runs.iter().map(|run| run.tokens).sum()
    }

    /// The part of each run that lies in `block`, with its rows counted from the block's start.
    pub(crate) fn runs_in(
        self,
        block: Range<usize>,
    ) -> impl Iterator<Item = (Run, Range<usize>)> + 'a {
        let mut end = 0;
        self.runs.iter().filter_map(move |run| {
            let start = end;
            end += run.tokens;
            let rows = start.max(block.start)..end.min(block.end);
            let part =
                Run { position: run.position + (rows.start - start), tokens: rows.len(), ..*run };
            (part.tokens > 0).then(|| (part, rows.start - block.start..rows.end - block.start))
        })
    }
}

/// Rows start on a cache line.
const ALIGNMENT_FLOATS: usize = 16;

/// The operations, with a stack of scratch memory for their results.
pub struct Step<'a> {
    pub ops: &'a mut dyn Operations,
    pub pass: Pass<'a>,
    /// Only the scratch memory is being measured, so work that takes no more of it may be skipped.
    pub rehearsal: bool,
    pub peak_floats: usize,
    top_floats: usize,
}

impl<'a> Step<'a> {
    /// Starts the stack above `kept`.
    pub fn new(ops: &'a mut dyn Operations, pass: Pass<'a>, kept: Rows) -> Self {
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
        let (tokens, block_tokens) = (self.pass.tokens(), self.pass.block_tokens);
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
