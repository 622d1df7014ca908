//! The memory that passes divide among keys and values, scratch and the expert cache. The cache
//! holds whatever the others are not using, so a long context costs nothing until it fills.

use spillway_ops::{Costs, Shares};

use crate::Model;

/// The shortest chunk that a plan must be able to prefill at full context. Much shorter, and a
/// prompt would be read no faster than it is decoded.
pub const MINIMUM_CHUNK_TOKENS: usize = 64;

/// Rows of logits that scoring takes at a time.
pub const SCORED_ROWS: usize = 8;

/// Slots that a chunk leaves for reads in flight, where they take under a quarter of the room.
const PREFILL_SLOTS: usize = 48;

/// What a pass needs besides its tokens.
#[derive(Clone, Copy)]
pub struct Demand {
    /// The position of its first token.
    pub position: usize,
    pub logit_rows: usize,
    /// Host memory in use for a checkpoint and for scored rows.
    pub borrowed_bytes: u64,
}

#[derive(Clone)]
pub struct Arena {
    pub model: Model,
    pub costs: Costs,
    /// Everything that the device may hold, and what the host may borrow if they share memory.
    pub bytes: u64,
    pub context: usize,
    pub experts: usize,
}

impl Arena {
    /// The shares for a pass of `tokens`.
    pub fn shares(&self, demand: Demand, tokens: usize) -> Shares {
        let bare = self.bare_shares(demand, tokens);
        let slots =
            self.bytes.saturating_sub(self.used_bytes(demand, bare)) / self.costs.slot_bytes;
        Shares { slots: (slots as usize).min(self.most_slots()), ..bare }
    }

    /// How many of the `remaining` tokens the next pass takes. Each pass reads nearly every expert
    /// once, so there are as few as possible, and of even lengths.
    pub fn chunk_tokens(&self, demand: Demand, remaining: usize) -> usize {
        if remaining <= MINIMUM_CHUNK_TOKENS.min(self.costs.maximum_tokens) {
            return remaining;
        }
        let all_slots = self.shares(demand, 1).slots;
        let slots = (all_slots / 4).min(PREFILL_SLOTS).max(self.costs.minimum_slots).min(all_slots);
        let fits = |tokens: usize| {
            let shares = self.shares(demand, tokens);
            shares.slots >= slots && shares.scratch_floats <= self.costs.maximum_scratch_floats
        };
        let (mut longest, mut too_long) = (1, remaining.min(self.costs.maximum_tokens) + 1);
        while too_long - longest > 1 {
            let middle = longest.midpoint(too_long);
            if fits(middle) { longest = middle } else { too_long = middle }
        }
        remaining.div_ceil(remaining.div_ceil(longest))
    }

    /// The most that any pass can ask of each share.
    pub fn ceiling(&self) -> Shares {
        let demand = Demand { position: 0, logit_rows: SCORED_ROWS, borrowed_bytes: 0 };
        let affordable = (self.bytes / self.costs.token_bytes.max(1)) as usize;
        let longest =
            self.bare_shares(demand, self.context.min(self.costs.maximum_tokens).min(affordable));
        Shares {
            positions: Shares::positions_for(
                1,
                self.context.next_multiple_of(self.costs.position_step),
            ),
            tokens: longest.tokens,
            scratch_floats: longest.scratch_floats.min(self.costs.maximum_scratch_floats),
            slots: self.shares(Demand { logit_rows: 1, ..demand }, 1).slots,
        }
    }

    /// The bytes in use at the very end of the context, in a chunk of `tokens`, with `slots`.
    pub fn bytes_at_full_context(&self, tokens: usize, slots: usize, borrowed_bytes: u64) -> u64 {
        let tokens = tokens.min(self.context).min(self.costs.maximum_tokens);
        let demand =
            Demand { position: self.context - tokens, logit_rows: SCORED_ROWS, borrowed_bytes };
        self.used_bytes(demand, Shares { slots, ..self.bare_shares(demand, tokens) })
    }

    /// Slots beyond one for each expert would never be used.
    pub fn most_slots(&self) -> usize {
        self.experts.max(self.costs.minimum_slots)
    }

    fn bare_shares(&self, demand: Demand, tokens: usize) -> Shares {
        let network = self.model.network();
        Shares {
            positions: Shares::positions_for(
                1,
                (demand.position + tokens).next_multiple_of(self.costs.position_step),
            ),
            tokens,
            scratch_floats: network.scratch_floats(
                tokens,
                self.costs.block_tokens,
                demand.logit_rows,
            ),
            slots: 0,
        }
    }

    fn used_bytes(&self, demand: Demand, shares: Shares) -> u64 {
        let borrowed_bytes =
            if self.costs.card_bytes.is_some() { 0 } else { demand.borrowed_bytes };
        self.costs.device_bytes(shares) + borrowed_bytes
    }
}
