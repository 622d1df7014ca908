//! Which conversations stay in memory. They take it from the expert cache, so an idle one stays
//! only while it is small, or while losing it would mean reading it again.

use spillway_ops::SequenceId;

use super::Conversations;
use crate::TokenId;
use crate::sequence::Sequence;
use crate::vision::Load;

/// Idle conversations may take one part in so many of the room that they share with the cache.
const IDLE_SHARE: u64 = 4;

impl Conversations {
    /// Whether a request of so many tokens, with its images, fits beside those that are being answered.
    pub fn can_admit(&self, tokens: usize, images: Load) -> bool {
        let arena = &self.runner.arena;
        let claim =
            |sequence: &Sequence| arena.sequence_bytes(sequence.claimed).max(sequence.image_bytes);
        let new_bytes = arena.sequence_bytes(tokens).max(arena.image_bytes(images));
        self.runner.sequences.iter().map(claim).sum::<u64>() + new_bytes <= self.room_bytes
    }

    /// Makes room for a sequence to grow to `positions`. It cannot if other requests need it.
    pub fn claim(&mut self, id: SequenceId, positions: usize) -> bool {
        self.sequence_mut(id).claimed = positions;
        while !self.has_room(0, 0) {
            let has_spare =
                self.runner.sequences.iter().any(|sequence| sequence.checkpoints.len() > 1);
            match self.least_worth() {
                Some(idle) if !has_spare => self.retire(idle),
                _ if self.drop_checkpoint(None) => {}
                _ => return false,
            }
        }
        true
    }

    /// Ends a request. Its conversation stays, idle.
    pub fn release(&mut self, id: SequenceId) {
        self.runner.show(id, &[]);
        let clock = self.clock;
        let sequence = self.sequence_mut(id);
        (sequence.claimed, sequence.used_at) = (0, clock);
    }

    /// Chooses the sequence for a prompt: that of the conversation which it continues, or else an
    /// empty one, or else the one that has to go.
    pub(super) fn choose(&mut self, wanted: &[TokenId]) -> SequenceId {
        self.clock += 1;
        let likeness = |&id: &SequenceId| {
            (self.sequence(id).common(wanted), self.sequence(id).is_continued_by(wanted))
        };
        let nearest = self.runner.ids().max_by_key(likeness).expect("there is a sequence");
        let continued = self.sequence(nearest).is_continued_by(wanted).then_some(nearest);
        if let Some(id) = continued {
            self.sequence_mut(id).claimed = wanted.len() + 1;
        }
        let new_positions = if continued.is_some() { 0 } else { wanted.len() + 1 };
        while let Some(surplus) = self.surplus(new_positions) {
            if surplus == nearest {
                // What it shares with the prompt need not be lost with the rest.
                self.save_end(surplus);
                return surplus;
            }
            self.retire(surplus);
        }
        continued.or(self.empty()).expect("there are more sequences than requests")
    }

    /// Whether there is room for the claims, a new sequence of so many positions, and host bytes.
    pub(super) fn has_room(&self, new_positions: usize, host_bytes: u64) -> bool {
        let arena = &self.runner.arena;
        let held = |sequence: &Sequence| {
            arena.sequence_bytes(sequence.claimed.max(sequence.len())).max(sequence.image_bytes)
        };
        let device_bytes = self.runner.sequences.iter().map(held).sum::<u64>()
            + arena.sequence_bytes(new_positions);
        let host_bytes = host_bytes + self.runner.checkpoints() as u64 * arena.checkpoint_bytes;
        device_bytes + arena.lent_bytes(host_bytes) <= self.room_bytes
    }

    /// What an idle conversation is worth: its length, over its age.
    pub(super) fn worth(&self, id: SequenceId) -> u64 {
        let sequence = self.sequence(id);
        sequence.len() as u64 * 1000 / (self.clock - sequence.used_at + 1)
    }

    /// Frees an idle conversation's memory, after saving its end.
    pub fn retire(&mut self, id: SequenceId) {
        self.save_end(id);
        self.sequence_mut(id).truncate(0);
    }

    /// An idle conversation that should leave memory before a request starts, if there is one.
    fn surplus(&mut self, new_positions: usize) -> Option<SequenceId> {
        let least = self.least_worth()?;
        if !self.has_room(new_positions, 0) || new_positions > 0 && self.empty().is_none() {
            return Some(least);
        }
        let arena = &self.runner.arena;
        let idle_bytes: u64 =
            self.idle().map(|id| arena.sequence_bytes(self.sequence(id).len())).sum();
        let is_crowded = idle_bytes > self.room_bytes / IDLE_SHARE
            && self.runner.shares.slots < arena.most_slots();
        // The last one is the main thread, which stays unless the disk has it.
        (is_crowded && (self.idle().count() > 1 || self.save_end(least))).then_some(least)
    }

    pub fn idle(&self) -> impl Iterator<Item = SequenceId> {
        self.runner.ids().filter(|&id| self.sequence(id).is_idle() && self.sequence(id).len() > 0)
    }

    fn empty(&self) -> Option<SequenceId> {
        self.runner.ids().find(|&id| self.sequence(id).is_idle() && self.sequence(id).len() == 0)
    }

    fn least_worth(&self) -> Option<SequenceId> {
        self.idle().min_by_key(|&id| self.worth(id))
    }
}
