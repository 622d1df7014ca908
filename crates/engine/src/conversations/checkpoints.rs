//! Checkpoints in memory: taking them, going back to them, and thinning them.

use std::sync::Arc;

use spillway_ops::SequenceId;
use spillway_store::Region;

use super::room::Room;
use crate::runner::Memory;
use crate::sequence::Checkpoint;
use crate::state::{Part, thinnest};
use crate::{Error, Result};

/// Copies a sequence's recurrent state, which is at `position`, if that is needed and there is room.
pub fn take(memory: &mut Memory, room: &Room, id: SequenceId, position: usize) -> Result<()> {
    let (arena, sequence) = (memory.arena(), memory.sequence(id));
    let is_held = sequence.checkpoints.last().is_some_and(|last| last.position == position);
    if !arena.is_recurrent() || is_held || position == sequence.archived {
        return Ok(());
    }
    // What the plan has no room for must leave the cache as much again.
    let wanted_bytes = 2 * arena.checkpoint_bytes - arena.planned_checkpoint_bytes();
    let most = room.most_checkpoints(arena);
    while memory.checkpoints() >= most || !room.fits(memory, 0, wanted_bytes) {
        if !drop_least_missed(memory, room, Some(id)) {
            return Ok(());
        }
    }
    let mut demand = memory.demand(1);
    demand.borrowed_bytes += memory.arena().checkpoint_bytes;
    memory.reserve(demand, 1)?;
    let mut bytes = Region::new(Part::Recurrent.bytes(&memory.arena().model))?;
    let mut rest = &mut bytes[..];
    memory.export(id, &Part::Recurrent, |layer| {
        rest.split_off_mut(..layer.len()).expect("sized alike").copy_from_slice(layer);
        Ok::<_, Error>(())
    })?;
    memory.sequence_mut(id).checkpoints.push(Checkpoint { position, bytes: Arc::new(bytes) });
    Ok(())
}

pub fn restore(memory: &mut Memory, id: SequenceId, checkpoint: &Checkpoint) -> Result<()> {
    let mut rest = &checkpoint.bytes[..];
    memory.import(id, &Part::Recurrent, 0..0, |layer| {
        layer.copy_from_slice(rest.split_off(..layer.len()).expect("sized alike"));
        Ok(())
    })
}

/// Drops the checkpoint that is missed least, unless there is none: first those within
/// conversations, then those after system prompts, then the latest ones. `renewing` is about to take
/// a later one.
pub fn drop_least_missed(memory: &mut Memory, room: &Room, renewing: Option<SequenceId>) -> bool {
    let candidate = |id: SequenceId| {
        let sequence = memory.sequence(id);
        let mut positions: Vec<_> = sequence.checkpoints.iter().map(|kept| kept.position).collect();
        positions.first()?;
        positions.extend((renewing == Some(id)).then_some(sequence.len()));
        let (class, index) = match thinnest(&positions, sequence.anchor) {
            Some(index) => (0, index),
            None => (if positions.len() > 1 { 1 } else { 2 }, 0),
        };
        Some(((class, !sequence.is_idle(), room.worth(sequence)), id, index))
    };
    let least = memory.ids().filter_map(candidate).min_by_key(|&(rank, ..)| rank);
    least.map(|(_, id, index)| memory.sequence_mut(id).checkpoints.remove(index)).is_some()
}
