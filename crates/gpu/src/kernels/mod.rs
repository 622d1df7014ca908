//! The kernels. Each `.wgsl` file has the arithmetic, and the `.rs` file beside it the launch.
//! An `Arguments` struct has the same fields in both, and is described in the shader.

pub mod attention;
mod convolution;
pub mod delta;
mod dense;
mod elementwise;
pub mod experts;
pub mod product;
mod routed;
pub mod router;
pub mod rowwise;
mod selection;

/// The longest side of a grid that every device allows.
pub const MOST_WORKGROUPS: usize = 65_535;

/// Threads in a workgroup, where a kernel does not have its own number. It is part of the rounding.
pub const THREADS: usize = 256;

/// An address that is absent.
const NONE: u32 = u32::MAX;
