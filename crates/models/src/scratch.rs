//! The scratch memory of a pass of any size, from one rehearsal.
//!
//! Above the frame, scratch memory is a stack of rows, each for all the pass's tokens or for a
//! block of them. So each height that the stack reaches is linear in those two numbers.

use spillway_ops::Rows;

use crate::step::ALIGNMENT_FLOATS;

/// One height of the stack, in floats.
#[derive(Clone, Copy, Debug)]
struct Height {
    per_token: usize,
    per_block_token: usize,
    /// The most that aligning the rows adds.
    padding: usize,
}

impl Height {
    fn covers(self, other: Self) -> bool {
        self.per_token >= other.per_token
            && self.per_block_token >= other.per_block_token
            && self.padding >= other.padding
    }
}

/// The heights of the stack that no other height covers.
#[derive(Clone, Debug, Default)]
pub struct Peaks {
    peaks: Vec<Height>,
    stack: Vec<Rows>,
}

impl Peaks {
    /// A rehearsal's tokens, and those of its blocks. They differ, so a count of rows tells which it is.
    pub const TOKENS: usize = 2;
    pub const BLOCK_TOKENS: usize = 1;

    /// Notes rows that a rehearsal has taken. Those that lay there or above have been freed.
    pub fn note(&mut self, rows: Rows) {
        assert!([Self::TOKENS, Self::BLOCK_TOKENS].contains(&rows.count), "a row is a token's");
        self.stack.retain(|below| below.start < rows.start);
        self.stack.push(rows);
        let widths = || self.stack.iter().map(|rows| (rows.count, rows.width));
        let floats = |count| widths().filter(|it| it.0 == count).map(|it| it.1).sum();
        let unaligned = widths().filter(|it| !it.1.is_multiple_of(ALIGNMENT_FLOATS)).count();
        let height = Height {
            per_token: floats(Self::TOKENS),
            per_block_token: floats(Self::BLOCK_TOKENS),
            padding: unaligned * (ALIGNMENT_FLOATS - 1),
        };
        if !self.peaks.iter().any(|peak| peak.covers(height)) {
            self.peaks.retain(|&peak| !height.covers(peak));
            self.peaks.push(height);
        }
    }

    /// The most that the stack holds, or a few cache lines more.
    pub fn floats(&self, tokens: usize, block_tokens: usize) -> usize {
        let floats = |peak: &Height| {
            peak.per_token * tokens + peak.per_block_token * block_tokens.min(tokens) + peak.padding
        };
        self.peaks.iter().map(floats).max().unwrap_or(0)
    }
}
