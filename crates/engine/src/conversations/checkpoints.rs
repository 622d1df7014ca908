//! Taking checkpoints, on the disk if it will have them and otherwise in memory, and thinning them.

use std::sync::Arc;

use spillway_ops::SequenceId;
use spillway_store::Region;

use super::Conversations;
use crate::sequence::Checkpoint;
use crate::state::{Part, thinnest};
use crate::{Error, Result};

/// Checkpoints that memory may hold besides one for each answer: a system prompt's and an idle
/// conversation's. Where they come out of the expert cache, they may fill a share of its room.
pub const EXTRA_CHECKPOINTS: usize = 2;
const ROOM_SHARE: u64 = 4;
const MOST_EXTRA_CHECKPOINTS: usize = 16;

/// Along a prompt, checkpoints on the disk are at least so far apart.
const ALONG_TOKENS: usize = 1024;

/// Why a checkpoint is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// The next chunk may be stopped, which would spoil the state.
    Along,
    /// Later prompts are likely to part from this one here.
    Branch,
}

impl Conversations {
    /// Lets later prompts resume after the first `position` tokens of a sequence. Recurrent state
    /// has to be at that very position.
    pub fn keep(&mut self, id: SequenceId, position: usize, why: Keep) -> Result<()> {
        let is_due = why == Keep::Branch || position >= self.sequence(id).archived + ALONG_TOKENS;
        if is_due && self.save(id, position)? {
            self.sequence_mut(id).checkpoints.clear();
            return Ok(());
        }
        let sequence = self.sequence(id);
        let is_held = sequence.checkpoints.last().is_some_and(|last| last.position == position);
        if !self.is_recurrent() || is_held || position == sequence.archived {
            return Ok(());
        }
        // What the plan has no room for must leave the cache as much again.
        let wanted_bytes =
            2 * self.runner.arena.checkpoint_bytes - self.runner.arena.planned_checkpoint_bytes();
        while self.runner.checkpoints() >= self.most_checkpoints()
            || !self.has_room(0, wanted_bytes)
        {
            if !self.drop_checkpoint(Some(id)) {
                return Ok(());
            }
        }
        let mut demand = self.runner.demand(1);
        demand.borrowed_bytes += self.runner.arena.checkpoint_bytes;
        self.runner.reserve(demand, 1)?;
        let mut bytes = Region::new(Part::Recurrent.bytes(&self.runner.arena.model))?;
        let mut rest = &mut bytes[..];
        self.runner.export(id, &Part::Recurrent, |layer| {
            rest.split_off_mut(..layer.len()).expect("sized alike").copy_from_slice(layer);
            Ok::<_, Error>(())
        })?;
        self.sequence_mut(id).checkpoints.push(Checkpoint { position, bytes: Arc::new(bytes) });
        Ok(())
    }

    /// Writes the end of an idle conversation to the disk, if that saves much reading. Says whether
    /// little would now be lost with its memory. A device's failure is left for the next pass to meet.
    pub fn save_end(&mut self, id: SequenceId) -> bool {
        let (sequence, Some(archive)) = (self.sequence(id), &self.archive) else { return false };
        if sequence.len() < sequence.archived + archive.worthwhile_tokens() {
            return true;
        }
        (sequence.settled || !self.is_recurrent()) && self.save(id, sequence.len()).unwrap_or(false)
    }

    /// Drops the checkpoint in memory that is missed least, unless there is none: first those
    /// within conversations, then those after system prompts, then the latest ones. `renewing` is
    /// about to take a later one.
    pub(super) fn drop_checkpoint(&mut self, renewing: Option<SequenceId>) -> bool {
        let candidate = |id: SequenceId| {
            let sequence = self.sequence(id);
            let mut positions: Vec<_> =
                sequence.checkpoints.iter().map(|kept| kept.position).collect();
            positions.first()?;
            positions.extend((renewing == Some(id)).then_some(sequence.len()));
            let (class, index) = match thinnest(&positions, sequence.anchor) {
                Some(index) => (0, index),
                None => (if positions.len() > 1 { 1 } else { 2 }, 0),
            };
            Some(((class, !sequence.is_idle(), self.worth(id)), id, index))
        };
        let least = self.runner.ids().filter_map(candidate).min_by_key(|&(rank, ..)| rank);
        least.map(|(_, id, index)| self.sequence_mut(id).checkpoints.remove(index)).is_some()
    }

    fn save(&mut self, id: SequenceId, position: usize) -> Result<bool> {
        let Some(archive) = &mut self.archive else { return Ok(false) };
        let saved = archive.save(&mut self.runner, id, position)?;
        if saved {
            self.sequence_mut(id).archived = position;
        }
        Ok(saved)
    }

    fn most_checkpoints(&self) -> usize {
        let arena = &self.runner.arena;
        let lent_bytes = arena.lent_bytes(arena.checkpoint_bytes);
        let affordable =
            (self.room_bytes / ROOM_SHARE).checked_div(lent_bytes).unwrap_or(0) as usize;
        arena.parallel + affordable.clamp(EXTRA_CHECKPOINTS, MOST_EXTRA_CHECKPOINTS)
    }
}
