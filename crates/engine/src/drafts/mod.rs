//! Decoding one answer by itself. Its next few tokens are guessed, from the context or by the model's
//! draft head, and one pass then gives the logits after each. An answer takes those logits for as
//! long as it draws what was guessed, so drafts change its speed and nothing else.

mod length;
mod lookup;
mod vocabulary;

use std::time::{Duration, Instant};

use spillway_models::{MOST_DRAFTS, Run};
use spillway_ops::SequenceId;

use self::length::{Guesses, Length};
use self::lookup::Match;
use crate::arena::Demand;
use crate::options::MOST_HEAD_DRAFTS;
use crate::runner::{Memory, Runner};
use crate::{Drafts, Result, TokenId};

/// A match of so many tokens that goes on is a copy, which tends to resume nearby after a change.
const COPY_TOKENS: usize = 8;

/// Dividing the memory anew takes time, so drafts from the context keep theirs for so many steps.
const STEPS_WITH_ROOM: u32 = 256;

/// What decides an answer's tokens.
pub trait Drawer {
    /// The token that it would most likely draw at `position`, if the logits were these.
    fn guess(&mut self, logits: &mut [f32], position: usize) -> TokenId;

    /// How many of the highest logits the next draw needs. The others may be minus infinity.
    fn needed_logits(&self) -> usize;

    /// Draws the next token. `None` if the answer goes no further.
    fn draw(&mut self, logits: &mut [f32]) -> Option<TokenId>;

    /// The most tokens that it may yet draw.
    fn remaining(&self) -> usize;
}

/// What drafting has come to so far.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub drafted: u64,
    pub accepted: u64,
    /// In making them.
    pub time: Duration,
}

/// A step that is about to be taken.
pub struct Step {
    sequence: SequenceId,
    /// The token to read, and then the context's guesses as far as there are any.
    tokens: [TokenId; 1 + MOST_DRAFTS],
    found: Option<Match>,
    guesses: Guesses,
    /// How many drafts the memory has room for.
    room: usize,
    start: Instant,
}

impl Step {
    pub fn tokens(&self) -> usize {
        1 + self.guesses.drafts()
    }
}

pub struct Drafting {
    pub wanted: Drafts,
    length: Length,
    /// Where the last copy was reading.
    source: usize,
    steps_with_room: u32,
}

impl Drafting {
    pub fn new(wanted: Drafts) -> Self {
        Self { wanted, length: Length::default(), source: usize::MAX, steps_with_room: 0 }
    }

    /// Decides which drafts follow `token`. The plan has room for the head's in the whole context.
    pub fn step(
        &self,
        memory: &Memory,
        (sequence, token): (SequenceId, TokenId),
        drawer: &dyn Drawer,
    ) -> Step {
        let (start, arena) = (Instant::now(), memory.arena());
        let held = &memory.sequence(sequence).tokens;
        let most = (arena.context - held.len() - 1).min(arena.costs.block_tokens - 1);
        let mut tokens = [token; 1 + MOST_DRAFTS];
        if let Drafts::Fixed(drafts) = self.wanted {
            let guesses = Guesses::Head(drafts.min(most));
            return Step { sequence, tokens, found: None, guesses, room: 0, start };
        }

        let most = most.min(drawer.remaining().saturating_sub(1)).min(MOST_DRAFTS);
        let mut demand = memory.demand(1);
        demand.positions[sequence.0] += 1 + most;
        let (room, found) = (arena.most_drafts(demand), Match::find(held, token, self.source));
        let sequel = found.into_iter().flat_map(|found| found.sequel(held, token));
        // An image's tokens are outside the vocabulary.
        let text = sequel.take_while(|&token| (token as usize) < arena.model.vocabulary_size());
        let copied = tokens[1..].iter_mut().zip(text).map(|(to, token)| *to = token).count();

        let most_guessed = if arena.model.has_drafts() { most.min(MOST_HEAD_DRAFTS) } else { 0 };
        let (most_copied, matched) = (copied.min(most).min(room), found.map_or(0, |it| it.length));
        let guesses = match self.wanted {
            Drafts::Context(drafts) => Guesses::Context(drafts.min(most_copied)),
            _ => self.length.next(most_guessed, (most_copied, matched)),
        };
        Step { sequence, tokens, found, guesses, room, start }
    }

