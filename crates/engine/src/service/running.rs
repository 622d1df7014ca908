//! A request from its admission to its answer.

use std::mem::replace;
use std::ops::ControlFlow;
use std::time::Instant;

use spillway_ops::SequenceId;

use super::inbox::Inbox;
use super::request::Request;
use super::turns::{Turn, overtakes};
use super::{RequestState, Work};
use crate::arena::MINIMUM_CHUNK_TOKENS;
use crate::branches::Branches;
use crate::generation::Generation;
use crate::sequence::common_tokens;
use crate::writer::{Writer, Writing};
use crate::{Event, FinishReason, Result, Session, TokenId};

pub struct Running {
    pub generation: Generation,
    pub outcome: Option<Result<FinishReason>>,
    /// Its place in the order of admission.
    pub number: u64,
    pub turn: Turn,
    request: Request,
    writer: Writer,
    /// The tokens to read before it can decode: its prompt, and the answer so far if it was suspended.
    unread: Option<Vec<TokenId>>,
}

impl Running {
    /// Gives a request its sequence. If that fails, its listener has heard the error too.
    pub fn start(
        session: &mut Session,
        inbox: &Inbox,
        mut request: Request,
        number: u64,
    ) -> Result<Self> {
        match Self::begin(session, inbox, &mut request) {
            Ok((generation, writer, tokens)) => Ok(Self {
                generation,
                outcome: None,
                number,
                turn: Turn::default(),
                request,
                writer,
                unread: Some(tokens),
            }),
            Err(error) => {
                request.finish(Err(error.clone()));
                Err(error)
            }
        }
    }

    fn begin(
        session: &mut Session,
        inbox: &Inbox,
        request: &mut Request,
    ) -> Result<(Generation, Writer, Vec<TokenId>)> {
        let (prompt, branches) = (&request.prompt, Branches::of(&request.prompt));
        if let Some(suspended) = request.suspended.take() {
            let (earlier, writer) = *suspended;
            let tokens = [prompt.tokens(), writer.tokens()].concat();
            let generation = session.begin(&tokens, &prompt.images, branches)?;
            request.meter.set_state(RequestState::Reading);
            return Ok((generation.continuing(earlier), writer, tokens));
        }
        let writer =
            Writer::new(session.model(), prompt, &request.sampling, session.arena().context)?;
        let generation = session.begin(prompt.tokens(), &prompt.images, branches)?;
        let (started_tokens, cached_tokens) =
            (prompt.tokens.len() as u64, generation.cached_tokens() as u64);
        inbox.status().record(Work { started_tokens, cached_tokens, ..Work::default() });
        request.meter.start(generation.cached_tokens());
        request.listener().started(generation.cached_tokens());
        Ok((generation, writer, request.prompt.tokens.clone()))
    }

    pub fn is_reading(&self) -> bool {
        self.unread.is_some()
    }

    /// Whether it is in the middle of a chunk.
    pub fn is_paused(&self, session: &Session) -> bool {
        session.memory().sequence(self.generation.sequence).chunk.is_some()
    }

    pub fn is_decoding(&self) -> bool {
        self.unread.is_none() && self.outcome.is_none()
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.is_some() || self.request.is_cancelled()
    }

    /// Whether it is still reading a prefix of `tokens` that is worth waiting for. The prefix comes
    /// with the rest of its chunk, so reading it twice may be much quicker.
    pub fn will_supply(&self, session: &Session, tokens: &[TokenId]) -> bool {
        let common = self.unread.as_ref().map_or(0, |unread| common_tokens(unread, tokens));
        let held = session.held(&self.generation);
        let awaited =
            self.unread_tokens(session).min(common + session.arena().costs.maximum_tokens);
        common >= self.generation.cached_tokens() + MINIMUM_CHUNK_TOKENS
            && common > held
            && !overtakes(common - held, awaited)
    }

    /// How many tokens it has yet to read, if it goes on.
    pub fn unread_tokens(&self, session: &Session) -> usize {
        let unread = self.unread.as_ref().filter(|_| self.outcome.is_none());
        unread.map_or(0, |tokens| {
            tokens.len() - session.memory().read_tokens(self.generation.sequence)
        })
    }

