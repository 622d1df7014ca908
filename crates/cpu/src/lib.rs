//! The CPU back end: threads, and kernels for AVX-512, AVX2 and NEON, chosen at run time.
//!
//! `kernels` does the arithmetic on one thread. The modules beside it cut each operation into
//! tasks, and no cut ever divides a sum. Decode and prefill round alike.

#![allow(unsafe_code)]
// What `parts` exports is no public API, and states its terms once for each module or trait.
#![allow(clippy::missing_safety_doc, clippy::new_without_default)]

mod attention;
mod backend;
mod compression;
mod convolution;
mod correction;
mod delta;
mod device;
mod experts;
mod grid;
mod highest;
mod kernels;
mod key_values;
mod latent;
mod limits;
mod memory;
mod pool;
mod prediction;
mod projection;
mod router;
mod routing;
mod rowwise;
mod selection;
mod sizes;
mod weights;

pub use device::{Cpu, InstructionSet};
pub use limits::memory_bytes_per_second;

/// What the `twin` crate builds its kernels from.
#[doc(hidden)]
pub mod parts {
    pub use crate::grid::{Grid, run};
    pub use crate::kernels::blocks::{Blocks, Decoder, Header, PerDecoder, Scales, Shape, find};
    pub use crate::kernels::product::Weights;
    pub use crate::kernels::quantize::Order;
    pub use crate::kernels::simd::*;
    pub use crate::pool::{Pool, STACK_BYTES};
}
