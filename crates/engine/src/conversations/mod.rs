//! The conversations that a session keeps, in memory and on disk, so that no prompt is read twice.

mod checkpoints;
mod resume;
mod room;

use spillway_ops::SequenceId;

use self::room::Room;
use crate::archive::Archive;
use crate::arena::Demand;
use crate::runner::Memory;
use crate::sequence::Checkpoint;
use crate::vision::Load;
use crate::{Result, TokenId};

pub use room::EXTRA_CHECKPOINTS;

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

pub struct Conversations {
    pub archive: Option<Archive>,
    room: Room,
}

impl Conversations {
    pub fn new(memory: &Memory, archive: Option<Archive>) -> Self {
        Self { archive, room: Room::new(memory.arena()) }
    }

    /// Whether a request of so many tokens, with its images, fits beside those that are being answered.
    pub fn can_admit(&self, memory: &Memory, tokens: usize, images: Load) -> bool {
        self.room.admits(memory, tokens, images)
    }

    /// Gives a prompt a sequence that holds as much of it as memory and the disk can supply. The
    /// prompt must be [admissible](Self::can_admit). Its last token is always left to be read, for
    /// its logits. The sequence is the caller's until it is [released](Self::release). It comes with the
    /// position at which the prompt differs from the closest conversation, if it does.
    pub fn resume(
        &mut self,
        memory: &mut Memory,
        tokens: &[TokenId],
    ) -> Result<(SequenceId, Option<usize>)> {
        memory.files().check()?;
        let wanted = &tokens[..tokens.len() - 1];
        let awaits = |&id: &SequenceId| {
            memory.sequence(id).is_idle() && memory.sequence(id).is_paused_in(tokens)
        };
        if let Some(id) = memory.ids().find(awaits) {
            self.claim(memory, id, tokens.len());
            return Ok((id, None));
        }
        self.drop_idle_chunks(memory);
        let in_memory = memory.sequences().iter().filter_map(|held| held.likeness(tokens)).max();
        let id = self.choose(memory, wanted);
        let sequence = memory.sequence_mut(id);
        sequence.truncate(sequence.common(wanted));
        self.claim(memory, id, tokens.len());
        let on_disk = resume::fill(memory, &self.room, self.archive.as_mut(), id, tokens)
            .inspect_err(|_| {
                memory.sequence_mut(id).truncate(0);
                self.release(memory, id);
            })?;
        let closest = in_memory.max(on_disk);
        Ok((id, closest.filter(|closest| !closest.agrees).map(|closest| closest.common)))
    }

    /// Makes room for a sequence to grow to `positions`. It cannot if other requests need it.
    pub fn claim(&mut self, memory: &mut Memory, id: SequenceId, positions: usize) -> bool {
        memory.sequence_mut(id).claimed = positions;
        self.make_room(memory, |room, memory| room.fits(memory, 0, 0))
    }

    /// The longest prefix of a prompt that needs no reading.
    pub fn known_tokens(&mut self, memory: &Memory, tokens: &[TokenId]) -> usize {
        let (sequences, is_recurrent) = (memory.sequences().iter(), memory.arena().is_recurrent());
        let held = sequences.map(|sequence| sequence.resumable(tokens, is_recurrent));
        let trail = self.archive.as_mut().map(|archive| archive.find(tokens).0);
        held.chain(trail.map(|trail| trail.resumable(0, tokens.len(), is_recurrent)))
            .fold(0, usize::max)
    }

    /// Whether a sequence's paused chunk would fit if idle conversations and checkpoints left.
    pub fn can_resume(&self, memory: &Memory, id: SequenceId) -> bool {
        let mut demand = Demand { borrowed_bytes: room::chunk_bytes(memory), ..memory.demand(1) };
        room::idle(memory).for_each(|idle| demand.positions[idle.0] = 0);
        chunk_fits(memory, id, demand)
    }

    /// Has them leave, as far as it needs.
    pub fn make_room_to_resume(&mut self, memory: &mut Memory, id: SequenceId) {
        self.make_room(memory, |_, memory| chunk_fits(memory, id, memory.demand(1)));
    }

    /// Moves a sequence's paused chunk to the disk, if it has one and the disk will have it.
    pub fn put_chunk_away(&mut self, memory: &mut Memory, id: SequenceId) {
        if let Some(archive) = &mut self.archive
            && archive.save_chunk(memory, id).unwrap_or(false)
        {
            memory.sequence_mut(id).chunk = None;
        }
    }

    /// A paused chunk that stayed in memory waits only for the next prompt.
    pub fn drop_idle_chunks(&self, memory: &mut Memory) {
        for id in memory.ids() {
            let sequence = memory.sequence_mut(id);
            sequence.chunk.take_if(|_| sequence.claimed == 0);
        }
    }

    /// How many checkpoints the next chunk may take.
    pub fn spare_checkpoints(&self, memory: &Memory) -> usize {
        self.room.spare_checkpoints(memory)
    }

