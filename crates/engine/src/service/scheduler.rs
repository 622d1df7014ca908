//! The engine's thread: it admits requests in order, reads their prompts a chunk at a time, and
//! decodes all their answers in one batch.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Work;
use super::inbox::Inbox;
use super::pace::Pace;
use super::request::Request;
use crate::arena::MINIMUM_CHUNK_TOKENS;
use crate::job::{Branches, Job};
use crate::sequence::common_tokens;
use crate::writer::{Writer, Writing};
use crate::{Error, ErrorKind, Event, FinishReason, Result, Session, TokenId};

/// The status is brought up to date this often while answers are decoded.
const STATUS_INTERVAL: Duration = Duration::from_millis(200);

struct Running {
    request: Request,
    job: Job,
    writer: Writer,
    /// The tokens to read before it can decode: its prompt, and the answer so far if it was suspended.
    unread: Option<Vec<TokenId>>,
    outcome: Option<Result<FinishReason>>,
    /// Its number in the order of admission.
    number: u64,
}

impl Running {
    fn is_decoding(&self) -> bool {
        self.unread.is_none() && self.outcome.is_none()
    }

    /// Draws the next token, and says how many tokens that added to the answer.
    fn write(&mut self, logits: &mut [f32]) -> u64 {
        let (before, listener) = (self.writer.tokens().len(), self.request.listener());
        self.outcome = self.writer.step(logits, &mut |event| listener.event(event)).transpose();
        (self.writer.tokens().len() - before) as u64
    }

    /// The same after reading `last`, for an answer that is alone and so may draft.
    fn write_alone(&mut self, session: &mut Session, last: TokenId) -> Result<u64> {
        let Self { request, job, writer, outcome, .. } = self;
        let (before, listener) = (writer.tokens().len(), request.listener());
        let on_event = &mut |event: Event| {
            listener.event(event);
            ControlFlow::Continue(())
        };
        session.decode_alone(job, last, &mut Writing { writer, outcome, on_event })?;
        Ok((writer.tokens().len() - before) as u64)
    }
}

pub struct Scheduler {
    pub(super) session: Session,
    pub(super) inbox: Arc<Inbox>,
    pub(super) pace: Pace,
    /// Prompts take turns in this order.
    running: VecDeque<Running>,
    admitted: u64,
    /// After a chunk of a long prompt, the answers get as much time.
    decode_until: Instant,
    observed_at: Instant,
}

impl Scheduler {
    pub fn new(session: Session, inbox: Arc<Inbox>) -> Self {
        let (pace, now) = (Pace::new(session.arena()), Instant::now());
        Self {
            session,
            inbox,
            pace,
            running: VecDeque::new(),
            admitted: 0,
            decode_until: now,
            observed_at: now,
        }
    }

    pub fn run(mut self) {
        self.warm_up();
        while !self.inbox.mail().is_closed {
            self.finish_ended();
            self.admit();
            let any_decodes = self.running.iter().any(Running::is_decoding);
            let may_read = !any_decodes || Instant::now() >= self.decode_until;
            if let Some(index) = self
                .running
                .iter()
                .position(|running| running.unread.is_some())
                .filter(|_| may_read)
            {
                self.read(index);
            } else if any_decodes {
                self.decode();
            } else {
                self.observe();
                self.rest();
                self.read_expected();
            }
        }
        for running in &mut self.running {
            running.outcome.get_or_insert(Ok(FinishReason::Cancelled));
        }
        self.finish_ended();
        self.session.forget_all();
    }

    fn admit(&mut self) {
        while self.running.len() < self.session.arena().parallel {
            let (cancelled, next) = {
                let mut mail = self.inbox.mail();
                (mail.sweep(), mail.queue.pop_front_if(|request| self.can_start(request)))
            };
            drop(cancelled);
            let Some(mut request) = next else { return };
            match self.start(&mut request) {
                Err(error) => {
                    let has_failed = is_device_failure(&error);
                    request.finish(Err(error));
                    if has_failed {
                        return self.suspend_all();
                    }
                }
                Ok((job, writer, tokens)) => {
                    self.admitted += 1;
                    self.running.push_back(Running {
                        request,
                        job,
                        writer,
                        unread: Some(tokens),
                        outcome: None,
                        number: self.admitted,
                    });
                    self.observe();
                }
            }
        }
    }