    /// Reads a chunk, or some of its layers if it `should_pause`. After the last, it draws a token.
    pub fn read_chunk(
        &mut self,
        session: &mut Session,
        inbox: &Inbox,
        should_pause: &dyn Fn() -> bool,
    ) {
        let Self { request, generation, writer, unread: Some(tokens), .. } = self else { return };
        let files = session.memory().files().clone();
        let mut counted_tokens = session
            .memory()
            .read_tokens(generation.sequence)
            .saturating_sub(generation.cached_tokens());
        let mut counted_at = Instant::now();
        let flow = session.read_chunk(generation, tokens, should_pause, &mut |event| {
            if let Event::Prefill { done_tokens, .. } = event
                && writer.tokens().is_empty()
            {
                request.meter.set_read(done_tokens);
                request.listener().event(event);
                let prefill_tokens =
                    done_tokens.saturating_sub(replace(&mut counted_tokens, done_tokens)) as u64;
                let prefill_seconds =
                    replace(&mut counted_at, Instant::now()).elapsed().as_secs_f64();
                inbox.status().record(Work { prefill_tokens, prefill_seconds, ..Work::default() });
            }
            inbox.status().record_reads(files.bytes_read());
            inbox.sweep();
            if inbox.mail().is_closed || request.is_cancelled() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        match flow {
            Err(error) => self.outcome = Some(Err(error)),
            Ok(ControlFlow::Break(())) => self.outcome = Some(Ok(FinishReason::Cancelled)),
            Ok(ControlFlow::Continue(())) if session.held(generation) < tokens.len() => {}
            Ok(ControlFlow::Continue(())) => {
                self.unread = None;
                let generated_tokens = self.write(session.logits());
                inbox.status().record(Work { generated_tokens, ..Work::default() });
            }
        }
    }

    /// Its row in the next batch.
    pub fn row(&self) -> (SequenceId, TokenId) {
        (
            self.generation.sequence,
            *self.writer.tokens().last().expect("an answer goes on from a token"),
        )
    }

    pub fn needed_logits(&self) -> usize {
        self.writer.needed_logits()
    }

    /// Draws the next token, and says how many tokens that added to the answer.
    pub fn write(&mut self, logits: &mut [f32]) -> u64 {
        let (before, listener) = (self.writer.tokens().len(), self.request.listener());
        self.outcome = self.writer.step(logits, &mut |event| listener.event(event)).transpose();
        self.request.meter.set_generated(self.writer.tokens().len());
        (self.writer.tokens().len() - before) as u64
    }

    /// The same after reading its row, for an answer that is alone and so may draft.
    pub fn write_alone(&mut self, session: &mut Session) -> Result<u64> {
        let (_, last) = self.row();
        let Self { request, generation, writer, outcome, .. } = self;
        let (before, listener) = (writer.tokens().len(), request.listener());
        let on_event = &mut |event: Event| {
            listener.event(event);
            ControlFlow::Continue(())
        };
        session.decode_alone(generation, last, &mut Writing { writer, outcome, on_event })?;
        request.meter.set_generated(writer.tokens().len());
        Ok((writer.tokens().len() - before) as u64)
    }

    /// Gives up its sequence. The request will continue exactly where it was.
    pub fn suspend(mut self, session: &mut Session) -> Request {
        session.end(&self.generation);
        self.request.meter.set_state(RequestState::Queued);
        self.request.suspended = Some(Box::new((self.generation, self.writer)));
        self.request
    }

    /// Gives up its sequence, and answers. The status shows that before the listener hears of it.
    pub fn finish(self, session: &mut Session, inbox: &Inbox) {
        let Self { mut request, generation, writer, outcome, .. } = self;
        let stats = session.stats(&generation, writer.tokens().len());
        session.end(&generation);
        let mut status = inbox.status();
        status.running -= 1;
        status.observe(session);
        drop(status);
        let (reason, listener) =
            (outcome.unwrap_or(Ok(FinishReason::Cancelled)), request.listener());
        let answer =
            reason.map(|reason| writer.finish(reason, stats, &mut |event| listener.event(event)));
        request.finish(answer);
    }
}
