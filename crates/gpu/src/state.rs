//! What the layers remember of each sequence: a buffer for each layer whose state grows with the
//! positions, and as few as can be bound for all the rest.

use std::ops::Range;

use spillway_ops::{KeyValueBits, MOST_SEQUENCES, Result, SequenceId, State, StateId};

use crate::context::Context;
use crate::driver::{BindGroup, Buffer};
use crate::key_values::stored_bytes;
use crate::stream::Stream;

/// The strictest alignment that a device may ask of a binding.
const BINDING_ALIGNMENT: usize = 256;

/// Where the recurrent state of a sequence goes.
#[derive(Clone, Default)]
pub struct RecurrentPlan {
    pub buffer_bytes: Vec<usize>,
    /// Each recurrent layer's buffer, and its bytes there.
    places: Vec<Option<(usize, Range<usize>)>>,
}

impl RecurrentPlan {
    /// A buffer exceeds `limit_bytes` only if one layer does.
    pub fn new(shapes: &[State], bits: KeyValueBits, limit_bytes: usize) -> Self {
        let mut buffer_bytes: Vec<usize> = Vec::new();
        let place = |shape: &State| {
            let bytes = shape.is_recurrent().then(|| stored_bytes(*shape, bits, 0))?;
            let bytes = bytes.max(1).next_multiple_of(BINDING_ALIGNMENT);
            if buffer_bytes.last().is_none_or(|used| used + bytes > limit_bytes) {
                buffer_bytes.push(0);
            }
            let buffer = buffer_bytes.len() - 1;
            buffer_bytes[buffer] += bytes;
            Some((buffer, buffer_bytes[buffer] - bytes..buffer_bytes[buffer]))
        };
        let places = shapes.iter().map(place).collect();
        Self { buffer_bytes, places }
    }

    fn allocate(&self, context: &Context) -> Result<Vec<Option<Home>>> {
        let allocate = |&bytes: &usize| context.allocate(bytes);
        let buffers = self.buffer_bytes.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let home = |(buffer, range): &(usize, Range<usize>)| {
            let (whole, offset, bytes) = (&buffers[*buffer], range.start, range.len());
            let group = context.bind_state(whole, offset, bytes)?;
            Ok(Home { buffer: whole.clone(), offset, bytes, group })
        };
        self.places.iter().map(|place| place.as_ref().map(home).transpose()).collect()
    }
}

/// Where one layer's state is.
pub struct Home {
    pub buffer: Buffer,
    pub offset: usize,
    pub bytes: usize,
    pub group: BindGroup,
}

impl Home {
    fn allocate(context: &Context, bytes: usize) -> Result<Self> {
        let buffer = context.allocate(bytes)?;
        let group = context.bind_state(&buffer, 0, bytes)?;
        Ok(Self { buffer, offset: 0, bytes, group })
    }
}

pub struct States {
    shapes: Vec<State>,
    pub bits: KeyValueBits,
    recurrent: RecurrentPlan,
    /// By sequence, then by layer. Empty for a sequence without positions.
    homes: [Vec<Option<Home>>; MOST_SEQUENCES],
}

impl States {
    pub fn new(shapes: &[State], bits: KeyValueBits, recurrent: RecurrentPlan) -> Self {
        Self { shapes: shapes.into(), bits, recurrent, homes: Default::default() }
    }

    pub fn shape(&self, state: StateId) -> State {
        self.shapes[state.0]
    }

    fn bytes(&self, state: StateId, positions: usize) -> usize {
        stored_bytes(self.shape(state), self.bits, positions)
    }

    /// A layer's state, which must have room for `positions`.
    pub fn home(&self, sequence: SequenceId, state: StateId, positions: usize) -> &Home {
        let home = self.homes[sequence.0].get(state.0).and_then(Option::as_ref);
        let home = home.filter(|home| self.bytes(state, positions) <= home.bytes);
        home.expect("the positions are reserved")
    }

    /// The buffer and the offset in it of a layer's state at `positions`.
    pub fn locate(
        &self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
    ) -> (&Buffer, usize) {
        let home = self.home(sequence, state, positions.end);
        (&home.buffer, home.offset + self.bytes(state, positions.start) - self.bytes(state, 0))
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
                    *homes = self.recurrent.allocate(&stream.context)?;
                }
                for (shape, home) in self.shapes.iter().zip(homes) {
                    let bytes = stored_bytes(*shape, self.bits, positions);
                    let old_bytes = home.as_ref().map_or(0, |home| home.bytes);
                    let is_due = if shrinking { bytes < old_bytes } else { bytes > old_bytes };
                    if is_due && !shape.is_recurrent() {
                        rehouse(stream, home, bytes)?;
                    }
                }
            }
        }
        stream.check()
    }
}

fn rehouse(stream: &mut Stream, home: &mut Option<Home>, bytes: usize) -> Result<()> {
    let new = Home::allocate(&stream.context, bytes)?;
    if let Some(old) = home {
        stream.copy((&old.buffer, 0), (&new.buffer, 0), bytes.min(old.bytes));
        stream.finish()?;
    }
    *home = Some(new);
    Ok(())
}
