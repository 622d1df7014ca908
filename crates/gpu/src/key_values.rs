//! Keys and values at eight bits.
//!
//! A position has every head's key and then every head's value, as at sixteen bits, and after those
//! two `f32` scales for each head. Saved, it has the room of sixteen bits, and ends in zeros.

use spillway_ops::{KeyValueBits, Result, State, Window};

use crate::driver::Buffer;
use crate::stream::Stream;

/// The host's memory for restoring.
pub const RESTORING_BYTES: usize = 256 << 10;

/// The bytes of one position.
#[derive(Clone, Copy)]
pub struct Narrow {
    stored_bytes: usize,
    saved_bytes: usize,
}

/// [`State::bytes`], as the device holds them.
pub fn stored_bytes(state: State, bits: KeyValueBits, positions: usize) -> usize {
    let saved_bytes = state.bytes(positions);
    Narrow::of(state, bits).map_or(saved_bytes, |it| saved_bytes / it.saved_bytes * it.stored_bytes)
}

impl Narrow {
    /// `None` for state that is saved as it is stored.
    pub fn of(state: State, bits: KeyValueBits) -> Option<Self> {
        let (State::KeyValues { heads, head_width }
        | State::Window(Window { heads, head_width, .. })) = state
        else {
            return None;
        };
        let saved_bytes = State::KeyValues { heads, head_width }.bytes(1);
        let narrow = Self { stored_bytes: heads * 2 * (head_width + 4), saved_bytes };
        (bits == KeyValueBits::Eight).then_some(narrow)
    }

    pub fn save(self, stream: &mut Stream, from: (&Buffer, usize), saved: &mut [u8]) -> Result<()> {
        let Self { stored_bytes, saved_bytes } = self;
        let positions = saved.len() / saved_bytes;
        stream.download(from.0, from.1, &mut saved[..positions * stored_bytes])?;
        for position in (0..positions).rev() {
            let (from, to) = (position * stored_bytes, position * saved_bytes);
            saved.copy_within(from..from + stored_bytes, to);
            saved[to + stored_bytes..to + saved_bytes].fill(0);
        }
        Ok(())
    }

    pub fn restore(self, stream: &mut Stream, (to, mut offset): (&Buffer, usize), saved: &[u8]) {
        let mut stored = Vec::with_capacity(RESTORING_BYTES);
        for some in saved.chunks((RESTORING_BYTES / self.stored_bytes).max(1) * self.saved_bytes) {
            stored.clear();
            for position in some.chunks_exact(self.saved_bytes) {
                stored.extend_from_slice(&position[..self.stored_bytes]);
            }
            stream.upload(to, offset, &stored);
            offset += stored.len();
        }
    }
}
