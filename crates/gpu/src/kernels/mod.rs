//! The kernels. Each `.wgsl` file has the arithmetic, and the `.rs` file beside it the launch.
//! An `Arguments` struct has the same fields in both, and is described in the shader.

pub mod attention;
pub mod delta;
mod elementwise;
pub mod experts;
pub mod matmul;
pub mod matvec;
pub mod product;

/// The longest side of a grid that every device allows.
pub const MOST_WORKGROUPS: usize = 65_535;

/// An address that is absent.
const NONE: u32 = u32::MAX;
