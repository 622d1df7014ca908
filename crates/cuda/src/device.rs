//! Finding an NVIDIA card, and loading a model onto it.

use std::sync::Arc;

use spillway_formats::Encoding;
use spillway_ops::{Backend, Costs, Device, Manifest, Result, Shares};
use spillway_scheduler::Loaded;
use spillway_store::Files;

use crate::driver::Card;
use crate::footprint::Footprint;
use crate::kernels::Launcher;
use crate::kernels::code;

/// Raised by any change to the kernels' rounding, or to the layout of saved state.
const NUMERICS_VERSION: u32 = 1;

/// The driver does not tell what its context takes, so this much is allowed for it and the code.
/// An H100's takes about 300 MB.
const CONTEXT_BYTES: usize = 320 << 20;

/// An open card with nothing loaded.
pub struct Cuda {
    card: Arc<Card>,
    host_slots: usize,
}

impl Cuda {
    /// Opens the first card that `CUDA_VISIBLE_DEVICES` leaves.
    pub fn find() -> Result<Self> {
        Ok(Self { card: Card::open()?, host_slots: 0 })
    }
}

impl Device for Cuda {
    fn backend(&self) -> &'static str {
        "cuda"
    }

    fn description(&self) -> String {
        format!("{} through CUDA", self.card.name)
    }

    fn numerics(&self) -> String {
        // The PTX fixes the order of every sum, but matrix units round by generation.
        let (major, minor) = self.card.capability;
        format!("cuda {NUMERICS_VERSION}, sm_{major}{minor}")
    }

    fn decodes(&self, encoding: Encoding) -> bool {
        code::decodes(encoding)
    }

    fn costs(&self, manifest: &Manifest) -> Result<Costs> {
        self.check_encodings(manifest)?;
        let context_bytes = CONTEXT_BYTES + self.card.stack_bytes()?;
        // The context exists already, and a budget includes it.
        let (free_bytes, total_bytes) = self.card.memory_bytes()?;
        Ok(Footprint::new(manifest)?
            .costs(total_bytes.min(free_bytes + context_bytes / 2), context_bytes))
    }

    fn set_host_slots(&mut self, slots: usize) {
        self.host_slots = slots;
    }

    fn load(
        self: Box<Self>,
        manifest: &Manifest,
        files: Arc<Files>,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Box<dyn Backend>> {
        let footprint = Footprint::new(manifest)?;
        let caches = footprint.caches.clone();
        let launcher = Launcher::new(&self.card, manifest, footprint, &files, ceiling, progress)?;
        Loaded::boxed(launcher, (&caches, &files), ceiling, self.host_slots)
    }
}
