//! Finding an NVIDIA card, and loading a model onto it.

use std::sync::Arc;

use spillway_formats::Encoding;
use spillway_ops::{Backend, Costs, Device, KeyValueBits, Manifest, Result, Shares};
use spillway_scheduler::Loaded;
use spillway_store::Files;

use crate::driver::Card;
use crate::footprint::Footprint;
use crate::kernels::Launcher;
use crate::kernels::code::{self, Code};

/// Raised by any change to the kernels' rounding, or to the layout of saved state.
const NUMERICS_VERSION: u32 = 1;

/// The driver does not tell what its context takes, so this much is allowed for it and the code.
/// An H100's takes about 300 MB.
const CONTEXT_BYTES: usize = 320 << 20;

/// An open card with nothing loaded.
pub struct Cuda {
    card: Arc<Card>,
    host_slots: usize,
    matrix_units: bool,
    bits: KeyValueBits,
}

impl Cuda {
    /// Opens the first card that `CUDA_VISIBLE_DEVICES` leaves.
    pub fn find() -> Result<Self> {
        let card = Card::open()?;
        Ok(Self {
            matrix_units: card.has_matrix_units,
            card,
            host_slots: 0,
            bits: KeyValueBits::Sixteen,
        })
    }

    /// Multiplies quantized weights as a GeForce 16 card does. The results are the same.
    pub fn without_matrix_units(self) -> Self {
        Self { matrix_units: false, ..self }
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
        let bits = if self.bits == KeyValueBits::Eight { ", 8-bit KV cache" } else { "" };
        format!("cuda {NUMERICS_VERSION}, sm_{major}{minor}{bits}")
    }

    fn set_key_value_bits(&mut self, bits: KeyValueBits) -> bool {
        self.bits = bits;
        true
    }

    fn decodes(&self, encoding: Encoding) -> bool {
        code::decodes(encoding)
    }

    fn costs(&self, manifest: &Manifest) -> Result<Costs> {
        self.check_encodings(manifest)?;
        let context_bytes = CONTEXT_BYTES + self.card.stack_bytes()?;
        // The context exists already, and a budget includes it.
        let (free_bytes, total_bytes) = self.card.memory_bytes()?;
        Ok(Footprint::new(manifest, self.bits)?
            .costs(total_bytes.min(free_bytes + context_bytes / 2), context_bytes))
    }

    fn set_host_slots(&mut self, slots: usize) {
        self.host_slots = slots;
    }

    fn pinnable_bytes(&self) -> Option<u64> {
        self.card.budgets.pinnable_bytes()
    }

    fn load(
        self: Box<Self>,
        manifest: &Manifest,
        files: Arc<Files>,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Box<dyn Backend>> {
        let footprint = Footprint::new(manifest, self.bits)?;
        let caches = footprint.caches.clone();
        let code = Code::load(&self.card, manifest, self.matrix_units)?;
        let launcher =
            Launcher::new(&self.card, code, manifest, footprint, &files, ceiling, progress)?;
        Loaded::boxed(launcher, (&caches, &files), ceiling, self.host_slots)
    }
}
