//! Decoding one answer by itself. The model's draft head guesses its next few tokens, and one pass
//! then gives the logits after each. An answer takes those logits for as long as it draws what was
//! guessed, so drafts change its speed and nothing else.

mod length;

use std::time::{Duration, Instant};

use spillway_models::{MOST_DRAFTS, Run};

use self::length::Length;
use crate::job::Job;
use crate::{Drafts, Result, Session, TokenId};

/// What decides an answer's tokens.
pub trait Drawer {
    /// The token that it would most likely draw at `position`, if the logits were these.
    fn guess(&mut self, logits: &mut [f32], position: usize) -> TokenId;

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
}

impl Session {
    /// Reads `token` into a job that runs alone, and draws at least one more.
    pub(crate) fn decode_alone(
        &mut self,
        job: &mut Job,
        token: TokenId,
        drawer: &mut dyn Drawer,
    ) -> Result<()> {
        let (start, sequence, position) = (Instant::now(), job.sequence, self.held(job));
        let wanted = match self.drafting.wanted {
            _ if !self.model().has_drafts() => 0,
            Drafts::Auto => self.drafting.length.next(),
            Drafts::Fixed(drafts) => drafts,
        };
        // The plan has room for the whole context.
        let mut drafts = wanted
            .min(self.arena().context - position - 1)
            .min(self.arena().costs.block_tokens - 1);
        self.conversations.claim(sequence, position + 1 + drafts);

        let (runner, mut tokens) = (&mut self.conversations.runner, [token; MOST_DRAFTS + 1]);
        for ahead in 0..drafts {
            let run = Run { sequence, position: position + ahead, tokens: 1, tentative: 0 };
            let Some(logits) = runner.draft(run, tokens[ahead], position + 1 + drafts)? else {
                drafts = ahead;
                break;
            };
            tokens[ahead + 1] = drawer.guess(logits, run.position + 1);
        }
        job.drafts.time += if drafts > 0 { start.elapsed() } else { Duration::ZERO };

        let run = Run { sequence, position, tokens: 1 + drafts, tentative: drafts };
        let accepted =
            runner.verify(run, &tokens[..run.tokens], &mut |logits| drawer.draw(logits))?;
        self.drafting.length.record(drafts, accepted, start.elapsed());
        job.drafts.drafted += drafts as u64;
        job.drafts.accepted += accepted as u64;
        Ok(())
    }
}
