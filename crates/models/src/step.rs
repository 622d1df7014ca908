//! One pass through the model, and its scratch memory.

use std::ops::Range;

use spillway_ops::{
    MIXED_STREAMS, MOST_SEQUENCES, Norm, Operation, Result, Rows, Rowwise, SequenceId,
};

use crate::ImageSpan;
use crate::blocks::Projection;
use crate::emitter::Emitter;
use crate::scratch::Peaks;

/// The most tentative tokens in a pass.
pub const MOST_DRAFTS: usize = spillway_ops::MOST_TENTATIVE_CALL - 1;

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    pub sequence: SequenceId,
    /// The position of the first token.
    pub position: usize,
    pub tokens: usize,
    /// So many of the last tokens stay out of the recurrent state until they are
    /// [accepted](crate::Model::accept). Such a run has one other token, is a whole pass, and fits
    /// in one block.
    pub tentative: usize,
}

/// The tokens that go through the model together, a row each: a chunk of one prompt, or the next
/// token of several sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass<'a> {
    pub runs: &'a [Run],
    /// The images of those sequences, earlier ones too, by position. A run cuts none of them.
    pub images: &'a [ImageSpan],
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
pub const ALIGNMENT_FLOATS: usize = 16;

/// The rows that last from before a pass until after it, at the start of the scratch memory.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    /// Where the caller writes the tokens' rows of [`crate::Model::embedding`], unscaled.
    pub embedded: Rows,
    /// The same for the rows of [`crate::Model::ngrams`], if there are any.
    pub ngrams: Rows,
    /// With a draft head, where the caller writes for each run what `x` was at the position before.
    /// Zeros will do, at some cost to the drafts.
    pub previous: Rows,
    /// The residual stream. After a pass it holds the last layer's output.
    pub x: Rows,
    /// The weights by which the next block reads the streams, where the block before it makes them.
    pub(crate) read_weights: Rows,
    /// Layer after layer, the rows for [`Self::masks_of`].
    masks: Rows,
    /// The rows and the blocks of rows that an indexer has picked, where later layers share them.
    pub(crate) picks: [Rows; 2],
    /// Where the log of recurrent state's inputs starts. Only a pass with tentative tokens has one.
    pub(crate) log: usize,
    /// Where the stack starts.
    pub(crate) end: usize,
}

impl Frame {
    /// The rows that carry a pass from one layer to the next.
    pub fn carried(self) -> impl Iterator<Item = Rows> {
        let x = if self.x == self.embedded { Rows::NONE } else { self.x };
        [self.embedded, x, self.ngrams, self.read_weights, self.masks]
            .into_iter()
            .chain(self.picks)
            .filter(|&rows| rows != Rows::NONE)
    }

    /// Where the caller writes a layer's [masks](crate::TokenRoutes::mask), if the model has any.
    pub fn masks_of(self, layer: usize) -> Rows {
        self.masks.slice(layer * self.x.count..(layer + 1) * self.x.count)
    }

    /// The same frame with the masks of so many layers and experts, and picks of these widths.
    pub(crate) fn with_choices(mut self, [layers, experts]: [usize; 2], picks: [usize; 2]) -> Self {
        let tokens = self.x.count;
        let mut take = |count: usize, width: usize| {
            let rows = Rows { start: self.end, count, width };
            self.end = rows.floats().end.next_multiple_of(ALIGNMENT_FLOATS);
            if width == 0 { Rows::NONE } else { rows }
        };
        let (masks, picks) =
            (take(layers * tokens, experts), picks.map(|width| take(tokens, width)));
        Self { masks, picks, log: self.end, ..self }
    }

    /// Those that belong to some rows of `x`.
    pub(crate) fn read_weights_of(self, x: Rows) -> Rows {
        let first = (x.start - self.x.start) / x.width;
        self.read_weights.slice(first..first + x.count)
    }

    pub(crate) fn new(
        tokens: usize,
        (width, streams, lags): (usize, usize, bool),
        ngram_width: Option<usize>,
        has_draft_head: bool,
    ) -> Self {
        let mut end: usize = 0;
        let mut take = |count: usize, width: usize| {
            let rows = Rows { start: end.next_multiple_of(ALIGNMENT_FLOATS), count, width };
            end = rows.floats().end;
            rows
        };
        let embedded = take(tokens, width);
        // A draft head needs the embeddings after the last layer.
        let x =
            if streams > 1 || has_draft_head { take(tokens, streams * width) } else { embedded };
        let ngrams = ngram_width.map_or(Rows::NONE, |width| take(tokens, width));
        let previous =
            if has_draft_head { take(tokens.min(MOST_SEQUENCES), x.width) } else { Rows::NONE };
        let read_weights = if lags { take(tokens, MIXED_STREAMS) } else { Rows::NONE };
        let end = end.next_multiple_of(ALIGNMENT_FLOATS);
        Self {
            embedded,
            ngrams,
            previous,
            x,
            read_weights,
            masks: Rows::NONE,
            picks: [Rows::NONE; 2],
            log: end,
            end,
        }
    }
}

