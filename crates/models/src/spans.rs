//! Where images lie among a sequence's tokens, and what that means for the decoder.

use std::ops::Range;

use spillway_ops::SequenceId;

use crate::{Grid, Pass, Run};

/// An image's tokens in a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageSpan {
    pub sequence: SequenceId,
    /// That of the first token.
    pub position: usize,
    pub grid: Grid,
}

impl ImageSpan {
    fn end(&self) -> usize {
        self.position + self.grid.tokens()
    }
}

impl<'a> Pass<'a> {
    /// A token's place in time, height and width. An image is one moment, and takes up as many
    /// places as its longer side, so the text after it falls behind its positions.
    pub(crate) fn place(self, sequence: SequenceId, position: usize) -> [usize; 3] {
        let mut behind = 0;
        for span in self.images_of(sequence).take_while(|span| span.position <= position) {
            let (start, index) = (span.position - behind, position - span.position);
            let Grid { rows, columns } = span.grid;
            if position < span.end() {
                return [start, start + index / columns, start + index % columns];
            }
            behind += rows * columns - rows.max(columns);
        }
        [position - behind; 3]
    }

    /// As [`Self::runs_in`], but if `apart`, an image is a part of its own, and comes with `true`.
    pub(crate) fn parts_in(
        self,
        block: Range<usize>,
        apart: bool,
    ) -> impl Iterator<Item = (Run, Range<usize>, bool)> + 'a {
        self.runs_in(block).flat_map(move |(mut run, mut rows)| {
            std::iter::from_fn(move || {
                let next = self.images_of(run.sequence).find(|span| span.end() > run.position);
                let (end, is_image) = match next.filter(|_| apart) {
                    Some(span) if span.position <= run.position => (span.end(), true),
                    next => (next.map_or(usize::MAX, |span| span.position), false),
                };
                let tokens = rows.len().min(end - run.position);
                let part = (Run { tokens, ..run }, rows.start..rows.start + tokens, is_image);
                (run.position, rows.start) = (run.position + tokens, rows.start + tokens);
                (tokens > 0).then_some(part)
            })
        })
    }

    /// An end for about that `block` which cuts no image. It is later only if an image starts the block.
    pub(crate) fn end_between_images(self, block: Range<usize>) -> usize {
        let parts = self.parts_in(0..self.tokens(), true);
        let mut images = parts.filter(|(.., is_image)| *is_image).map(|(_, rows, _)| rows);
        match images.find(|rows| rows.contains(&block.end)) {
            Some(rows) if rows.start == block.start => rows.end,
            Some(rows) => rows.start,
            None => block.end,
        }
    }

    fn images_of(self, sequence: SequenceId) -> impl Iterator<Item = &'a ImageSpan> {
        self.images.iter().filter(move |span| span.sequence == sequence)
    }
}
