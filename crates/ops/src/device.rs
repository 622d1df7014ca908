//! A back end before it has loaded anything: what the planner needs to know of it.

use std::sync::Arc;

use spillway_store::Files;

use crate::{Backend, Manifest, Result};

/// Something that can run models.
pub trait Device {
    /// The back end's name on the command line.
    fn backend(&self) -> &'static str;

    /// The hardware, in words.
    fn description(&self) -> String;

    /// What running `manifest` costs here, or why it cannot run.
    fn costs(&self, manifest: &Manifest) -> Result<Costs>;

    /// Reads the dense weights, reporting the bytes of each as it is done. No later
    /// [`Backend::reserve`] exceeds `ceiling` in any field; the fields do not all peak at once, so
    /// nothing may be committed for them yet.
    fn load(
        self: Box<Self>,
        manifest: &Manifest,
        files: Arc<Files>,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Box<dyn Backend>>;
}

/// How the memory that is not fixed is divided for a pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shares {
    /// Positions of keys and values.
    pub positions: usize,
    /// The most rows that any operation is given.
    pub tokens: usize,
    /// The end of the last [`crate::Rows`].
    pub scratch_floats: usize,
    /// Slots of the expert cache.
    pub slots: usize,
}

/// Upper bounds on the memory that a back end takes for one model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Costs {
    /// The size of the card, if the device has memory of its own. Then everything but
    /// `host_bytes` counts against the card's budget.
    pub card_bytes: Option<u64>,
    /// Host memory for threads, staging buffers, the driver and the store's tables.
    pub host_bytes: u64,
    /// Device memory that no share changes: the driver's context, small buffers, rounding.
    pub overhead_bytes: u64,
    /// Matrices and vectors.
    pub dense_bytes: u64,
    /// State whose size does not depend on the context.
    pub recurrent_bytes: u64,
    /// Keys and values for one position.
    pub position_bytes: u64,
    /// [`Shares::positions`] is always a multiple of this.
    pub position_step: usize,
    /// The back end's own working memory for each of [`Shares::tokens`], besides the scratch floats.
    pub token_bytes: u64,
    pub slot_bytes: u64,
    pub minimum_slots: usize,
    /// The most tokens, and the most scratch floats, that one pass can have.
    pub maximum_tokens: usize,
    pub maximum_scratch_floats: usize,
    /// How many tokens of a long chunk should go through the dense operations at a time.
    pub block_tokens: usize,
}

impl Costs {
    /// Device memory in use under `shares`.
    pub fn device_bytes(&self, shares: Shares) -> u64 {
        self.overhead_bytes
            + self.dense_bytes
            + self.recurrent_bytes
            + shares.positions as u64 * self.position_bytes
            + shares.tokens as u64 * self.token_bytes
            + shares.scratch_floats as u64 * 4
            + shares.slots as u64 * self.slot_bytes
    }
}
