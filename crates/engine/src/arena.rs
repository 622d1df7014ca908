//! The memory that passes divide among conversations, scratch and the expert cache. The cache
//! holds whatever the others are not using, so a long context costs nothing until it fills.

use std::sync::Arc;

use spillway_models::MOST_DRAFTS;
use spillway_ops::{Costs, MOST_SEQUENCES, SequenceId, Shares};
use spillway_store::Region;

use crate::Model;
use crate::governor::Ration;
use crate::options::MOST_HEAD_DRAFTS;
use crate::state::paused_floats;
use crate::vision::Load;

/// The shortest chunk that a plan must be able to prefill at full context. Much shorter, and a
/// prompt would be read no faster than it is decoded.
pub const MINIMUM_CHUNK_TOKENS: usize = 64;

/// Rows of logits that scoring, or a batch, takes at a time.
pub const LOGIT_ROWS: usize = 8;

/// Slots that a chunk leaves for reads in flight, where they take under a quarter of the room.
const PREFILL_SLOTS: usize = 48;

/// Even the smallest budget has room for a checkpoint up to this size, which is enough for every
/// gated delta model. A copy of Gemma's windows is twice that, and is planned where it fits.
const PLANNED_CHECKPOINT_BYTES: u64 = 128 << 20;

/// Conversations that can stay in memory beside those that are being answered.
const IDLE_SEQUENCES: usize = 3;

/// The most conversations in a batch.
pub const MOST_PARALLEL: usize = 16;
const _: () = assert!(MOST_PARALLEL + IDLE_SEQUENCES <= MOST_SEQUENCES);

/// The rows of logits that decoding takes at a time.
pub fn decoded_rows(model: &Model, parallel: usize) -> usize {
    parallel.max(1 + head_drafts(model)).min(LOGIT_ROWS)
}

fn head_drafts(model: &Model) -> usize {
    if model.has_drafts() { MOST_HEAD_DRAFTS } else { 0 }
}

/// The host memory in which a chunk of `tokens` can be paused. The shortest are not worth it.
pub fn paused_bytes(model: &Model, tokens: usize) -> u64 {
    let floats = if tokens > MINIMUM_CHUNK_TOKENS { paused_floats(model, tokens) } else { 0 };
    (4 * floats).next_multiple_of(Region::GRAIN) as u64
}

/// What a pass needs besides its scratch.
#[derive(Clone, Copy)]
pub struct Demand {
    /// The tokens that each sequence holds.
    pub positions: [usize; MOST_SEQUENCES],
    pub logit_rows: usize,
    /// Room to verify so many. A draft head always has the room for its own.
    pub drafts: usize,
    /// Host memory in use for checkpoints and for scored rows.
    pub borrowed_bytes: u64,
}

impl Demand {
    /// One sequence, and one row of logits.
    pub fn alone(positions: usize, borrowed_bytes: u64) -> Self {
        Self {
            positions: Shares::positions_for(1, positions),
            logit_rows: 1,
            drafts: 0,
            borrowed_bytes,
        }
    }
}

#[derive(Clone)]
pub struct Arena {
    pub model: Model,
    pub costs: Costs,
    /// Everything that the device may hold, and what the host may borrow if they share memory.
    pub bytes: u64,
    pub context: usize,
    pub parallel: usize,
    pub experts: usize,
    /// The host memory of one checkpoint.
    pub checkpoint_bytes: u64,
    /// What the cache has to do without, for now.
    pub ration: Arc<Ration>,
}

impl Arena {
    pub fn sequences(&self) -> usize {
        self.parallel + IDLE_SEQUENCES
    }

    /// Whether going back in a sequence needs a checkpoint.
    pub fn is_recurrent(&self) -> bool {
        self.checkpoint_bytes > 0
    }

