//! The CUDA back end. `docs/contributing/cuda.md` describes how it works.

mod backend;
mod dense;
mod device;
mod driver;
mod experts;
mod footprint;
mod kernels;
mod queue;
mod share;
mod state;

pub use device::Cuda;
pub use spillway_twin::{InstructionSet, Processor};
