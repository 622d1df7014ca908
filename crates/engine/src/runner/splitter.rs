//! Checkpoints inside a pass. Ending a chunk at each would read nearly every expert again, so only
//! the operations that change recurrent state are split there, and each layer's state is copied
//! between the parts. No result depends on how tokens are divided among operations.

use std::ops::Range;

use spillway_ops::{
    Attention, Backend, Convolution, GatedDelta, Latents, Operation, Operations, Pooling, Result,
    Rows, SequenceId, State, StateId,
};

use crate::sequence::Checkpoint;

/// Stands before a back end during a pass of one sequence.
pub struct Splitter<'a> {
    pub backend: &'a mut dyn Backend,
    pub states: &'a [State],
    /// By ascending position, and none within an image.
    pub checkpoints: &'a mut [Checkpoint],
}

impl Operations for Splitter<'_> {
    fn run(&mut self, operation: Operation) -> Result<()> {
        let Self { backend, states, checkpoints } = self;
        let recurrent = target(operation).filter(|(_, state, _)| states[state.0].is_recurrent());
        let Some((sequence, state, positions)) = recurrent else { return backend.run(operation) };
        let earlier = states[..state.0].iter().filter(|state| state.is_recurrent());
        let offset = earlier.map(|state| state.bytes(0)).sum::<usize>();
        let mut done = 0;
        for checkpoint in checkpoints.iter_mut() {
            if positions.contains(&(checkpoint.position - 1)) {
                let end = checkpoint.position - positions.start;
                backend.run(part(operation, std::mem::replace(&mut done, end)..end))?;
                let layer = &mut checkpoint.bytes_mut()[offset..][..states[state.0].bytes(0)];
                backend.save(sequence, state, 0..0, layer)?;
            }
        }
        if done < positions.len() {
            backend.run(part(operation, done..positions.len()))?;
        }
        Ok(())
    }

    fn write(&mut self, rows: Rows, floats: &[f32]) {
        self.backend.write(rows, floats);
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        self.backend.read(rows, floats)
    }
}

/// The state that a token mixer's operation changes, and the positions of its tokens.
fn target(operation: Operation) -> Option<(SequenceId, StateId, Range<usize>)> {
    match operation {
        Operation::Attend(out, Attention { sequence, state, position, .. })
        | Operation::Pool(out, Pooling { sequence, state, position, .. })
        | Operation::GatedDelta(out, GatedDelta { sequence, state, position, .. })
        | Operation::Convolve(out, Convolution { sequence, state, position, .. }) => {
            Some((sequence, state, position..position + out.count))
        }
        Operation::AttendLatents(out, attention) => {
            let Latents { sequence, state, position, .. } = attention.latents;
            Some((sequence, state, position..position + out.count))
        }
        _ => None,
    }
}

/// Such an operation for some of its tokens.
fn part(operation: Operation, tokens: Range<usize>) -> Operation {
    let slice = |rows: Rows| rows.slice(tokens.clone());
    match operation {
        Operation::Attend(out, whole) => Operation::Attend(slice(out), whole.slice(tokens.clone())),
        Operation::AttendLatents(out, whole) => {
            Operation::AttendLatents(slice(out), whole.slice(tokens.clone()))
        }
        Operation::Pool(out, whole) => Operation::Pool(slice(out), whole.slice(tokens.clone())),
        Operation::GatedDelta(out, whole) => {
            let [mixed, gate, alpha, beta] =
                [whole.mixed, whole.gate, whole.alpha, whole.beta].map(slice);
            let position = whole.position + tokens.start;
            let delta = GatedDelta { mixed, gate, alpha, beta, position, ..whole };
            Operation::GatedDelta(slice(out), delta)
        }
        Operation::Convolve(out, whole) => {
            Operation::Convolve(slice(out), whole.slice(tokens.clone()))
        }
        _ => unreachable!("it has no target"),
    }
}