    fn can_start(&self, request: &Request) -> bool {
        // A prefix that another request is still reading will soon be there to reuse.
        let is_being_read = self.running.iter().any(|running| {
            let common = running
                .unread
                .as_ref()
                .map_or(0, |tokens| common_tokens(tokens, &request.prompt.tokens));
            let is_worthwhile = common >= running.job.cached_tokens() + MINIMUM_CHUNK_TOKENS;
            is_worthwhile && common > self.session.held(&running.job)
        });
        let has_room = self
            .session
            .conversations
            .can_admit(request.tokens() + MINIMUM_CHUNK_TOKENS, request.prompt.load);
        self.running.is_empty() || has_room && !is_being_read
    }

    fn start(&mut self, request: &mut Request) -> Result<(Job, Writer, Vec<TokenId>)> {
        let Request { prompt, sampling, .. } = &*request;
        if let Some((_, writer)) = request.suspended.as_deref() {
            let tokens = [prompt.tokens(), writer.tokens()].concat();
            let (mut job, writer) = *request.suspended.take().expect("it was just there");
            self.session.begin_again(&mut job, &tokens, &request.prompt.images)?;
            return Ok((job, writer, tokens));
        }
        let writer =
            Writer::new(self.session.model(), prompt, sampling, self.session.arena().context)?;
        let (job, tokens) = (
            self.session.begin(prompt.tokens(), &prompt.images, Branches::of(prompt))?,
            prompt.tokens.clone(),
        );
        let (started_tokens, cached_tokens) = (tokens.len() as u64, job.cached_tokens() as u64);
        self.inbox.status().record(Work { started_tokens, cached_tokens, ..Work::default() });
        request.listener().started(job.cached_tokens());
        Ok((job, writer, tokens))
    }

