//! Each sequence's memory. A position has the keys and values of all layers, so a sequence grows
//! at one end, and wastes one page at most.

use std::ops::Range;
use std::sync::Arc;

use spillway_ops::{Manifest, Result, SequenceId, Shares, State, StateId};

use crate::driver::{Address, Card, PAGE_BYTES, Span};
use crate::footprint::Footprint;
use crate::kernels::elementwise::Strided;

pub struct States {
    /// Each state, and its offset in a sequence.
    layers: Vec<(State, usize)>,
    pub position_bytes: usize,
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

    /// The start of a sequence, which must have room for so many positions.
    pub fn start(&self, sequence: SequenceId, positions: usize) -> Address {
        let (memory, held) = &self.sequences[sequence.0];
        assert!(positions.max(1) <= *held, "too few positions were reserved");
        memory.at(0)
    }

    /// Where a layer has what is saved of `positions`, which takes `bytes`.
    pub fn locate(
        &self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: usize,
    ) -> Strided {
        let (state, offset) = self.layer(state);
        assert_eq!(bytes, state.bytes(positions.len()));
        if state.is_recurrent() {
            return Strided::packed(self.start(sequence, 0) + offset as u64);
        }
        let offset = offset + positions.start * self.position_bytes;
        Strided {
            start: self.start(sequence, positions.end) + offset as u64,
            row_bytes: state.bytes(1),
            stride_bytes: self.position_bytes,
        }
    }
}
