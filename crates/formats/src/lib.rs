//! GGUF, safetensors and MLX readers that yield one tensor catalogue.
//!
//! Files are untrusted: every count and size is checked against a limit, and against the file's
//! length, before anything is allocated for it. Only headers and a few small tensors are read, and
//! they leave no page cache.

#![forbid(unsafe_code)]

mod catalog;
pub mod codebooks;
mod dequantize;
mod draft_heads;
mod encoding;
mod error;
mod folder;
mod gguf;
mod index;
mod input;
mod matrix;
mod metadata;
mod ollama;
mod quantization;
mod reach;
mod safetensors;
mod shards;
mod stamp;
mod stored;
mod tensor;
mod tiles;

pub use catalog::{Catalog, IntegerTable, Source};
pub use dequantize::dequantize;
pub use draft_heads::is_draft_head;
pub use encoding::{BlockFactor, Encoding, Float, Format};
pub use error::{Error, ErrorKind, Result};
pub use folder::Folder;
pub use input::read_text;
pub use matrix::{Extent, FileId, Matrix, TensorScale};
pub use metadata::{Metadata, Strings};
pub use ollama::OllamaFiles;
pub use reach::Reach;
pub use stamp::Stamp;
pub use stored::is_calibration;
pub use tiles::{TileScale, Tiles};
