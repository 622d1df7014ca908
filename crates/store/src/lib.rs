//! The expert cache. It knows extents and bytes, not tensors.
//!
//! An [`Index`] says which expert is in which slot, and which goes next. A reader brings experts
//! from the disk to host memory. A [`Store`] is both, with slots in host memory: a back end tells it
//! which experts a layer picked, then takes a [`Lease`] on each, the cached ones at once and the
//! others as their reads land. A card's cache is an index alone.

#[cfg(target_os = "linux")]
mod aio;
mod disks;
mod error;
mod eviction;
mod file_set;
mod files;
mod index;
mod lanes;
mod layout;
mod lease;
mod order;
pub mod pages;
mod platform;
mod queue;
mod reader;
mod region;
mod replay;
mod slots;
mod store;
mod table;
mod trace;

pub use error::{Error, Result};
pub use file_set::{Access, FileSet};
pub use files::{ALIGNMENT, Files, MOST_COPIES};
pub use index::{Counters, Index};
pub use layout::{ExpertId, Layout, PARTS};
pub use lease::Lease;
pub use region::Region;
pub use replay::Policy;
pub use slots::{SlotId, Slots};
pub use store::Store;
pub use table::Table;
pub use trace::Trace;
