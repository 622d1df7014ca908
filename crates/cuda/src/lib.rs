//! The CUDA back end. `docs/cuda.md` describes how it works and what it was measured at.

mod backend;
mod dense;
mod device;
mod driver;
mod footprint;
mod foresight;
mod kernels;
mod mixer;
mod picks;
mod queue;
mod state;
mod tiers;

pub use device::Cuda;
