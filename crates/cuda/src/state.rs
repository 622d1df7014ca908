//! Each sequence's memory. A position has the keys and values of all layers, so a sequence grows
//! at one end, and wastes one page at most.

use std::ops::Range;
use std::sync::Arc;

use spillway_ops::{KeyValueBits, Manifest, Result, SequenceId, Shares, State, StateId};

use crate::driver::{Address, Card, PAGE_BYTES, Span};
use crate::footprint::Footprint;
use crate::kernels::elementwise::Strided;

/// The widest load of a kernel, on a multiple of which each layer's part of a position starts.
const LOAD_BYTES: usize = 16;

/// One head of keys or of values, as `attention.cuh` has it.
pub fn head_bytes(width: usize, bits: KeyValueBits) -> usize {
    match bits {
        KeyValueBits::Sixteen => 2 * width,
        KeyValueBits::Eight => width + 4,
    }
}

/// A position of keys and values.
fn entry_bytes(state: State, bits: KeyValueBits) -> usize {
    let window = state.window();
    2 * window.heads * head_bytes(window.head_width, bits)
}

/// What a state takes on the card: all of a recurrent one, and one position of any other.
pub fn card_bytes(state: State, bits: KeyValueBits) -> usize {
    match state {
        State::KeyValues { .. } => entry_bytes(state, bits).next_multiple_of(LOAD_BYTES),
        State::Window(window) => window.ring_positions() * entry_bytes(state, bits),
        State::Latents { .. } => state.position_bytes().next_multiple_of(LOAD_BYTES),
        State::LatentWindow { .. } => state.bytes(0),
        State::Index { .. } | State::Delta(_) | State::History { .. } => state.bytes(1),
    }
}

pub struct States {
    /// Each state, and its offset in a sequence.
    layers: Vec<(State, usize)>,
    pub position_bytes: usize,
    bits: KeyValueBits,
    /// Each sequence's memory, and the positions that it holds.
    sequences: Vec<(Span, usize)>,
}

impl States {
    pub fn new(
        card: &Arc<Card>,
        manifest: &Manifest,
        footprint: &Footprint,
        ceiling: Shares,
    ) -> Result<Self> {
        let sequence =
            |positions| Ok((Span::new(card, footprint.sequence_bytes(positions), PAGE_BYTES)?, 0));
        Ok(Self {
            layers: manifest
                .states
                .iter()
                .copied()
                .zip(footprint.state_offsets.iter().copied())
                .collect(),
            position_bytes: footprint.position_bytes,
            bits: footprint.bits,
            sequences: ceiling.positions.into_iter().map(sequence).collect::<Result<_>>()?,
        })
    }

    pub fn shrink(&mut self, footprint: &Footprint, shares: Shares) -> Result<()> {
        for ((memory, held), positions) in self.sequences.iter_mut().zip(shares.positions) {
            *held = positions.min(*held);
            memory.shrink(footprint.sequence_bytes(positions))?;
        }
        Ok(())
    }

    pub fn grow(&mut self, footprint: &Footprint, shares: Shares) -> Result<()> {
        for ((memory, held), positions) in self.sequences.iter_mut().zip(shares.positions) {
            memory.grow(footprint.sequence_bytes(positions))?;
            *held = positions;
        }
        Ok(())
    }

    pub fn layer(&self, state: StateId) -> (State, usize) {
        self.layers[state.0]
    }

    /// From one of a state's positions to the next.
    pub fn stride_bytes(&self, state: State) -> usize {
        match state {
            State::LatentWindow { width, .. } => 2 * width,
            _ if state.is_recurrent() => entry_bytes(state, self.bits),
            _ => self.position_bytes,
        }
    }

    /// The start of a sequence, which must have room for so many positions.
    pub fn start(&self, sequence: SequenceId, positions: usize) -> Address {
        let (memory, held) = &self.sequences[sequence.0];
        assert!(positions.max(1) <= *held, "too few positions were reserved");
        memory.at(0)
    }

    /// Where a layer has what is saved of `positions`, which takes `bytes`. A saved position has
    /// the room of sixteen bits whatever it holds.
    pub fn locate(
        &self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: usize,
    ) -> Strided {
        let (state, offset) = self.layer(state);
        assert_eq!(bytes, state.bytes_in(positions.clone()));
        // A row of latents is spread over its group's positions.
        let size =
            if let State::Latents { group_positions, .. } = state { group_positions } else { 1 };
        let start = match state.is_recurrent() {
            true => self.start(sequence, 0) + offset as u64,
            false => {
                let offset = offset + positions.start / size * size * self.position_bytes;
                self.start(sequence, positions.end) + offset as u64
            }
        };
        let [row_bytes, host_row_bytes] = match state {
            State::KeyValues { .. } | State::Window(_) => {
                [self.bits, KeyValueBits::Sixteen].map(|bits| entry_bytes(state, bits))
            }
            State::Index { .. } | State::Latents { .. } => [state.position_bytes(); 2],
            State::LatentWindow { .. } => return Strided::packed(start),
            State::Delta(_) | State::History { .. } => return Strided::packed(start),
        };
        Strided { start, row_bytes, stride_bytes: self.stride_bytes(state), host_row_bytes }
    }
}
