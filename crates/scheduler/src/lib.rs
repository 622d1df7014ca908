//! The expert scheduler: gets a layer's experts to a GPU, and has each run as it arrives.
//!
//! A card has three tiers: its own slots, a second cache in host memory, and the disk. A GPU that
//! shares the host's memory reads the host's slots in place, and so has two. A back end implements
//! [`ExpertDevice`], and the [`Scheduler`] decides what is read, copied and run when.

mod backend;
mod caches;
mod card;
mod device;
mod mail;
mod picks;
mod prefetch;
mod scheduler;
mod split;
mod tiers;
mod waves;

pub use backend::{Loaded, Machine, Place};
pub use caches::Caches;
pub use device::{CpuWave, ExpertDevice, Fence, Job, Mailbox, Prediction, Queue, Wave};
pub use scheduler::{Routed, Scheduler};
