//! The interface of a loaded model's arithmetic.

use std::ops::Range;
use std::time::Duration;

use spillway_store::{ExpertId, Index};

use crate::{MixtureId, Operation, Result, Rows, SequenceId, Shares, StateId};

/// What runs a model's operations.
///
/// They take effect in order, but may be queued: a device's failure surfaces in a later call, at
/// the latest in the next read, and [lasts](Backend::check). After any other error, or a pass that
/// was dropped half way, the back end is usable again from position zero or from restored state.
pub trait Operations {
    fn run(&mut self, operation: Operation) -> Result<()>;

    /// Copies floats from the host into `rows`.
    fn write(&mut self, rows: Rows, floats: &[f32]);

    /// Copies `rows` to the host, waiting for the operations before it.
    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()>;
}

/// A loaded model: its operations, and the memory and state behind them.
pub trait Backend: Operations + Send {
    /// Divides the memory anew, between passes. What shrinks is given back before anything grows.
    /// Scratch memory loses its contents; state keeps the positions that still fit.
    fn reserve(&mut self, shares: Shares) -> Result<()>;

    /// Before the first pass, has the system give a cache of `slots` its pages, for a few seconds at
    /// most. Otherwise the first prompt would stop for them, and the longer the larger the cache.
    fn commit_slots(&mut self, _slots: usize) -> Result<()> {
        Ok(())
    }

    /// Copies out one layer's state at `positions`, or all of it if it is recurrent:
    /// [`crate::State::bytes_in`] bytes, in a layout of the back end's own. Positions come
    /// one after another, so the pieces of a range can be cut and joined.
    fn save(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()>;

    /// The inverse of [`Self::save`], into any sequence that has the positions reserved.
    fn restore(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()>;

    /// Whether a long read costs more than making a [shortlist](crate::shortlist) of it.
    fn favors_shortlists(&self) -> bool {
        false
    }

    /// Has a device start on the operations that are queued, while the host goes on.
    fn start(&mut self) {}

    /// Waits for what is queued, and fails if the device has ever lost work. Nothing that it holds
    /// can be trusted then, so every later read fails too, and the model must be loaded again.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }

    /// Brings experts into the cache, between passes. This changes no result.
    fn preload(&mut self, mixture: MixtureId, experts: &[ExpertId]) -> Result<()>;

    /// Before a pass, names every expert that a mixture will pick in it, so that the misses can be
    /// read while the work before them runs. This changes no result.
    fn foresee(&mut self, _mixture: MixtureId, _experts: &[ExpertId]) {}

    /// The index of a card's second cache, in host memory.
    fn second_index(&mut self) -> Option<&mut Index> {
        None
    }

    /// Brings experts into that cache only, between passes.
    fn preload_second(&mut self, _mixture: MixtureId, _experts: &[ExpertId]) -> Result<()> {
        Ok(())
    }

    /// The index of the cache that kernels read, for its counters, its heat and its trace. It has
    /// every pick up to the last read, and asking for it waits for nothing.
    fn index(&mut self) -> &mut Index;

    /// Has `limit` cut the slots, or give them back, within a pass. Only a processor's takes long
    /// enough to need that.
    fn limit_slots(&mut self, _limit: Box<dyn Fn() -> usize + Send>) {}

    /// The time spent waiting for the disk so far.
    fn disk_wait(&self) -> Duration {
        Duration::ZERO
    }
}
