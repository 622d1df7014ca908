//! A scalar back end, and the conformance suite that holds the others to it.

#![forbid(unsafe_code)]

mod attention;
mod backend;
mod compression;
pub mod conformance;
mod delta;
mod device;
mod experts;
mod latent;
mod math;
mod router;
mod rowwise;
mod selection;
mod streams;

pub use device::Reference;
