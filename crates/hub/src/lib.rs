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
mod progress;
mod pull;
mod select;
mod source;

pub use client::Pace;
pub use error::Error;
pub use fetch::fetch;
pub use hub::Hub;
pub use installed::Installed;
pub use name::SHORT_NAMES;
pub use preview::Preview;
pub use progress::Progress;
pub use source::Source;