    /// Takes a step in a sequence that has claimed the room, and draws at least one token.
    pub fn decode(
        &mut self,
        runner: &mut Runner,
        step: Step,
        drawer: &mut dyn Drawer,
        tally: &mut Tally,
    ) -> Result<()> {
        let Step { sequence, mut tokens, mut guesses, .. } = step;
        let (position, demand) =
            (runner.memory.sequence(sequence).len(), self.demand(&runner.memory, &step));
        let looking = step.start.elapsed();
        runner.memory.reserve(demand, 1)?;

        let start = Instant::now();
        if let Guesses::Head(drafts @ 1..) = guesses {
            guesses = Guesses::Head(guess(runner, sequence, &mut tokens[..=drafts], drawer)?);
        }
        let (making, drafts) = (start.elapsed(), guesses.drafts());

        let run = Run { sequence, position, tokens: 1 + drafts, tentative: drafts };
        let (mut found, mut sequel) = (step.found, step.tokens[1..].iter());
        let (tokens, needed) = (&tokens[..run.tokens], drawer.needed_logits());
        let accepted = runner.verify((run, tokens), demand, needed, &mut |logits| {
            let token = drawer.draw(logits)?;
            found = found.zip(sequel.next()).and_then(|(it, &copy)| self.follow(it, copy == token));
            // A token that starts a grammar ends the pass, whose logits may be too few for that.
            (drawer.needed_logits() <= needed).then_some(token)
        })?;
        self.length.record(guesses, accepted, [making, start.elapsed() - making]);
        tally.drafted += drafts as u64;
        tally.accepted += accepted as u64;
        tally.time += if drafts > 0 { looking + making } else { Duration::ZERO };
        Ok(())
    }

    /// Drafts from the context take their memory from the expert cache, but only while they are in use.
    fn demand(&mut self, memory: &Memory, step: &Step) -> Demand {
        self.steps_with_room = match step.guesses {
            Guesses::Context(_) => STEPS_WITH_ROOM,
            _ => self.steps_with_room.saturating_sub(1),
        };
        let mut demand = memory.demand(1);
        demand.positions[step.sequence.0] += step.tokens();
        Demand { drafts: if self.steps_with_room > 0 { step.room } else { 0 }, ..demand }
    }

    /// Learns from the token that was drawn after a match, and gives the match that it makes.
    fn follow(&mut self, Match { end, length }: Match, is_right: bool) -> Option<Match> {
        self.length.record_match(length, is_right);
        if is_right && length >= COPY_TOKENS {
            self.source = end + 1;
        }
        is_right.then_some(Match { end: end + 1, length: length + 1 })
    }
}

/// Has the draft head replace all `tokens` but the first, and says how many it could.
fn guess(
    runner: &mut Runner,
    sequence: SequenceId,
    tokens: &mut [TokenId],
    drawer: &mut dyn Drawer,
) -> Result<usize> {
    let (held, model) = (&runner.memory.sequence(sequence).tokens, &runner.memory.arena().model);
    let (position, needed) = (held.len(), drawer.needed_logits());
    let outputs = vocabulary::guessed_from(held, model.vocabulary_size());
    for ahead in 0..tokens.len() - 1 {
        let run = Run { sequence, position: position + ahead, tokens: 1, tentative: 0 };
        let Some(logits) = runner.draft(run, tokens[ahead], outputs, needed)? else {
            return Ok(ahead);
        };
        tokens[ahead + 1] = drawer.guess(logits, run.position + 1);
    }
    Ok(tokens.len() - 1)
}