/// The operations, with a stack of scratch memory for their results.
pub struct Step<'a> {
    pub ops: Emitter<'a>,
    pub pass: Pass<'a>,
    pub frame: Frame,
    /// Every token's angles, under each of the decoder's rotations.
    pub angles: [Rows; 4],
    /// Every token's factor under the decoder's [`crate::blocks::LogScale`], if it has one.
    pub query_scales: Rows,
    /// The draft head is running, whose experts most tokens do not need.
    pub is_drafting: bool,
    /// The most tokens of an image that see each other, and so share a block; or zero.
    pub mutual_rows: usize,
    /// Present in a rehearsal, which only measures the scratch memory.
    pub peaks: Option<Peaks>,
    top_floats: usize,
}

impl<'a> Step<'a> {
    /// Starts the stack above `frame`.
    pub fn new(ops: Emitter<'a>, pass: Pass<'a>, frame: Frame) -> Self {
        assert!(pass.block_tokens > 0, "a block needs at least one token");
        for run in pass.runs.iter().filter(|run| run.tentative > 0) {
            assert!(run.tentative <= MOST_DRAFTS && run.tokens == 1 + run.tentative);
            assert!(pass.runs.len() == 1 && run.tokens <= pass.block_tokens);
        }
        let (angles, end) = ([Rows::NONE; _], frame.end);
        Self {
            ops,
            pass,
            frame,
            angles,
            query_scales: Rows::NONE,
            is_drafting: false,
            mutual_rows: 0,
            peaks: None,
            top_floats: end,
        }
    }

    /// Runs `work` as a pass of the back end, in a scope of its own.
    pub fn run_pass<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.ops.run(Operation::BeginPass { tokens: self.pass.tokens() });
        let result = self.scope(work)?;
        self.ops.run(Operation::EndPass);
        self.ops.check().map(|()| result)
    }

    /// Rows with undefined contents, valid until the enclosing scope ends. There is one for each
    /// token of the pass, or of a block.
    pub fn rows(&mut self, count: usize, width: usize) -> Rows {
        let rows = Rows { start: self.top_floats.next_multiple_of(ALIGNMENT_FLOATS), count, width };
        self.top_floats = rows.floats().end;
        self.peaks.iter_mut().for_each(|peaks| peaks.note(rows));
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
        let mut start = 0;
        while start < tokens {
            let mut end = start + block_tokens.min(tokens - start);
            if self.mutual_rows > 0 {
                end = self.pass.end_between_images(start..end);
            }
            self.scope(|step| work(step, start..end));
            start = end;
        }
    }

    pub fn rms_norm(&mut self, x: Rows, norm: Norm) -> Rows {
        let out = self.rows(x.count, x.width);
        self.rms_norm_into(out, x, norm);
        out
    }

    pub fn rms_norm_into(&mut self, out: Rows, x: Rows, norm: Norm) {
        self.ops.run(Operation::RmsNorm { out, x, norm });
    }

    /// The same for each run of `group` floats by itself.
    pub fn norm_groups(&mut self, from: Rows, group: usize, norm: Norm) -> Rows {
        let out = self.rows(from.count, from.width);
        self.norm_groups_into(out, from, group, norm);
        out
    }

    pub fn norm_groups_into(&mut self, out: Rows, from: Rows, group: usize, norm: Norm) {
        let (weight, epsilon) = (Some(norm.weight), norm.epsilon);
        self.ops.rowwise(out, Rowwise::Normalize { from, group, centered: false, weight, epsilon });
    }

    pub fn project(&mut self, x: Rows, projection: Projection) -> Rows {
        let out = self.rows(x.count, projection.outputs);
        self.project_into(out, x, projection);
        out
    }

    pub fn project_into(&mut self, out: Rows, x: Rows, projection: Projection) {
        self.ops.run(Operation::Project { out, x, matrix: projection.matrix });
        if let Some(bias) = projection.bias {
            self.ops.rowwise(out, Rowwise::AddVector(bias));
        }
    }

    /// Lays the `parts` side by side in `to`.
    pub fn join_columns(&mut self, to: Rows, parts: &[Rows]) {
        let mut column = 0;
        for &part in parts {
            self.copy_columns((to, column), (part, 0), part.width);
            column += part.width;
        }
    }

    /// The same for a matrix [in groups](crate::loader::Loader::keep_grouped).
    pub fn project_groups(&mut self, x: Rows, projection: Projection) -> Rows {
        let out = self.rows(x.count, projection.outputs);
        self.ops.run(Operation::ProjectGroups { out, x, matrix: projection.matrix });
        out
    }

    /// Each of the rows comes with the column at which its part starts.
    pub fn copy_columns(
        &mut self,
        (to, to_column): (Rows, usize),
        (from, from_column): (Rows, usize),
        columns: usize,
    ) {
        self.ops.rowwise(to, Rowwise::Copy { from, parts: 1, from_column, to_column, columns });
    }
}
