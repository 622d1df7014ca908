//! What the layers remember of each sequence: a buffer for each layer's keys and values, and one for all the rest.

use std::ops::Range;

use spillway_ops::{MOST_SEQUENCES, Result, SequenceId, State, StateId};
use wgpu::{BindGroup, Buffer};

use crate::stream::Stream;

/// The strictest alignment that a device may ask of a binding.
const BINDING_ALIGNMENT: usize = 256;

/// A layer's share of the buffer that does not grow.
pub fn recurrent_bytes(state: &State) -> usize {
    state.bytes(0).next_multiple_of(BINDING_ALIGNMENT)
}

/// Where one layer's state is.
pub struct Home {
    pub buffer: Buffer,
    pub offset: usize,
    pub bytes: usize,
    pub group: BindGroup,
}

pub struct States {
    shapes: Vec<State>,
    /// By sequence, then by layer. Empty for a sequence without positions.
    homes: [Vec<Option<Home>>; MOST_SEQUENCES],
}

impl States {
    pub fn new(shapes: &[State]) -> Self {
        Self { shapes: shapes.into(), homes: Default::default() }
    }

    pub fn shape(&self, state: StateId) -> State {
        self.shapes[state.0]
    }

    /// A layer's state, which must have room for `positions`.
    pub fn home(&self, sequence: SequenceId, state: StateId, positions: usize) -> &Home {
        let home = self.homes[sequence.0].get(state.0).and_then(Option::as_ref);
        let home = home.filter(|home| self.shape(state).bytes(positions) <= home.bytes);
        home.expect("the positions are reserved")
    }

    /// The buffer and the offset in it of a layer's state at `positions`.
    pub fn locate(
        &self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
    ) -> (&Buffer, usize) {
        let (shape, home) = (self.shape(state), self.home(sequence, state, positions.end));
        (&home.buffer, home.offset + shape.bytes(positions.start) - shape.bytes(0))
    }

    /// Moves the keys and values to buffers of their new sizes, with at most one layer held twice.
    pub fn resize(
        &mut self,
        stream: &mut Stream,
        positions: [usize; MOST_SEQUENCES],
    ) -> Result<()> {
        let ended = self.homes.iter_mut().zip(positions).filter(|&(_, positions)| positions == 0);
        ended.for_each(|(homes, _)| homes.clear());
        for shrinking in [true, false] {
            for (homes, positions) in self.homes.iter_mut().zip(positions) {
                if homes.is_empty() && positions > 0 && !shrinking {
                    *homes = recurrent_homes(stream, &self.shapes)?;
                }
                for (shape, home) in self.shapes.iter().zip(homes) {
                    let bytes = shape.bytes(positions);
                    let old_bytes = home.as_ref().map_or(0, |home| home.bytes);
                    let is_due = if shrinking { bytes < old_bytes } else { bytes > old_bytes };
                    if is_due && matches!(shape, State::KeyValues { .. }) {
                        rehouse(stream, home, bytes)?;
                    }
                }
            }
        }
        stream.check()
    }
}

fn recurrent_homes(stream: &Stream, shapes: &[State]) -> Result<Vec<Option<Home>>> {
    let buffer = stream.context.allocate(shapes.iter().map(recurrent_bytes).sum())?;
    let mut end = 0;
    let home = |shape| {
        let (offset, bytes) = (end, recurrent_bytes(shape));
        end += bytes;
        (bytes > 0).then(|| {
            let group = stream.context.bind_state(&buffer, offset, bytes);
            Home { buffer: buffer.clone(), offset, bytes, group }
        })
    };
    Ok(shapes.iter().map(home).collect())
}

fn rehouse(stream: &mut Stream, home: &mut Option<Home>, bytes: usize) -> Result<()> {
    let buffer = stream.context.allocate(bytes)?;
    if let Some(old) = home {
        stream.copy((&old.buffer, 0), (&buffer, 0), bytes.min(old.bytes));
        stream.finish()?;
    }
    let group = stream.context.bind_state(&buffer, 0, bytes);
    *home = Some(Home { buffer, offset: 0, bytes, group });
    Ok(())
}
