//! The model families.
//!
//! A family reads its settings and composes a decoder from shared blocks. That lists the weights
//! in a [`Manifest`](spillway_ops::Manifest) without reading them; the [`Model`] then drives
//! whichever back end loaded it.

#![forbid(unsafe_code)]

mod blocks;
mod emitter;
mod families;
mod loader;
mod model;
mod scratch;
mod settings;
mod spans;
mod step;
mod unread;
mod vision;

pub use blocks::{Logits, Ngrams, TokenRoutes};
pub use model::Model;
pub use spans::ImageSpan;
pub use step::{Frame, MOST_DRAFTS, Pass, Run};
pub use vision::{Footprint, Grid, Markers, Read, Tower};

/// Why the files do not make a model that can run: one line with the file, the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] spillway_formats::Error);

impl Error {
    pub fn kind(&self) -> spillway_formats::ErrorKind {
        self.0.kind()
    }
}