    /// Reads one chunk of a prompt, which then goes to the back of the line.
    fn read(&mut self, index: usize) {
        let mut running = self.running.remove(index).expect("it was found there");
        let Running { request, job, writer, unread, .. } = &mut running;
        let tokens = unread.as_ref().expect("it has a prompt to read");
        let most = self.pace.most_tokens(self.running.is_empty());
        let (start, held) = (Instant::now(), self.session.held(job));
        let (inbox, files) = (&self.inbox, self.session.conversations.runner.files.clone());
        let (mut counted_at, mut counted_tokens) =
            (start, held.saturating_sub(job.cached_tokens()));
        let flow = self.session.read_chunk(job, tokens, most, &mut |event| {
            if let Event::Prefill { done_tokens, .. } = event
                && writer.tokens().is_empty()
            {
                request.listener().event(event);
                let prefill_tokens = done_tokens
                    .saturating_sub(std::mem::replace(&mut counted_tokens, done_tokens))
                    as u64;
                let prefill_seconds =
                    std::mem::replace(&mut counted_at, Instant::now()).elapsed().as_secs_f64();
                inbox.status().record(Work { prefill_tokens, prefill_seconds, ..Work::default() });
            }
            inbox.status().record_reads(files.bytes_read());
            let (cancelled, is_closed) = {
                let mut mail = inbox.mail();
                (mail.sweep(), mail.is_closed)
            };
            drop(cancelled);
            if is_closed || request.is_cancelled() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        let (now_held, time) = (self.session.held(job), start.elapsed());
        self.pace.record(now_held - held, time);
        match flow {
            Err(error) => running.outcome = Some(Err(error)),
            Ok(ControlFlow::Break(())) => running.outcome = Some(Ok(FinishReason::Cancelled)),
            Ok(ControlFlow::Continue(())) if now_held == tokens.len() => {
                running.unread = None;
                let generated_tokens = running.write(self.session.logits());
                self.inbox.status().record(Work { generated_tokens, ..Work::default() });
            }
            Ok(ControlFlow::Continue(())) if tokens.len() - now_held > MINIMUM_CHUNK_TOKENS => {
                self.decode_until = Instant::now() + time
            }
            Ok(ControlFlow::Continue(())) => {}
        }
        self.running.push_back(running);
        self.observe();
    }

    /// Adds a token to every answer.
    fn decode(&mut self) {
        let start = Instant::now();
        self.claim_room();
        let work = self.decode_batch().unwrap_or_else(|error| {
            let decoding = self.running.iter_mut().filter(|running| running.is_decoding());
            decoding.for_each(|running| running.outcome = Some(Err(error.clone())));
            Work::default()
        });
        self.inbox.status().record(Work { decode_seconds: start.elapsed().as_secs_f64(), ..work });
        if self.observed_at.elapsed() >= STATUS_INTERVAL {
            self.observe();
        }
    }

    fn decode_batch(&mut self) -> Result<Work> {
        let is_alone = self.running.len() == 1;
        let mut batch: Vec<_> =
            self.running.iter_mut().filter(|running| running.is_decoding()).collect();
        let last = |running: &&mut Running| {
            (
                running.job.sequence,
                *running.writer.tokens().last().expect("an answer goes on from a token"),
            )
        };
        let rows: Vec<_> = batch.iter().map(last).collect();
        if rows.is_empty() {
            return Ok(Work::default());
        }
        let (before, mut written) = (self.session.conversations.runner.counters(), 0);
        if is_alone {
            written = batch[0].write_alone(&mut self.session, rows[0].1)?;
        } else {
            self.session
                .decode(rows.into_iter(), &mut |row, logits| written += batch[row].write(logits))?;
        }
        let after = self.session.conversations.runner.counters();
        Ok(Work {
            generated_tokens: written,
            decode_tokens: written,
            expert_hits: after.hits - before.hits,
            expert_misses: after.misses - before.misses,
            ..Work::default()
        })
    }

    /// Makes room for every answer's next token. If they do not all fit, the youngest request goes
    /// back to the head of the queue; it will continue exactly where it was.
    fn claim_room(&mut self) {
        loop {
            let mut all_fit = true;
            for running in self.running.iter().filter(|running| running.is_decoding()) {
                let positions = self.session.held(&running.job) + 1;
                all_fit &= self.session.conversations.claim(running.job.sequence, positions);
            }
            if all_fit || self.running.len() == 1 {
                return;
            }
            self.suspend_youngest();
        }
    }

    fn suspend_youngest(&mut self) {
        let youngest = (0..self.running.len()).max_by_key(|&index| self.running[index].number);
        let Running { mut request, job, writer, .. } =
            youngest.and_then(|index| self.running.remove(index)).expect("one is running");
        self.session.end(&job);
        request.suspended = Some(Box::new((job, writer)));
        self.inbox.mail().queue.push_front(request);
    }

    /// After a device's failure, so that the session can [recover](Session::recover). The tokens
    /// that the other requests have had are sound, and they go on from those.
    fn suspend_all(&mut self) {
        while !self.running.is_empty() {
            self.suspend_youngest();
        }
        self.observe();
    }

    fn finish_ended(&mut self) {
        let has_ended =
            |running: &Running| running.outcome.is_some() || running.request.is_cancelled();
        let mut has_failed = false;
        while let Some(index) = self.running.iter().position(has_ended) {
            let Running { mut request, job, writer, outcome, .. } =
                self.running.remove(index).expect("it was found there");
            let stats = self.session.stats(&job, self.session.held(&job), writer.tokens().len());
            self.session.end(&job);
            self.observe();
            let (reason, listener) =
                (outcome.unwrap_or(Ok(FinishReason::Cancelled)), request.listener());
            let answer = reason
                .map(|reason| writer.finish(reason, stats, &mut |event| listener.event(event)));
            has_failed |= answer.as_ref().is_err_and(is_device_failure);
            request.finish(answer);
        }
        if has_failed {
            self.suspend_all();
        }
    }

    pub(super) fn observe(&mut self) {
        let mut status = self.inbox.status();
        status.observe(&mut self.session);
        (status.running, self.observed_at) = (self.running.len(), Instant::now());
    }
}

fn is_device_failure(error: &Error) -> bool {
    error.kind() == ErrorKind::Device
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.inbox.status().close();
        self.inbox.close();
    }
}
