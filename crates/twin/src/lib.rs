//! The CUDA kernels' twin on the CPU: it gives an expert's outputs the same bits as a card does, so
//! either may compute a miss. Each file names the kernels' file that it follows, and a change to
//! one needs the same change to the other.
//!
//! The decoders, the vectors and the threads are those of the CPU back end, whose own sums are in
//! another order.

// The kernels are unsafe throughout, and index their registers, as the CPU back end's are and do.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]
// Only x86-64 has been compared with a card, so nothing reaches the kernels elsewhere.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

mod experts;
mod form;
mod gating;
mod input;
mod layer;
mod panel;
mod product;
mod twin;

pub use input::{SEGMENT, Segment};
pub use spillway_cpu::InstructionSet;
pub use twin::{Processor, Twin};
