//! The GPU back end, on wgpu. `docs/contributing/gpu.md` describes how it works.

mod abilities;
mod backend;
mod banks;
mod clock;
mod context;
mod decoders;
mod dense;
mod device;
mod driver;
mod experts;
mod footprint;
mod kernels;
mod key_values;
mod machine;
mod mail;
mod platform;
mod receipts;
mod shaders;
mod state;
mod stream;
mod watcher;
mod work;

pub use abilities::Abilities;
pub use device::Gpu;
pub use footprint::Hardware;
pub use platform::quiet_drivers;
pub use watcher::{Fate, Submission};
