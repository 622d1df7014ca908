//! The memory that a driver keeps once its back end has been passed over. The next one's plan counts it.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Backend, machine};

/// What `auto` tries before the CPU, in order.
pub const PREFERRED: [Backend; 2] = [Backend::Cuda, Backend::Gpu];

/// A driver's memory is counted in whole steps, so that the plan is the same from run to run.
const STEP_BYTES: u64 = 16 << 20;

/// For each of those. Not every driver unloads, and only the first search shows what it took.
static SEARCH_BYTES: Counts = [const { AtomicU64::new(0) }; _];
static LEFT_BYTES: Counts = [const { AtomicU64::new(0) }; _];

type Counts = [AtomicU64; PREFERRED.len()];

/// Counts what looking for a device takes.
pub fn count_search<T>(backend: Backend, search: impl FnOnce() -> T) -> T {
    let (result, bytes) = growth(search);
    SEARCH_BYTES[place(backend)].fetch_max(bytes, Ordering::Relaxed);
    result
}

/// Counts what `work` leaves behind, unless it gives something that holds the memory.
pub fn count_leftovers<T, E>(
    backend: Backend,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let (result, bytes) = growth(work);
    result.inspect_err(|_| add(backend, bytes))
}

pub fn add(backend: Backend, bytes: u64) {
    LEFT_BYTES[place(backend)].fetch_add(bytes, Ordering::Relaxed);
}

/// What the drivers that are tried before `backend` have kept.
pub fn bytes_before(backend: Backend) -> u64 {
    let kept = |place: usize| {
        SEARCH_BYTES[place].load(Ordering::Relaxed) + LEFT_BYTES[place].load(Ordering::Relaxed)
    };
    (0..place(backend)).map(|place| kept(place).next_multiple_of(STEP_BYTES)).sum()
}

/// The CPU comes last.
fn place(backend: Backend) -> usize {
    PREFERRED.iter().take_while(|&&earlier| earlier != backend).count()
}

/// What `work` gives, and the memory that it has added to the process.
pub fn growth<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let before_bytes = machine::resident_bytes();
    (work(), machine::resident_bytes().saturating_sub(before_bytes))
}
