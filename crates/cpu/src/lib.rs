//! The CPU back end: threads, and kernels for AVX-512, AVX2 and NEON, chosen at run time.
//!
//! `kernels` does the arithmetic on one thread. The modules beside it cut each operation into
//! tasks, and no cut ever divides a sum. Decode and prefill round alike.

#![allow(unsafe_code)]

mod attention;
mod backend;
mod convolution;
mod delta;
mod device;
mod experts;
mod grid;
mod kernels;
mod key_values;
mod limits;
mod memory;
mod pool;
mod projection;
mod router;
mod routing;
mod rowwise;
mod selection;
mod sizes;
mod weights;

pub use device::{Cpu, InstructionSet};
pub use limits::memory_bytes_per_second;
