//! Joins operations before they are launched.
//!
//! A decoded token's kernels are so short that their number decides its time. Fusion only groups
//! and reorders operations: every row that one of them should write is written, with the same bits.

mod fused;
mod patterns;
#[cfg(test)]
mod tests;

pub use fused::{Fused, MOST_PRODUCTS, Products, SharedExpert};
pub use patterns::Pattern;

use crate::{Operation, Result};

/// A device's queue of operations, in the groups that it launches together.
pub struct Fuser {
    patterns: &'static [Pattern],
    operations: Vec<Operation>,
    /// Where each group starts.
    starts: Vec<usize>,
}

impl Fuser {
    /// For a device that has kernels for these patterns.
    pub fn new(patterns: &'static [Pattern]) -> Self {
        Self { patterns, operations: Vec::new(), starts: Vec::new() }
    }

    pub fn push(&mut self, operation: Operation) {
        if let [.., first, last] = self.starts[..]
            && let (group, &[passed]) = self.operations[first..].split_at(last - first)
            && self.patterns.iter().any(|pattern| pattern.overtakes(&passed, &operation))
            && self.joins(group, &[operation])
        {
            self.operations.insert(last, operation);
            self.starts.pop();
            self.starts.push(last + 1);
            return;
        }
        self.starts.push(self.operations.len());
        self.operations.push(operation);
        while let [.., first, last] = self.starts[..]
            && self.joins(&self.operations[first..last], &self.operations[last..])
        {
            self.starts.pop();
        }
    }

    /// Gives `launch` each group in turn, until it fails. The queue is then empty in any case.
    pub fn drain(&mut self, mut launch: impl FnMut(Fused) -> Result<()>) -> Result<()> {
        self.starts.push(self.operations.len());
        let mut groups = self.starts.windows(2).map(|ends| &self.operations[ends[0]..ends[1]]);
        let result = groups.try_for_each(|group| launch(Fused(group)));
        self.operations.clear();
        self.starts.clear();
        result
    }

    fn joins(&self, earlier: &[Operation], later: &[Operation]) -> bool {
        self.patterns.iter().any(|pattern| pattern.joins(earlier, later))
    }
}
