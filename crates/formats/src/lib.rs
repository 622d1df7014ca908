//! GGUF, safetensors and MLX readers that yield one tensor catalogue.

mod encoding;
mod matrix;

pub use encoding::{Encoding, Float};
pub use matrix::{Extent, FileId, Matrix};
