//! What the layers remember: a buffer for each layer's keys and values, and one for all the rest.

use spillway_ops::{Result, State, StateId};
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
    layers: Vec<(State, Option<Home>)>,
}

impl States {
    pub fn new(stream: &Stream, states: &[State]) -> Result<Self> {
        let buffer = stream.context.allocate(states.iter().map(recurrent_bytes).sum())?;
        let mut offset = 0;
        let mut layers = Vec::new();
        for state in states {
            let bytes = recurrent_bytes(state);
            let home = (bytes > 0).then(|| {
                let group = stream.context.bind_state(&buffer, offset, bytes);
                Home { buffer: buffer.clone(), offset, bytes, group }
            });
            layers.push((*state, home));
            offset += bytes;
        }
        Ok(Self { layers })
    }

    pub fn shape(&self, state: StateId) -> State {
        self.layers[state.0].0
    }

    /// A layer's state, which must have room for `positions`.
    pub fn home(&self, state: StateId, positions: usize) -> &Home {
        let (shape, home) = &self.layers[state.0];
        let home = home.as_ref().filter(|home| shape.bytes(positions) <= home.bytes);
        home.expect("the positions are reserved")
    }

    /// Moves the keys and values to buffers of a new size, with at most one layer held twice.
    pub fn resize(&mut self, stream: &mut Stream, positions: usize) -> Result<()> {
        for (shape, home) in &mut self.layers {
            let bytes = shape.bytes(positions);
            let old_bytes = home.as_ref().map_or(0, |home| home.bytes);
            if matches!(shape, State::Delta(_)) || bytes == old_bytes {
                continue;
            }
            if bytes == 0 {
                *home = None;
                continue;
            }
            let buffer = stream.context.allocate(bytes)?;
            if let Some(old) = home {
                stream.copy((&old.buffer, 0), (&buffer, 0), bytes.min(old_bytes));
                stream.finish()?;
            }
            let group = stream.context.bind_state(&buffer, 0, bytes);
            *home = Some(Home { buffer, offset: 0, bytes, group });
        }
        stream.check()
    }
}