    /// The room that is kept for a checkpoint beside a full context.
    pub fn planned_checkpoint_bytes(&self) -> u64 {
        let bytes = self.checkpoint_bytes;
        let full_bytes = self.sequence_bytes(self.context) + self.lent_bytes(bytes);
        let is_planned =
            bytes <= PLANNED_CHECKPOINT_BYTES || full_bytes <= self.conversation_bytes();
        if is_planned { bytes } else { 0 }
    }

    /// The shares for a pass of `tokens`, which `demand` already counts.
    pub fn shares(&self, demand: Demand, tokens: usize) -> Shares {
        let bare = self.bare_shares(demand, tokens);
        // Before the first conversation, the cache does not take the room that it will need.
        let first_bytes = if bare.most_positions() == 0 { self.sequence_bytes(1) } else { 0 };
        let used_bytes = self.used_bytes(demand, bare) + first_bytes;
        let slots = self.ration.slots(self.bytes.saturating_sub(used_bytes), &self.costs);
        Shares { slots: slots.min(self.most_slots()), ..bare }
    }

    /// Tells the governor what the pass that is about to run leaves for the cache.
    pub fn announce(&self, demand: Demand, shares: Shares) {
        let used_bytes = self.used_bytes(demand, Shares { slots: 0, ..shares });
        self.ration.set_room(self.bytes.saturating_sub(used_bytes));
    }

    /// How many of the `remaining` tokens the next pass adds to `sequence`, at `most`. Each pass
    /// reads nearly every expert once, so there are as few as possible, and of even lengths.
    pub fn chunk_tokens(
        &self,
        demand: Demand,
        sequence: SequenceId,
        remaining: usize,
        most: usize,
    ) -> usize {
        let most = most.min(self.costs.maximum_tokens);
        if remaining <= MINIMUM_CHUNK_TOKENS.min(most) {
            return remaining;
        }
        let shares = |tokens: usize| {
            let mut grown = demand;
            grown.positions[sequence.0] += tokens;
            grown.borrowed_bytes += paused_bytes(&self.model, tokens);
            self.shares(grown, tokens)
        };
        let all_slots = shares(1).slots;
        let slots = (all_slots / 4).min(PREFILL_SLOTS).max(self.costs.minimum_slots).min(all_slots);
        let fits = |shares: Shares| {
            shares.slots >= slots
                && shares.scratch_floats <= self.costs.maximum_scratch_floats
                && self.ration.affords(shares, &self.costs)
        };
        let (mut longest, mut too_long) = (1, remaining.min(most) + 1);
        while too_long - longest > 1 {
            let middle = longest.midpoint(too_long);
            if fits(shares(middle)) { longest = middle } else { too_long = middle }
        }
        remaining.div_ceil(remaining.div_ceil(longest))
    }

    /// The most drafts that can be verified beside `demand`. No budget has to have room for any.
    pub fn most_drafts(&self, demand: Demand) -> usize {
        let fits = |&drafts: &usize| {
            let bare = self.bare_shares(Demand { drafts, ..demand }, 1);
            let shares = Shares { slots: self.costs.minimum_slots, ..bare };
            self.used_bytes(demand, shares) <= self.bytes
                && shares.scratch_floats <= self.costs.maximum_scratch_floats
        };
        (1..=MOST_DRAFTS).rev().find(fits).unwrap_or(0)
    }

    /// The most that any pass can ask of each share.
    pub fn ceiling(&self) -> Shares {
        let positions = Shares::positions_for(self.sequences(), self.context);
        let demand =
            Demand { positions, logit_rows: LOGIT_ROWS, drafts: MOST_DRAFTS, borrowed_bytes: 0 };
        let affordable = (self.bytes / self.costs.token_bytes.max(1)) as usize;
        let longest = self.bare_shares(demand, self.pass_tokens(affordable));
        let scratch_floats =
            longest.scratch_floats.max(self.model.most_image_load().scratch_floats);
        Shares {
            scratch_floats: scratch_floats.min(self.costs.maximum_scratch_floats),
            slots: self.shares(Demand::alone(1, 0), 1).slots,
            ..longest
        }
    }

