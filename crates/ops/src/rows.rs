//! Handles to activations.

use std::ops::Range;

/// The numbers under `count`, in runs of at most `at_once`.
pub fn batches(count: usize, at_once: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(at_once).map(move |first| first..count.min(first + at_once))
}

/// `count` rows of `width` floats, one row a token, packed in the back end's scratch memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// Floats from the start of the scratch memory. It has no particular alignment.
    pub start: usize,
    pub count: usize,
    pub width: usize,
}

impl Rows {
    /// Stands for an operand that a call does not have.
    pub const NONE: Self = Self { start: 0, count: 0, width: 0 };

    /// The same, for one that is sliced with the others.
    pub const fn empty(count: usize) -> Self {
        Self { count, ..Self::NONE }
    }

    /// The rows of some of the tokens.
    pub fn slice(self, tokens: Range<usize>) -> Self {
        assert!(tokens.start <= tokens.end && tokens.end <= self.count);
        Self { start: self.start + tokens.start * self.width, count: tokens.len(), ..self }
    }

    /// The floats of scratch memory that these rows cover.
    pub fn floats(self) -> Range<usize> {
        self.start..self.start + self.count * self.width
    }

    /// Whether each begins in scratch memory before the other ends.
    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.floats().end && other.start < self.floats().end
    }
}
