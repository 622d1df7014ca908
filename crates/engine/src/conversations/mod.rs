//! The conversations that a session keeps, in memory and on disk, so that no prompt is read twice.

mod checkpoints;
mod resume;
mod room;

use spillway_ops::SequenceId;

use crate::archive::Archive;
use crate::runner::Runner;
use crate::sequence::Sequence;

pub use checkpoints::{EXTRA_CHECKPOINTS, Keep};

pub struct Conversations {
    pub runner: Runner,
    pub archive: Option<Archive>,
    /// [`crate::arena::Arena::conversation_bytes`].
    room_bytes: u64,
    /// Requests so far.
    clock: u64,
}

impl Conversations {
    pub fn new(runner: Runner, archive: Option<Archive>) -> Self {
        Self { room_bytes: runner.arena.conversation_bytes(), runner, archive, clock: 0 }
    }

    pub fn sequence(&self, id: SequenceId) -> &Sequence {
        &self.runner.sequences[id.0]
    }

    pub fn sequence_mut(&mut self, id: SequenceId) -> &mut Sequence {
        &mut self.runner.sequences[id.0]
    }

    /// Whether going back needs a checkpoint.
    pub fn is_recurrent(&self) -> bool {
        self.runner.arena.checkpoint_bytes > 0
    }
}
