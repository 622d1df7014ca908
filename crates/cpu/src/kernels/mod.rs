//! The arithmetic, on one thread. Each kernel is written once over the vector operations that
//! [`simd`] implements by hand for each instruction set.
//!
//! Every output is one fixed chain of operations, whatever tile it falls in. That is what makes a
//! token's result independent of the threads and of the tokens beside it.

// The inner functions are unsafe throughout, and on the same terms: see `simd::Lanes`.
#![allow(unsafe_op_in_unsafe_fn)]
// Registers are arrays under constant bounds, which the compiler unrolls; an iterator's closure
// would be compiled without the instruction set.
#![allow(clippy::needless_range_loop)]

pub mod attention;
pub mod blocks;
pub mod compression;
pub mod delta;
pub mod elementwise;
mod floats;
mod fp8;
pub mod latent;
mod matmul;
mod matvec;
pub mod probe;
pub mod product;
pub mod quantize;
pub mod selection;
pub mod simd;
pub mod streams;
mod walk;