    /// [Keeps](Self::keep) the checkpoints that were taken inside a sequence's last chunk.
    pub fn adopt(
        &mut self,
        memory: &mut Memory,
        id: SequenceId,
        taken: Vec<Checkpoint>,
    ) -> Result<()> {
        for checkpoint @ Checkpoint { position, .. } in taken {
            memory.sequence_mut(id).checkpoints.push(checkpoint);
            if self.save(memory, id, position)? {
                memory.sequence_mut(id).checkpoints.clear();
            }
        }
        let most = self.room.most_checkpoints(memory.arena());
        while memory.checkpoints() > most
            && checkpoints::drop_least_missed(memory, &self.room, None)
        {}
        Ok(())
    }

    /// Lets later prompts resume after the first `position` tokens of a sequence: from the disk if
    /// it will have them, and otherwise from memory. Recurrent state has to be at that very position.
    pub fn keep(
        &mut self,
        memory: &mut Memory,
        id: SequenceId,
        position: usize,
        why: Keep,
    ) -> Result<()> {
        let is_due = why == Keep::Branch || position >= memory.sequence(id).archived + ALONG_TOKENS;
        if is_due && self.save(memory, id, position)? {
            memory.sequence_mut(id).checkpoints.clear();
            return Ok(());
        }
        checkpoints::take(memory, &self.room, id, position)
    }

    /// Ends a request. Its conversation stays, idle.
    pub fn release(&self, memory: &mut Memory, id: SequenceId) {
        let sequence = memory.sequence_mut(id);
        (sequence.claimed, sequence.used_at) = (0, self.room.clock);
    }

    /// Frees an idle conversation's memory, after saving its end.
    pub fn retire(&mut self, memory: &mut Memory, id: SequenceId) {
        self.save_end(memory, id);
        memory.sequence_mut(id).truncate(0);
    }

    /// Frees what is missed least until `fits` holds, and says whether it does.
    fn make_room(&mut self, memory: &mut Memory, fits: impl Fn(&Room, &Memory) -> bool) -> bool {
        while !fits(&self.room, memory) {
            let has_spare =
                memory.sequences().iter().any(|sequence| sequence.checkpoints.len() > 1);
            match self.room.least_worth(memory) {
                Some(idle) if !has_spare => self.retire(memory, idle),
                _ if checkpoints::drop_least_missed(memory, &self.room, None) => {}
                _ => return false,
            }
        }
        true
    }

    /// Chooses the sequence for a prompt: that of the conversation which it continues, or else an
    /// empty one, or else the one that has to go.
    fn choose(&mut self, memory: &mut Memory, wanted: &[TokenId]) -> SequenceId {
        self.room.clock += 1;
        let likeness = |&id: &SequenceId| {
            (memory.sequence(id).common(wanted), memory.sequence(id).is_continued_by(wanted))
        };
        let nearest = memory.ids().max_by_key(likeness).expect("there is a sequence");
        let continued = memory.sequence(nearest).is_continued_by(wanted).then_some(nearest);
        if let Some(id) = continued {
            memory.sequence_mut(id).claimed = wanted.len() + 1;
        }
        let new_positions = if continued.is_some() { 0 } else { wanted.len() + 1 };
        while let Some(surplus) = self.surplus(memory, new_positions) {
            if surplus == nearest {
                // What it shares with the prompt need not be lost with the rest.
                self.save_end(memory, surplus);
                return surplus;
            }
            self.retire(memory, surplus);
        }
        continued.or(room::empty(memory)).expect("there are more sequences than requests")
    }

    /// An idle conversation that should leave memory before a request starts, if there is one.
    fn surplus(&mut self, memory: &mut Memory, new_positions: usize) -> Option<SequenceId> {
        let least = self.room.least_worth(memory)?;
        if !self.room.fits(memory, new_positions, 0)
            || new_positions > 0 && room::empty(memory).is_none()
        {
            return Some(least);
        }
        // The last one is the main thread, which stays unless the disk has it.
        let goes = self.room.is_crowded(memory)
            && (room::idle(memory).count() > 1 || self.save_end(memory, least));
        goes.then_some(least)
    }

    /// Writes the end of an idle conversation to the disk, if that saves much reading. Says whether
    /// little would now be lost with its memory. A device's failure is left for the next pass to meet.
    fn save_end(&mut self, memory: &mut Memory, id: SequenceId) -> bool {
        let (sequence, Some(archive)) = (memory.sequence(id), &self.archive) else { return false };
        let end = sequence.len();
        if end < sequence.archived + archive.worthwhile_tokens() {
            return true;
        }
        (sequence.settled || !memory.arena().is_recurrent())
            && self.save(memory, id, end).unwrap_or(false)
    }

    fn save(&mut self, memory: &mut Memory, id: SequenceId, position: usize) -> Result<bool> {
        let Some(archive) = &mut self.archive else { return Ok(false) };
        let saved = archive.save(memory, id, position)?;
        if saved {
            memory.sequence_mut(id).archived = position;
        }
        Ok(saved)
    }
}

fn chunk_fits(memory: &Memory, id: SequenceId, demand: Demand) -> bool {
    let (arena, sequence) = (memory.arena(), memory.sequence(id));
    arena.shares(demand, sequence.positions() - sequence.len()).slots >= arena.costs.minimum_slots
}
