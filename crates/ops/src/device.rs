//! A back end before it has loaded anything: what the planner needs to know of it.

use std::sync::Arc;

use spillway_formats::Encoding;
use spillway_store::Files;

use crate::{Backend, Error, Manifest, Remedy, Result};

/// Something that can run models.
pub trait Device {
    /// The back end's name on the command line.
    fn backend(&self) -> &'static str;

    /// The hardware, in words.
    fn description(&self) -> String;

    /// Names everything here that decides the rounding and the layout of saved state. State is
    /// restored only under the name that it was saved with, so a change to either needs a new one.
    fn numerics(&self) -> String;

    /// Says whether keys and values can be kept so. It comes before [`Self::costs`].
    fn set_key_value_bits(&mut self, bits: KeyValueBits) -> bool {
        bits == KeyValueBits::Sixteen
    }

    /// Whether there is a decoder for matrices in `encoding`.
    fn decodes(&self, encoding: Encoding) -> bool;

    /// Refuses a model with a matrix that has no decoder. [`Self::costs`] starts with this.
    fn check_encodings(&self, manifest: &Manifest) -> Result<()> {
        let Some(encoding) = manifest.encodings().find(|&encoding| !self.decodes(encoding)) else {
            return Ok(());
        };
        let backend = self.backend();
        let cause =
            format!("this model has a matrix in {encoding}, which the {backend} back end lacks.");
        let mut remedies = Vec::from_iter((backend != "cpu").then_some(Remedy::Backend("cpu")));
        remedies.push(Remedy::Advice("get another quantization"));
        Err(Error::device(cause, remedies))
    }

    /// What running `manifest` costs here, or why it cannot run.
    fn costs(&self, manifest: &Manifest) -> Result<Costs>;

    /// Lets a card keep so many experts in host memory too, at [`Costs::host_slot_bytes`] each.
    fn set_host_slots(&mut self, _slots: usize) {}

    /// How much of that memory the system will pin, if it has a limit. The rest is copied more slowly.
    fn pinnable_bytes(&self) -> Option<u64> {
        None
    }

    /// Reads the dense weights of a manifest that [`Self::costs`] has accepted, reporting the bytes
    /// of each as it is done. No later [`Backend::reserve`] exceeds `ceiling` in any field; the
    /// fields do not all peak at once, so nothing may be committed for them yet.
    fn load(
        self: Box<Self>,
        manifest: &Manifest,
        files: Arc<Files>,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Box<dyn Backend>>;
}

/// How attention's keys and values are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KeyValueBits {
    /// As `f16`.
    #[default]
    Sixteen,
    /// As bytes, with a scale for each head. This halves their memory, and changes the logits a little.
    Eight,
}

/// How many of a card's misses the CPU computes, where it has the card's arithmetic. The logits are
/// the same with any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CpuShare {
    /// As many as let the CPU and the bus finish together, by their measured rates.
    #[default]
    Auto,
    None,
    Half,
    All,
}

/// The most sequences that have state at one time.
pub const MOST_SEQUENCES: usize = 20;

/// One of the conversations that have state in a back end, below [`MOST_SEQUENCES`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SequenceId(pub usize);

/// How the memory that is not fixed is divided for a pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shares {
    /// Each sequence's positions of keys and values. One with none has no recurrent state either.
    pub positions: [usize; MOST_SEQUENCES],
    /// The most rows that any operation is given.
    pub tokens: usize,
    /// The end of the last [`crate::Rows`].
    pub scratch_floats: usize,
    /// Slots of the expert cache.
    pub slots: usize,
}

impl Shares {
    /// [`Self::positions`] for the first `sequences` alike, and none for the others.
    pub fn positions_for(sequences: usize, positions: usize) -> [usize; MOST_SEQUENCES] {
        std::array::from_fn(|sequence| if sequence < sequences { positions } else { 0 })
    }

    /// The positions of the longest sequence.
    pub fn most_positions(&self) -> usize {
        self.positions.into_iter().fold(0, usize::max)
    }
}

/// Upper bounds on the memory that a back end takes for one model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Costs {
    /// The size of the card, if the device has memory of its own. Then everything but
    /// `host_bytes` counts against the card's budget.
    pub card_bytes: Option<u64>,
    /// The most that a device without memory of its own may use of the host's, if it has a limit.
    pub working_set_bytes: Option<u64>,
    /// Host memory for threads, staging buffers, the driver and the store's tables.
    pub host_bytes: u64,
    /// Device memory that no share changes: the driver's context, small buffers, rounding.
    pub overhead_bytes: u64,
    /// Matrices and vectors.
    pub dense_bytes: u64,
    /// What a sequence takes whatever its length: recurrent state, and rounding.
    pub recurrent_bytes: u64,
    /// Keys and values for one position.
    pub position_bytes: u64,
    /// [`Shares::positions`] are always multiples of this.
    pub position_step: usize,
    /// The back end's own working memory for each of [`Shares::tokens`], besides the scratch floats.
    pub token_bytes: u64,
    /// The mean size of a slot. What the first slots take beyond it is overhead.
    pub slot_bytes: u64,
    /// Host memory for each expert of a second cache, between the card and the disk; zero if the
    /// back end has none.
    pub host_slot_bytes: u64,
    /// The threads that can compute those experts where they lie; zero if the CPU has no share.
    pub cpu_share_threads: usize,
    pub minimum_slots: usize,
    /// The most tokens, and the most scratch floats, that one pass can have.
    pub maximum_tokens: usize,
    pub maximum_scratch_floats: usize,
    /// How many tokens of a long chunk should go through the dense operations at a time.
    pub block_tokens: usize,
}

impl Costs {
    /// Device memory of a sequence that has so many positions reserved.
    pub fn sequence_bytes(&self, positions: usize) -> u64 {
        if positions == 0 {
            0
        } else {
            self.recurrent_bytes + positions as u64 * self.position_bytes
        }
    }

    /// Device memory in use under `shares`.
    pub fn device_bytes(&self, shares: Shares) -> u64 {
        self.overhead_bytes
            + self.dense_bytes
            + shares.positions.map(|positions| self.sequence_bytes(positions)).iter().sum::<u64>()
            + shares.tokens as u64 * self.token_bytes
            + shares.scratch_floats as u64 * 4
            + shares.slots as u64 * self.slot_bytes
    }
}