    /// The bytes in use besides conversations, in a chunk of `tokens` with `slots`.
    pub fn working_bytes(&self, tokens: usize, slots: usize) -> u64 {
        let demand = Demand { logit_rows: LOGIT_ROWS, ..Demand::alone(0, 0) };
        self.costs
            .device_bytes(Shares { slots, ..self.bare_shares(demand, self.pass_tokens(tokens)) })
    }

    /// The most that conversations can take while passes still run.
    pub fn conversation_bytes(&self) -> u64 {
        self.bytes
            .saturating_sub(self.working_bytes(MINIMUM_CHUNK_TOKENS, self.costs.minimum_slots))
    }

    pub fn sequence_bytes(&self, positions: usize) -> u64 {
        self.costs.sequence_bytes(positions.next_multiple_of(self.costs.position_step))
    }

    /// What the arena loses to so many bytes on the host.
    pub fn lent_bytes(&self, host_bytes: u64) -> u64 {
        if self.costs.card_bytes.is_some() { 0 } else { host_bytes }
    }

    /// Slots beyond one for each expert would never be used.
    pub fn most_slots(&self) -> usize {
        self.experts.max(self.costs.minimum_slots)
    }

    /// What a sequence takes of [`Self::conversation_bytes`] while its images are read.
    pub fn image_bytes(&self, load: Load) -> u64 {
        if load.tokens == 0 {
            return 0;
        }
        let slots = self.costs.minimum_slots;
        let working = |tokens| self.working_bytes(tokens, slots);
        let tower = Shares { slots, ..self.tower_shares(Demand::alone(0, 0), load.scratch_floats) };
        let stages = [
            working(1) + self.lent_bytes(load.decoding_bytes),
            self.costs.device_bytes(tower) + self.lent_bytes(load.tower_bytes),
            working(load.tokens),
        ];
        let peak_bytes = stages.into_iter().fold(0, u64::max) + self.lent_bytes(load.rows_bytes);
        self.sequence_bytes(load.end) + peak_bytes.saturating_sub(working(MINIMUM_CHUNK_TOKENS))
    }

    /// The shares between passes, but with so much scratch memory.
    pub fn tower_shares(&self, demand: Demand, scratch_floats: usize) -> Shares {
        let between = self.shares(demand, 1);
        let scratch_floats = scratch_floats.max(between.scratch_floats);
        let bare = Shares { scratch_floats, slots: 0, ..between };
        let used_bytes = self.costs.device_bytes(bare) + self.lent_bytes(demand.borrowed_bytes);
        let slots = (self.bytes.saturating_sub(used_bytes) / self.costs.slot_bytes) as usize;
        Shares { slots: slots.min(between.slots), ..bare }
    }

    /// The rows of the longest pass that there can be, up to `tokens`.
    fn pass_tokens(&self, tokens: usize) -> usize {
        tokens.min(self.context).min(self.costs.maximum_tokens).max(self.parallel)
    }

    fn bare_shares(&self, demand: Demand, tokens: usize) -> Shares {
        let Costs { position_step, block_tokens, .. } = self.costs;
        // Drafting and verifying then have the same shares, whatever their lengths.
        let (network, rows) =
            (self.model.network(), 1 + demand.drafts.max(head_drafts(&self.model)));
        let log_floats = if rows > 1 { network.log_floats(rows) } else { 0 };
        let verifying = network.scratch_floats(rows, block_tokens, rows.min(LOGIT_ROWS));
        let scratch_floats = network.scratch_floats(tokens, block_tokens, demand.logit_rows);
        Shares {
            positions: demand.positions.map(|positions| positions.next_multiple_of(position_step)),
            tokens: tokens.max(rows),
            scratch_floats: scratch_floats.max(verifying + log_floats),
            slots: 0,
        }
    }

    fn used_bytes(&self, demand: Demand, shares: Shares) -> u64 {
        self.costs.device_bytes(shares) + self.lent_bytes(demand.borrowed_bytes)
    }
}
