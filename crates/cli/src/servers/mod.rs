//! The user's running servers: how one is found, and whether a command can use it.

mod client;
mod commands;
mod files;
mod offer;
mod progress;
mod record;
mod search;

pub use client::{Client, GLANCE, accepted, random_key};
pub use commands::{Ps, Stop, ps, stop};
pub use offer::{Offer, Resources};
pub use progress::{Progress, requests};
pub use record::{Published, Record};
pub use search::{Found, Unused, find};
