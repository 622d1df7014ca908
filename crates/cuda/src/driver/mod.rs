//! Owned handles over NVIDIA's driver, which is found at run time.
#![allow(unsafe_code)]

mod budgets;
mod card;
mod graph;
mod memory;
mod stream;

#[cfg(test)]
pub use card::HAS_MATRIX_UNITS;
pub use card::{Card, Function};
pub use graph::{Graph, Launch, Launches};
pub use memory::{Address, PAGE_BYTES, Pinned, Pinning, Span};
pub use stream::{Marks, Stream};
