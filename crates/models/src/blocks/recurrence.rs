//! State that cannot be rewound, and how it takes tokens that may be taken back.
//!
//! Tentative tokens stay out of the state, and their inputs are made in a log that outlasts the
//! pass. Those that are accepted then run again from the log.

use std::ops::Range;

use spillway_ops::{Rows, SequenceId, State, StateId};

use crate::loader::Loader;
use crate::step::{Run, Step};

/// Where some consecutive tokens go.
#[derive(Clone, Copy)]
pub struct Target {
    pub state: StateId,
    pub sequence: SequenceId,
    pub position: usize,
    pub tentative: usize,
}

/// The state of an operation whose `N` inputs change it.
#[derive(Debug)]
pub struct Recurrence<const N: usize> {
    state: StateId,
    /// Each input's start in the log of one token, and its width.
    logged: [(usize, usize); N],
}

impl<const N: usize> Recurrence<N> {
    pub fn new(loader: &mut Loader, shape: State, input_widths: [usize; N]) -> Self {
        let logged = input_widths.map(|width| (loader.log(width), width));
        Self { state: loader.state(shape), logged }
    }

    /// The rows in which the inputs of a block of `count` tokens are to be made.
    pub fn inputs(&self, step: &mut Step, count: usize) -> [Rows; N] {
        if step.pass.runs[0].tentative > 0 {
            return self.log(step, count);
        }
        self.logged.map(|(_, width)| step.rows(count, width))
    }

    /// Each range of the block's rows that goes to one target.
    pub fn targets<'a>(
        &self,
        step: &Step<'a>,
        block: Range<usize>,
    ) -> impl Iterator<Item = (Target, Range<usize>)> + use<'a, N> {
        let state = self.state;
        step.pass.runs_in(block).map(move |(Run { sequence, position, tentative, .. }, rows)| {
            (Target { state, sequence, position, tentative }, rows)
        })
    }

    /// The inputs of the pass's first so many tentative tokens, and where they belong.
    pub fn accepted(&self, step: &Step, tokens: usize) -> (Target, [Rows; N]) {
        let Run { sequence, position, .. } = step.pass.runs[0];
        let target = Target { state: self.state, sequence, position: position + 1, tentative: 0 };
        (target, self.log(step, 1 + tokens).map(|log| log.slice(1..log.count)))
    }

    fn log(&self, step: &Step, count: usize) -> [Rows; N] {
        let (log, tokens) = (step.frame.log, step.pass.tokens());
        self.logged.map(|(start, width)| Rows { start: log + tokens * start, count, width })
    }
}
