//! The kernels. A `.wgsl` file has the arithmetic and declares the arguments, and the `.rs` file
//! beside it has the launch.

pub mod attention;
mod compression;
mod convolution;
mod delta;
mod dense;
mod elementwise;
pub mod experts;
mod latent;
pub mod product;
mod routed;
mod rowwise;
mod selection;

/// The shaders' arguments and constants, which `build.rs` reads from their source.
#[allow(unused_imports)]
pub mod bindings {
    use bytemuck::{Pod, Zeroable};

    use super::THREADS;

    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

/// The longest side of a grid that every device allows.
pub const MOST_WORKGROUPS: usize = 65_535;

/// Threads in a workgroup, where a kernel does not have its own number. It is part of the rounding.
pub const THREADS: usize = 256;

/// An address that is absent.
const NONE: u32 = u32::MAX;
