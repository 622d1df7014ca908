//! Finding an NVIDIA card, and loading a model onto it.

use std::sync::Arc;

use spillway_formats::Encoding;
use spillway_ops::{Backend, Costs, CpuShare, Device, KeyValueBits, Manifest, Result, Shares};
use spillway_scheduler::Loaded;
use spillway_store::Files;
use spillway_twin::{Processor, Twin};

use crate::driver::Card;
use crate::footprint::Footprint;
use crate::kernels::Launcher;
use crate::kernels::code::{self, Code};
use crate::kernels::share::Pacer;
use crate::share::Share;

/// Raised by any change to the kernels' rounding, or to the layout of saved state.
const NUMERICS_VERSION: u32 = 2;

/// The driver does not tell what its context takes, so this much is allowed for it and the code.
/// An H100's takes about 300 MB.
const CONTEXT_BYTES: usize = 320 << 20;

/// An open card with nothing loaded.
pub struct Cuda {
    card: Arc<Card>,
    host_slots: usize,
    matrix_units: bool,
    bits: KeyValueBits,
    helper: Option<(Processor, CpuShare)>,
    bus_bytes_per_second: Option<u64>,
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
            helper: None,
            bus_bytes_per_second: None,
        })
    }

    /// Multiplies quantized weights as a GeForce 16 card does. The results are the same.
    pub fn without_matrix_units(self) -> Self {
        Self { matrix_units: false, ..self }
    }

    /// Gives a processor, if there is one, a share of the misses. The results are the same.
    pub fn helped_by(self, processor: Option<Processor>, share: CpuShare) -> Self {
        Self { helper: processor.zip((share != CpuShare::None).then_some(share)), ..self }
    }

    /// Copies experts to the card no faster than this, if it is given. It must not be zero.
    pub fn paced(self, bus_bytes_per_second: Option<u64>) -> Self {
        Self { bus_bytes_per_second, ..self }
    }

    fn helper(&self, manifest: &Manifest) -> Option<(Processor, CpuShare)> {
        self.helper.filter(|_| Twin::mixtures(manifest).next().is_some())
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
        let mut costs = Footprint::new(manifest, self.bits)?
            .costs(total_bytes.min(free_bytes + context_bytes / 2), context_bytes);
        if let Some((processor, _)) = self.helper(manifest) {
            costs.host_bytes += Share::bytes(processor, manifest) as u64;
            costs.cpu_share_threads = processor.threads;
        }
        Ok(costs)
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
        let pacer = self.bus_bytes_per_second.map(|rate| Pacer::new(&self.card, &code, rate));
        let mut launcher =
            Launcher::new(&self.card, code, manifest, footprint, &files, ceiling, progress)?;
        launcher.experts.pacer = pacer.transpose()?;
        // Without a second cache, no miss lies in the host's memory.
        let helper =
            self.helper(manifest).filter(|it| self.host_slots > 0 || it.1 != CpuShare::Auto);
        let share =
            helper.map(|helper| Share::new(&self.card, helper, (manifest, &files), ceiling));
        launcher.share = share.transpose()?;
        Loaded::boxed(launcher, (&caches, &files), ceiling, self.host_slots)
    }
}
