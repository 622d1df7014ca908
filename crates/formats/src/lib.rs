//! GGUF, safetensors and MLX readers that yield one tensor catalogue.

#![forbid(unsafe_code)]

mod dequantize;
mod encoding;
mod error;
mod input;
mod matrix;

pub use dequantize::dequantize;
pub use encoding::{Encoding, Float};
pub use error::{Error, ErrorKind, Result};
pub use input::read_text;
pub use matrix::{Extent, FileId, Matrix};
