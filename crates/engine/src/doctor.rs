//! What `spillway doctor` and `plan` need of the engine. Unlike the rest of the API, it may change.

pub use spillway_formats::{Encoding, Float};

pub use crate::device::find as device;
pub use crate::estimate::{Cached, Supply, Workload};
pub use crate::machine::Machine;
pub use crate::probe::{Speeds, Timings, WEIGHT_BYTES, folder_disk, fresh_memory};
pub use crate::trial::{Fault, Findings, Probe, Task, Trial, hardware};
