//! Filling a sequence with as much of a prompt as memory and the disk can supply.

use spillway_ops::SequenceId;

use super::checkpoints;
use super::room::Room;
use crate::archive::{Archive, Trail};
use crate::runner::Memory;
use crate::sequence::Likeness;
use crate::state::{Part, pieces};
use crate::{Result, TokenId};

/// So few tokens are read sooner than the disk is searched for them.
const UNSOUGHT_TOKENS: usize = 4;

/// Takes up the longest prefix that can be had. A damaged file only makes that shorter. Says how
/// like the prompt the disk's closest conversation is, if it looked there.
pub fn fill(
    memory: &mut Memory,
    room: &Room,
    archive: Option<&mut Archive>,
    id: SequenceId,
    tokens: &[TokenId],
) -> Result<Option<Likeness>> {
    let wanted = &tokens[..tokens.len() - 1];
    let is_sought = wanted.len() - best_in_memory(memory, id, wanted).1 > UNSOUGHT_TOKENS;
    let mut likeness = None;
    if let Some(archive) = archive.filter(|_| is_sought) {
        let mut trail;
        (trail, likeness) = archive.find(tokens);
        if resume_chunk(memory, room, (archive, &mut trail), id, tokens)?
            || fill_from_disk(memory, (archive, &mut trail), id, tokens)?
        {
            return Ok(likeness);
        }
    }
    let (source, position) = best_in_memory(memory, id, wanted);
    fill_from_memory(memory, id, &wanted[..position], source).map(|()| likeness)
}

/// Says whether the disk had a paused chunk that starts where all else ends.
fn resume_chunk(
    memory: &mut Memory,
    room: &Room,
    (archive, trail): (&mut Archive, &mut Trail),
    id: SequenceId,
    tokens: &[TokenId],
) -> Result<bool> {
    let Some(start) = trail.chunk.as_ref().map(|chunk| chunk.positions.start) else {
        return Ok(false);
    };
    let wanted = &tokens[..tokens.len() - 1];
    let (nearest, common) = best(memory, id, |other| memory.sequence(other).common(wanted));
    let saved = trail.resumable(common, wanted.len(), memory.arena().is_recurrent());
    if trail.reach(common) < start || saved.max(best_in_memory(memory, id, wanted).1) > start {
        return Ok(false);
    }
    copy_key_values(memory, nearest, id, &tokens[..start], common.min(start))?;
    archive.load_chunk(memory, id, tokens, trail, room.spare_checkpoints(memory))
}

/// Says whether sound files had more than memory has.
fn fill_from_disk(
    memory: &mut Memory,
    (archive, trail): (&mut Archive, &mut Trail),
    id: SequenceId,
    tokens: &[TokenId],
) -> Result<bool> {
    let wanted = &tokens[..tokens.len() - 1];
    // A file that is not sound leaves the trail.
    loop {
        let (nearest, common) = best(memory, id, |other| memory.sequence(other).common(wanted));
        let saved = trail.resumable(common, wanted.len(), memory.arena().is_recurrent());
        if saved <= best_in_memory(memory, id, wanted).1 {
            return Ok(false);
        }
        copy_key_values(memory, nearest, id, &wanted[..saved], common.min(saved))?;
        memory.sequence_mut(id).settled = false;
        if archive.load(memory, id, tokens, saved, trail)? {
            let sequence = memory.sequence_mut(id);
            (sequence.settled, sequence.archived) = (true, saved);
            return Ok(true);
        }
    }
}

fn fill_from_memory(
    memory: &mut Memory,
    id: SequenceId,
    prefix: &[TokenId],
    source: SequenceId,
) -> Result<()> {
    let position = prefix.len();
    copy_key_values(memory, source, id, prefix, position)?;
    if source != id {
        let shared =
            memory.sequence(source).checkpoints.iter().filter(|kept| kept.position <= position);
        memory.sequence_mut(id).checkpoints = shared.cloned().collect();
    }
    let sequence = memory.sequence(id);
    if !memory.arena().is_recurrent() || position == 0 || sequence.settled {
        return Ok(());
    }
    match sequence.checkpoints.last().filter(|last| last.position == position).cloned() {
        None => memory.copy(source, id, &Part::Recurrent)?,
        Some(checkpoint) => checkpoints::restore(memory, id, &checkpoint)?,
    }
    memory.sequence_mut(id).settled = true;
    Ok(())
}

fn best_in_memory(memory: &Memory, id: SequenceId, wanted: &[TokenId]) -> (SequenceId, usize) {
    best(memory, id, |other| {
        memory.sequence(other).resumable(wanted, memory.arena().is_recurrent())
    })
}

/// The sequence with the most `tokens`, and those. In a tie it is `own`, which needs no copy.
fn best(
    memory: &Memory,
    own: SequenceId,
    tokens: impl Fn(SequenceId) -> usize,
) -> (SequenceId, usize) {
    let all = memory.ids().map(|id| (id, tokens(id)));
    all.max_by_key(|&(id, tokens)| (tokens, id == own)).expect("there is a sequence")
}

/// Reserves room for `prefix`, and fills its first `count` positions.
fn copy_key_values(
    memory: &mut Memory,
    from: SequenceId,
    to: SequenceId,
    prefix: &[TokenId],
    count: usize,
) -> Result<()> {
    memory.sequence_mut(to).truncate(count);
    let held = memory.sequence(to).len();
    let mut demand = memory.demand(1);
    demand.positions[to.0] = prefix.len() + 1;
    memory.reserve(demand, 1)?;
    for piece in pieces(held..count, 0) {
        memory.copy(from, to, &Part::KeyValues(piece))?;
    }
    let sequence = memory.sequence_mut(to);
    sequence.tokens.extend(&prefix[held..count]);
    sequence.settled &= held == count;
    Ok(())
}
