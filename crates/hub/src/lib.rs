//! Finds a model on disk, or downloads it from Hugging Face.

#![forbid(unsafe_code)]

mod cache;
mod checksum;
mod client;
mod download;
mod elsewhere;
mod error;
mod fetch;
mod folders;
mod hub;
mod installed;
mod listing;
mod name;
mod part;
mod preview;
mod pull;
mod select;

pub use client::Pace;
pub use error::Error;
pub use fetch::fetch;
pub use hub::{Hub, Progress};
pub use installed::{Installed, Source};
pub use name::SHORT_NAMES;
pub use preview::Preview;
