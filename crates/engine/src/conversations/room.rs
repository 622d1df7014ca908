//! Which conversations stay in memory. They take it from the expert cache, so an idle one stays
//! only while it is small, or while losing it would mean reading it again.

use spillway_ops::SequenceId;

use crate::arena::Arena;
use crate::runner::Memory;
use crate::sequence::{Chunk, MOST_CHUNK_CHECKPOINTS, Sequence};
use crate::vision::Load;

/// Idle conversations may take one part in so many of the room that they share with the cache.
const IDLE_SHARE: u64 = 4;

/// Checkpoints that memory may hold besides one for each answer: a system prompt's and an idle
/// conversation's. Where they come out of the expert cache, they may fill a share of its room.
pub const EXTRA_CHECKPOINTS: usize = 2;
const CHECKPOINT_SHARE: u64 = 4;
const MOST_EXTRA_CHECKPOINTS: usize = 16;

pub struct Room {
    /// [`Arena::conversation_bytes`].
    bytes: u64,
    /// Requests so far.
    pub clock: u64,
}

impl Room {
    pub fn new(arena: &Arena) -> Self {
        Self { bytes: arena.conversation_bytes(), clock: 0 }
    }

    /// Whether a request would fit if every idle conversation left.
    pub fn admits(&self, memory: &Memory, tokens: usize, images: Load) -> bool {
        let arena = memory.arena();
        let claim =
            |sequence: &Sequence| arena.sequence_bytes(sequence.claimed).max(sequence.image_bytes);
        let new_bytes = arena.sequence_bytes(tokens).max(arena.image_bytes(images));
        let paused_bytes = arena.lent_bytes(chunk_bytes(memory));
        memory.sequences().iter().map(claim).sum::<u64>() + paused_bytes + new_bytes <= self.bytes
    }

    /// Whether there is room for the claims, a new sequence of so many positions, and host bytes.
    pub fn fits(&self, memory: &Memory, new_positions: usize, host_bytes: u64) -> bool {
        let arena = memory.arena();
        let held = |sequence: &Sequence| {
            arena.sequence_bytes(sequence.claimed.max(sequence.len())).max(sequence.image_bytes)
        };
        let device_bytes =
            memory.sequences().iter().map(held).sum::<u64>() + arena.sequence_bytes(new_positions);
        let host_bytes = host_bytes + memory.demand(1).borrowed_bytes;
        device_bytes + arena.lent_bytes(host_bytes) <= self.bytes
    }

    /// Whether idle conversations take more than their share from a cache that could use it.
    pub fn is_crowded(&self, memory: &Memory) -> bool {
        let bytes = |id| memory.arena().sequence_bytes(memory.sequence(id).len());
        idle(memory).map(bytes).sum::<u64>() > self.bytes / IDLE_SHARE
            && !memory.holds_every_expert()
    }

    pub fn most_checkpoints(&self, arena: &Arena) -> usize {
        let lent_bytes = arena.lent_bytes(arena.checkpoint_bytes);
        let affordable =
            (self.bytes / CHECKPOINT_SHARE).checked_div(lent_bytes).unwrap_or(0) as usize;
        arena.parallel + affordable.clamp(EXTRA_CHECKPOINTS, MOST_EXTRA_CHECKPOINTS)
    }

    /// How many checkpoints a chunk may add for as long as it is read. Beside a card they come out
    /// of the host's plan, which has one more than are kept.
    pub fn spare_checkpoints(&self, memory: &Memory) -> usize {
        let arena = memory.arena();
        let most = match arena.costs.card_bytes {
            _ if !arena.is_recurrent() => 0,
            Some(_) => (self.most_checkpoints(arena) + 1).saturating_sub(memory.checkpoints()),
            None => usize::MAX,
        };
        let fits = |&count: &usize| self.fits(memory, 0, count as u64 * arena.checkpoint_bytes);
        (1..=most.min(MOST_CHUNK_CHECKPOINTS)).take_while(fits).count()
    }

    /// What an idle conversation is worth: its length, over its age.
    pub fn worth(&self, sequence: &Sequence) -> u64 {
        sequence.len() as u64 * 1000 / (self.clock - sequence.used_at + 1)
    }

    pub fn least_worth(&self, memory: &Memory) -> Option<SequenceId> {
        idle(memory).min_by_key(|&id| self.worth(memory.sequence(id)))
    }
}

/// The host memory of a running request's paused chunk.
pub fn chunk_bytes(memory: &Memory) -> u64 {
    let bytes = |chunk: &Chunk| {
        chunk.rows_bytes() + chunk.checkpoints.len() as u64 * memory.arena().checkpoint_bytes
    };
    let running = memory.sequences().iter().filter(|sequence| !sequence.is_idle());
    running.filter_map(|sequence| sequence.chunk.as_ref()).map(bytes).sum()
}

/// The conversations that no request is using.
pub fn idle(memory: &Memory) -> impl Iterator<Item = SequenceId> {
    memory.ids().filter(|&id| memory.sequence(id).is_idle() && memory.sequence(id).len() > 0)
}

pub fn empty(memory: &Memory) -> Option<SequenceId> {
    memory.ids().find(|&id| memory.sequence(id).is_idle() && memory.sequence(id).len() == 0)
}
