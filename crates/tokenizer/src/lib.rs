//! A compact byte-pair tokenizer, read from `tokenizer.json` or from GGUF metadata.
//!
//! Text passes through four stages: added tokens are cut out, the rest is normalized, split into
//! words, and each word is merged pair by pair.

#![forbid(unsafe_code)]

mod added;
mod alphabet;
mod decoder;
mod error;
mod folder;
mod gguf;
mod merges;
mod pipeline;
mod split;
mod tokenizer;
mod vocabulary;

pub use decoder::TextDecoder;
pub use error::Error;
pub use tokenizer::Tokenizer;

/// An index into the model's vocabulary.
pub type TokenId = u32;
