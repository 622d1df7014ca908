//! Decoding one answer by itself. The model's draft head guesses its next few tokens, and one pass
//! then gives the logits after each. An answer takes those logits for as long as it draws what was
//! guessed, so drafts change its speed and nothing else.

mod length;

use std::time::{Duration, Instant};

use spillway_models::{MOST_DRAFTS, Run};
use spillway_ops::SequenceId;

use self::length::Length;
use crate::arena::Arena;
use crate::runner::Runner;
use crate::{Drafts, Result, TokenId};

/// What decides an answer's tokens.
pub trait Drawer {
    /// The token that it would most likely draw at `position`, if the logits were these.
    fn guess(&mut self, logits: &mut [f32], position: usize) -> TokenId;

    /// How many of the highest logits the next draw needs. The others may be minus infinity.
    fn needed_logits(&self) -> usize;

    /// Draws the next token. `None` if the answer goes no further.
    fn draw(&mut self, logits: &mut [f32]) -> Option<TokenId>;
}

/// What drafting has come to so far.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub drafted: u64,
    pub accepted: u64,
    /// In the draft head.
    pub time: Duration,
}

pub struct Drafting {
    pub wanted: Drafts,
    length: Length,
}

impl Drafting {
    pub fn new(wanted: Drafts) -> Self {
        Self { wanted, length: Length::default() }
    }

    /// How many drafts the token at `position` gets. The plan has room for the whole context.
    pub fn length(&self, arena: &Arena, position: usize) -> usize {
        let wanted = match self.wanted {
            _ if !arena.model.has_drafts() => 0,
            Drafts::Auto => self.length.next(),
            Drafts::Fixed(drafts) => drafts,
        };
        wanted.min(arena.context - position - 1).min(arena.costs.block_tokens - 1)
    }

    /// Reads `token` and so many drafts into a sequence that has claimed the room, and draws at
    /// least one more.
    pub fn decode(
        &mut self,
        runner: &mut Runner,
        (sequence, token): (SequenceId, TokenId),
        mut drafts: usize,
        drawer: &mut dyn Drawer,
        tally: &mut Tally,
    ) -> Result<()> {
        let (start, position) = (Instant::now(), runner.memory.sequence(sequence).len());
        let (mut tokens, needed) = ([token; MOST_DRAFTS + 1], drawer.needed_logits());
        for ahead in 0..drafts {
            let run = Run { sequence, position: position + ahead, tokens: 1, tentative: 0 };
            let Some(logits) = runner.draft(run, tokens[ahead], position + 1 + drafts, needed)?
            else {
                drafts = ahead;
                break;
            };
            tokens[ahead + 1] = drawer.guess(logits, run.position + 1);
        }
        tally.time += if drafts > 0 { start.elapsed() } else { Duration::ZERO };

        let run = Run { sequence, position, tokens: 1 + drafts, tentative: drafts };
        // A token that starts a grammar ends the pass, whose logits may be too few for that.
        let accepted = runner.verify(run, &tokens[..run.tokens], needed, &mut |logits| {
            drawer.draw(logits).filter(|_| drawer.needed_logits() <= needed)
        })?;
        self.length.record(drafts, accepted, start.elapsed());
        tally.drafted += drafts as u64;
        tally.accepted += accepted as u64;
        Ok(())
    }
}
