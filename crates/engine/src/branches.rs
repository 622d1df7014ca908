//! Where a prompt leaves checkpoints, and how that shapes its chunks.

use std::cmp::Reverse;

use spillway_ops::SequenceId;

use crate::Prompt;
use crate::arena::paused_bytes;
use crate::runner::Memory;
use crate::vision::{Shown, whole_images};

/// A long message has a checkpoint so many tokens before its end, unless there is one within the
/// slack before that. Another question there then reads under 600 tokens.
const QUESTION_TOKENS: usize = 448;
const QUESTION_SLACK_TOKENS: usize = 64;

/// Checkpoints in the middle of a chunk: how many, and how far apart at least. Large ones are
/// further apart, so that a token writes no more than so many bytes of them.
const MOST_SPACED: usize = 3;
const SPACING_TOKENS: usize = 768;
const SPACED_BYTES_PER_TOKEN: u64 = 128 << 10;

/// The positions at which a prompt leaves checkpoints; zero for none.
#[derive(Clone, Copy, Default)]
pub struct Branches {
    /// After the system prompt and tools.
    pub anchor: usize,
    /// After the last image, which another question need not encode again.
    image: usize,
    /// Before the question that a long message may end with.
    question: usize,
    /// Before the answer, which the next prompt may rewrite.
    pub turn: usize,
    /// Between chunks and within them, up to here.
    pub along: usize,
}

/// A chunk's length, and the checkpoints that are taken inside it.
pub struct Cut {
    pub tokens: usize,
    pub checkpoints: Vec<usize>,
}

impl Branches {
    pub fn of(prompt: &Prompt) -> Self {
        let turn = prompt.stable_tokens.min(prompt.tokens.len().saturating_sub(1));
        let image = prompt.images.last().map_or(0, |last| last.positions.end);
        let question = outside(&prompt.images, turn.saturating_sub(QUESTION_TOKENS));
        Self { anchor: prompt.system_tokens.min(turn), image, question, turn, along: turn }
    }

    /// For a history that no answer follows yet.
    pub fn without_turn(self) -> Self {
        Self { question: 0, turn: 0, ..self }
    }

    /// For a prompt of which so many tokens are held already.
    pub fn resumed_at(self, held: usize) -> Self {
        let slack = self.question.saturating_sub(QUESTION_SLACK_TOKENS)..=self.question;
        let has_one = [held, self.anchor, self.image].iter().any(|other| slack.contains(other));
        Self { question: if has_one { 0 } else { self.question }, ..self }
    }

    pub fn stops(self) -> [usize; 4] {
        [self.anchor, self.image, self.question, self.turn]
    }

    /// The next chunk of a prompt that has `end` tokens, with up to `most` checkpoints. It ends at
    /// the first stop that it has no memory for, since state between passes needs none to be saved.
    pub fn cut(self, memory: &Memory, id: SequenceId, end: usize, most: usize) -> Cut {
        let (held, arena) = (memory.sequence(id).len(), memory.arena());
        let is_ahead = |stop: &usize| arena.is_recurrent() && (held + 1..end).contains(stop);
        let mut stops = Vec::from_iter(self.stops().into_iter().filter(is_ahead));
        stops.sort_unstable();
        stops.dedup();
        let longest = |taken: usize| {
            let end = stops.get(taken).copied().unwrap_or(end);
            Some((chunk_tokens(memory, id, end - held, taken)?, Reverse(taken)))
        };
        let (tokens, _) =
            (0..=most.min(stops.len())).filter_map(longest).max().expect("one without any fits");
        stops.retain(|&stop| stop < held + tokens);
        Cut { tokens, checkpoints: stops }
    }

    /// Adds checkpoints in the middle of a chunk, up to `most` in all. They neither shorten it, nor
    /// take over half of the expert cache.
    pub fn space(self, memory: &Memory, id: SequenceId, cut: &mut Cut, most: usize) {
        let (sequence, arena) = (memory.sequence(id), memory.arena());
        let (start, stops) = (sequence.len(), cut.checkpoints.len());
        let end = if self.question > start { self.question } else { self.along };
        let span = end.saturating_sub(start).min(cut.tokens);
        let spacing =
            SPACING_TOKENS.max((arena.checkpoint_bytes / SPACED_BYTES_PER_TOKEN) as usize);
        let slots = |spaced: usize| {
            let bytes = (stops + spaced) as u64 * arena.checkpoint_bytes;
            memory.chunk_slots(id, cut.tokens, bytes + paused_bytes(&arena.model, cut.tokens))
        };
        let is_free = |&spaced: &usize| {
            chunk_tokens(memory, id, cut.tokens, stops + spaced) == Some(cut.tokens)
                && 2 * slots(spaced) >= slots(0)
        };
        let most = MOST_SPACED.min(most - stops).min((span / spacing).saturating_sub(1));
        let count = (1..=most).rev().find(is_free).unwrap_or(0);
        for number in 1..=count {
            let position = outside(&sequence.unread_images, start + span * number / (count + 1));
            let is_apart = |other: &usize| other.abs_diff(position) >= spacing / 2;
            if is_apart(&start) && cut.checkpoints.iter().all(is_apart) {
                cut.checkpoints.push(position);
            }
        }
        cut.checkpoints.sort_unstable();
    }
}

/// How many of the `remaining` tokens a chunk takes, if it has room for so many checkpoints.
fn chunk_tokens(
    memory: &Memory,
    id: SequenceId,
    remaining: usize,
    checkpoints: usize,
) -> Option<usize> {
    let (arena, sequence, mut demand) = (memory.arena(), memory.sequence(id), memory.demand(1));
    let (held, bytes) = (sequence.len(), checkpoints as u64 * arena.checkpoint_bytes);
    demand.borrowed_bytes += sequence.image_load.rows_bytes + bytes;
    let most = arena.chunk_tokens(demand, id, remaining, usize::MAX);
    let tokens = whole_images(&sequence.unread_images, held..held + most) - held;
    let fits = memory.chunk_slots(id, tokens, bytes) >= arena.costs.minimum_slots;
    (checkpoints == 0 || fits).then_some(tokens)
}

/// A position, or the start of the image that it lies in.
fn outside(images: &[Shown], position: usize) -> usize {
    let within = images.iter().find(|shown| shown.positions.contains(&position));
    within.map_or(position, |shown| shown.positions.start)
}
