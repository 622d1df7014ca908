//! Finds a model on disk, or downloads it from Hugging Face.

#![forbid(unsafe_code)]

mod address;
mod cache;
mod checksum;
mod client;
mod download;
mod elsewhere;
mod error;
mod fetch;
mod folders;
mod hollow;
mod hub;
mod installed;
mod listing;
mod name;
mod part;
mod preview;
mod progress;
mod pull;
mod quantization;
mod record;
mod remote;
mod repository;
mod select;
mod source;
mod token;

pub use client::Pace;
pub use error::Error;
pub use fetch::fetch;
pub use hub::Hub;
pub use installed::{Installed, Removed};
pub use name::SHORT_NAMES;
pub use preview::Preview;
pub use progress::Progress;
pub use quantization::Quantization;
pub use repository::Repository;
pub use source::Source;
