//! Finds a model on disk, or downloads it from Hugging Face.

#![forbid(unsafe_code)]

mod cache;
mod client;
mod download;
mod error;
mod hub;
mod listing;
mod name;
mod select;

use std::path::{Path, PathBuf};

pub use error::Error;
pub use hub::{Hub, Progress};

/// [`Hub::resolve`], with the settings of [`Hub::from_environment`].
pub fn resolve(model: impl AsRef<Path>, progress: impl FnMut(Progress)) -> Result<PathBuf, Error> {
    Hub::from_environment().resolve(model, progress)
}
