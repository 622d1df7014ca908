//! Lets a test see each submission, and fail it as a driver might.

use std::ops::Range;
use std::sync::Arc;

/// What is about to be submitted.
#[derive(Clone, Copy, Debug)]
pub struct Submission {
    /// In multiply-adds of a tiled product.
    pub work: usize,
    /// Its runs of dispatches, and of copies.
    pub runs: usize,
    /// Whether it takes any of the host's bytes to the device.
    pub uploads: bool,
}

/// What becomes of it.
#[derive(Clone, Debug)]
pub enum Fate {
    Run,
    /// These runs never happen, and nothing says so.
    Abandon(Range<usize>),
    LoseDevice,
}

pub type Watcher = Arc<dyn Fn(Submission) -> Fate + Send + Sync>;
