//! State that cannot be rewound, and how it takes tokens that may be taken back.
//!
//! Tentative tokens run on a spare copy of the state, and their inputs go into a log. Those that
//! are accepted then run again from the log, on the state itself.

use std::ops::Range;

use spillway_ops::{Operations, Rows, Rowwise, SequenceId, State, StateId};

use crate::loader::Loader;
use crate::step::{MOST_DRAFTS, Step};

/// Where some consecutive tokens go.
#[derive(Clone, Copy)]
pub struct Target {
    pub state: StateId,
    pub sequence: SequenceId,
    pub position: usize,
}

/// The state of an operation whose `N` inputs change it.
#[derive(Debug)]
pub struct Recurrence<const N: usize> {
    state: StateId,
    shape: State,
    /// Each input's start in the log, and its width.
    logged: [(usize, usize); N],
}

impl<const N: usize> Recurrence<N> {
    pub fn new(loader: &mut Loader, shape: State, input_widths: [usize; N]) -> Self {
        let logged = input_widths.map(|width| (loader.log(MOST_DRAFTS * width), width));
        Self { state: loader.state(shape), shape, logged }
    }

    /// Calls `apply` with each range of the block's rows that goes to one target.
    pub fn run(
        &self,
        step: &mut Step,
        block: Range<usize>,
        inputs: [Rows; N],
        mut apply: impl FnMut(&mut dyn Operations, Target, Range<usize>),
    ) {
        for (run, rows) in step.pass.runs_in(block) {
            let target =
                Target { state: self.state, sequence: run.sequence, position: run.position };
            let (certain, tentative) =
                (rows.start..rows.end - run.tentative, rows.end - run.tentative..rows.end);
            apply(step.ops, target, certain.clone());
            if !tentative.is_empty() {
                for (log, input) in self.log(step, run.tentative).into_iter().zip(inputs) {
                    step.ops.rowwise(log, Rowwise::Repeat(input.slice(tentative.clone())));
                }
                let spare = step.spares.iter().find(|(shape, _)| *shape == self.shape);
                let state = spare.expect("a draft head has a spare of every shape").1;
                step.ops.copy_state(run.sequence, self.state, state);
                apply(
                    step.ops,
                    Target { state, position: run.position + certain.len(), ..target },
                    tentative,
                );
            }
        }
    }

    /// The inputs of the pass's first so many tentative tokens, and where they belong.
    pub fn accepted(&self, step: &Step, tokens: usize) -> (Target, [Rows; N]) {
        let run = step.pass.runs[0];
        let position = run.position + run.tokens - run.tentative;
        (Target { state: self.state, sequence: run.sequence, position }, self.log(step, tokens))
    }

    fn log(&self, step: &Step, count: usize) -> [Rows; N] {
        self.logged.map(|(start, width)| Rows { start: step.frame.log.start + start, count, width })
    }
}
