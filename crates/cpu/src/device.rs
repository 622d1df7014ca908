//! The processor as a [`Device`]: its instruction set, and what a model costs on it.

use std::fmt;
use std::sync::Arc;

use spillway_formats::Encoding;
use spillway_ops::{Backend, Costs, Device, Error, KeyValueBits, Manifest, Remedy, Result, Shares};
use spillway_store::{Files, Region, Slots, Store};

use crate::backend::CpuBackend;
use crate::correction::Correction;
use crate::kernels::attention::SPAN;
use crate::kernels::probe;
use crate::kernels::quantize::Grain;
use crate::kernels::simd::{self, Isa};
use crate::pool::STACK_BYTES;
use crate::projection::BLOCK_TOKENS;
use crate::routing::Routing;
use crate::sizes::Sizes;
use crate::weights::Dense;

/// At this length every expert already has hundreds of tokens, and its read is hidden.
const MAXIMUM_TOKENS: usize = 8192;

/// Weights, scratch, workspace and slots.
const REGIONS: usize = 4;

/// Raised whenever a kernel's rounding or the layout of saved state changes.
const NUMERICS_VERSION: u32 = 1;

/// The kernels that a processor can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    Avx512Vnni,
    AvxVnni,
    Avx2,
    NeonI8mm,
    Neon,
}

impl InstructionSet {
    /// The fastest first.
    pub const ALL: [Self; 5] =
        [Self::Avx512Vnni, Self::AvxVnni, Self::Avx2, Self::NeonI8mm, Self::Neon];

    /// The set that this one extends, or itself. Both give the same bits.
    fn base(self) -> Self {
        match self {
            Self::AvxVnni => Self::Avx2,
            Self::NeonI8mm => Self::Neon,
            other => other,
        }
    }

    pub(crate) fn is_extension(self) -> bool {
        self != self.base()
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Avx512Vnni => "AVX-512 VNNI",
            Self::AvxVnni => "AVX-VNNI",
            Self::Avx2 => "AVX2",
            Self::NeonI8mm => "NEON with i8mm",
            Self::Neon => "NEON",
        })
    }
}

type Load =
    fn(&Cpu, &Manifest, Arc<Files>, Shares, &mut dyn FnMut(usize)) -> Result<Box<dyn Backend>>;

/// The entries to the code for one instruction set.
pub(crate) struct Kernels {
    load: Load,
    pub multiply: fn(InstructionSet, usize) -> usize,
}

/// The processor, with a number of threads.
pub struct Cpu {
    pub(crate) instruction_set: InstructionSet,
    pub(crate) kernels: Kernels,
    pub(crate) threads: usize,
    pub(crate) bits: KeyValueBits,
}

impl Cpu {
    /// With the fastest kernels that this processor can run.
    pub fn new(threads: usize) -> Result<Self> {
        InstructionSet::ALL.into_iter().find_map(|set| Self::with(set, threads)).ok_or_else(|| {
            let text = "this processor has neither AVX2 nor NEON dot products.";
            Error::device(text, [Remedy::Backend("gpu")])
        })
    }

    /// `None` if this processor lacks the instructions.
    pub fn with(instruction_set: InstructionSet, threads: usize) -> Option<Self> {
        fn kernels<S: Isa>(set: InstructionSet) -> Option<Kernels> {
            let multiply = |set: InstructionSet, rounds| {
                S::detect(set.is_extension()).map_or(0, |isa| probe::multiply(isa, rounds))
            };
            S::detect(set.is_extension()).map(|_| Kernels { load: CpuBackend::<S>::load, multiply })
        }
        let kernels = match instruction_set.base() {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Vnni => kernels::<simd::Avx512>(instruction_set),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => kernels::<simd::Avx2>(instruction_set),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => kernels::<simd::Neon>(instruction_set),
            _ => None,
        }?;
        Some(Self {
            instruction_set,
            kernels,
            threads: threads.max(1),
            bits: KeyValueBits::Sixteen,
        })
    }
}

impl Device for Cpu {
    fn backend(&self) -> &'static str {
        "cpu"
    }

    fn description(&self) -> String {
        let plural = if self.threads == 1 { "" } else { "s" };
        format!("{} thread{plural}, {}", self.threads, self.instruction_set)
    }

    fn numerics(&self) -> String {
        // The system's own library computes some exponentials and sines.
        let (set, system) = (self.instruction_set.base(), std::env::consts::OS);
        format!("cpu {NUMERICS_VERSION}, {set}, {system}, {:?}", self.bits)
    }

    fn set_key_value_bits(&mut self, bits: KeyValueBits) -> bool {
        self.bits = bits;
        true
    }

    fn decodes(&self, encoding: Encoding) -> bool {
        encoding.is_float() || Grain::of(encoding).is_some()
    }

    fn costs(&self, manifest: &Manifest) -> Result<Costs> {
        self.check_encodings(manifest)?;
        let (sizes, layout) = (Sizes::of(manifest, self.bits), manifest.layout());
        let slots = Slots::for_reads(&layout, sizes.picks_per_token);
        let routing_bytes = MAXIMUM_TOKENS * sizes.picks_per_token * Routing::BYTES_PER_PICK;
        let staging_bytes = manifest.vectors.iter().map(|vector| vector.stored_bytes()).max();
        let correction_bytes = layout.experts() * Correction::BYTES_PER_EXPERT;
        let host_bytes = self.threads * STACK_BYTES
            + routing_bytes
            + correction_bytes
            + staging_bytes.unwrap_or(0)
            + manifest.gathering_bytes();
        Ok(Costs {
            card_bytes: None,
            working_set_bytes: None,
            host_bytes: host_bytes as u64 + Store::overhead_bytes(&layout),
            overhead_bytes: (REGIONS * Region::GRAIN + sizes.workspace_bytes + slots.excess_bytes())
                as u64,
            dense_bytes: Dense::bytes(manifest) as u64,
            recurrent_bytes: (sizes.recurrent_bytes + Region::GRAIN) as u64,
            position_bytes: (2 * sizes.span_words / SPAN) as u64,
            position_step: SPAN,
            token_bytes: sizes.workspace_bytes_per_token as u64,
            slot_bytes: slots.mean_bytes() as u64,
            host_slot_bytes: 0,
            cpu_share_threads: 0,
            // One layer's picks can all be in flight at once.
            minimum_slots: sizes.picks_per_token,
            maximum_tokens: MAXIMUM_TOKENS,
            maximum_scratch_floats: usize::MAX,
            block_tokens: BLOCK_TOKENS,
        })
    }

    fn load(
        self: Box<Self>,
        manifest: &Manifest,
        files: Arc<Files>,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Box<dyn Backend>> {
        (self.kernels.load)(&self, manifest, files, ceiling, progress)
    }
}
