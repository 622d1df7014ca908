//! What the back end holds of one conversation.

use std::sync::Arc;

use spillway_store::Region;

use crate::TokenId;
use crate::vision::{Load, Shown};

/// The recurrent state after the first `position` tokens. Keys and values need no copy.
#[derive(Clone)]
pub struct Checkpoint {
    pub position: usize,
    /// Conversations that branch after it share it.
    pub bytes: Arc<Region>,
}

impl Checkpoint {
    /// For filling it, before it is shared.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        Arc::get_mut(&mut self.bytes).expect("it is shared only once it is whole")
    }
}

/// The most checkpoints that are taken inside one chunk.
pub const MOST_CHUNK_CHECKPOINTS: usize = 7;

/// A chunk of a prompt on its way through the layers. Between passes it is *paused*: the layers that
/// are done have its tokens in their state, and the others do not.
pub struct Chunk {
    pub tokens: Vec<TokenId>,
    pub done_layers: usize,
    /// Its activations after those layers. It is empty if the chunk cannot be paused.
    pub rows: Region,
    /// Those inside it, which are filled layer by layer.
    pub checkpoints: Vec<Checkpoint>,
}

impl Chunk {
    pub fn can_pause(&self) -> bool {
        !self.rows.is_empty()
    }

    /// The memory of its activations.
    pub fn rows_bytes(&self) -> u64 {
        self.rows.len().next_multiple_of(Region::GRAIN) as u64
    }
}

/// How like a prompt a saved conversation is. The closer one is the greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Likeness {
    /// The leading tokens that they share.
    pub common: usize,
    /// Whether one of them ends there.
    pub agrees: bool,
}

#[derive(Default)]
pub struct Sequence {
    /// Their keys and values are in the back end.
    pub tokens: Vec<TokenId>,
    /// Whether the recurrent state is that after `tokens`. Going back spoils it, as does a pass
    /// that stops half way.
    pub settled: bool,
    /// By ascending position.
    pub checkpoints: Vec<Checkpoint>,
    /// The positions that a request needs room for, or zero if the sequence is idle.
    pub claimed: usize,
    /// The number of the request that last used it.
    pub used_at: u64,
    /// Where its system prompt and tools end.
    pub anchor: usize,
    /// A prompt that shares so many tokens continues this conversation. Any other is a branch.
    pub turn_start: usize,
    /// So many of its tokens can be restored from the disk.
    pub archived: usize,
    /// What follows `tokens`, and is not yet part of them.
    pub chunk: Option<Chunk>,
    /// Those of its request, with the memory that they need and what it then takes in all.
    pub unread_images: Vec<Shown>,
    pub image_load: Load,
    pub image_bytes: u64,
    /// For a draft head: the decoder's output at its last token, or zeros if that is not known.
    pub output: Vec<f32>,
}

impl Sequence {
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// The positions that it takes, with those of its chunk.
    pub fn positions(&self) -> usize {
        self.len() + self.chunk.as_ref().map_or(0, |chunk| chunk.tokens.len())
    }

    /// Whether it has a paused chunk that a prompt can go on with.
    pub fn is_paused_in(&self, tokens: &[TokenId]) -> bool {
        let rest = self.chunk.as_ref().zip(tokens.strip_prefix(&self.tokens[..]));
        rest.is_some_and(|(chunk, rest)| rest.starts_with(&chunk.tokens))
    }

    pub fn is_idle(&self) -> bool {
        self.claimed == 0
    }

    /// How many leading tokens it shares with `wanted`.
    pub fn common(&self, wanted: &[TokenId]) -> usize {
        common_tokens(&self.tokens, wanted)
    }

    /// `None` if it is empty.
    pub fn likeness(&self, tokens: &[TokenId]) -> Option<Likeness> {
        let common = self.common(tokens);
        let agrees = common == self.len().min(tokens.len());
        (self.len() > 0).then_some(Likeness { common, agrees })
    }

    pub fn is_continued_by(&self, wanted: &[TokenId]) -> bool {
        self.is_idle() && self.common(wanted) >= self.turn_start.min(self.len())
    }

    /// The longest prefix of `wanted` that it can go on from.
    pub fn resumable(&self, wanted: &[TokenId], is_recurrent: bool) -> usize {
        let common = self.common(wanted);
        if !is_recurrent || self.settled && common == self.len() {
            return common;
        }
        let positions = self.checkpoints.iter().map(|checkpoint| checkpoint.position);
        positions.rev().find(|&position| position <= common).unwrap_or(0)
    }

    /// Forgets everything after the first `tokens`.
    pub fn truncate(&mut self, tokens: usize) {
        if tokens < self.len() {
            self.settled = false;
            self.output.fill(0.0);
        }
        self.tokens.truncate(tokens);
        self.chunk = None;
        self.checkpoints.retain(|checkpoint| checkpoint.position <= tokens);
        if self.archived > tokens {
            self.archived = 0;
        }
    }
}

pub fn common_tokens(first: &[TokenId], second: &[TokenId]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}
