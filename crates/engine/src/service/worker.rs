//! The engine's thread: it admits requests in order, reads their prompts a chunk at a time, and
//! decodes all their answers in one batch. A long prompt takes [turns](super::turns) with the rest.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::request::Request;
use super::running::Running;
use super::turns::{is_long, overtakes};
use super::{Work, idle};
use crate::arena::MINIMUM_CHUNK_TOKENS;
use crate::{Error, ErrorKind, FinishReason, Result, Session};

/// The status is brought up to date this often while answers are decoded.
const STATUS_INTERVAL: Duration = Duration::from_millis(200);

pub struct Worker {
    session: Session,
    inbox: Arc<Inbox>,
    /// Prompts take turns in this order.
    running: VecDeque<Running>,
    admitted: u64,
    /// How many requests had arrived when the queue was last looked at.
    seen: u64,
    observed_at: Instant,
}

impl Worker {
    pub fn new(session: Session, inbox: Arc<Inbox>) -> Self {
        Self {
            session,
            inbox,
            running: VecDeque::new(),
            admitted: 0,
            seen: 0,
            observed_at: Instant::now(),
        }
    }

    pub fn run(mut self) {
        while !self.inbox.mail().is_closed {
            self.finish_ended();
            self.admit();
            let any_decodes = self.running.iter().any(Running::is_decoding);
            if let Some(index) = self.next_reader(any_decodes) {
                self.read(index);
            } else if any_decodes {
                self.decode();
            } else {
                self.observe();
                idle::rest(&mut self.session, &self.inbox);
                idle::read_expected(&mut self.session, &self.inbox);
            }
        }
        for running in &mut self.running {
            running.outcome.get_or_insert(Ok(FinishReason::Cancelled));
        }
        self.finish_ended();
        self.session.forget_all();
    }

    fn admit(&mut self) {
        self.seen = self.inbox.mail().accepted;
        while let Some(request) = self.next_request() {
            self.admitted += 1;
            match Running::start(&mut self.session, &self.inbox, request, self.admitted) {
                Ok(running) => {
                    self.running.push_back(running);
                    self.observe();
                }
                Err(error) if is_device_failure(&error) => return self.suspend_all(),
                Err(_) => {}
            }
        }
    }

    /// The first that waits, if there is a place. Otherwise one that overtakes a long prompt, for
    /// which there is one more place.
    fn next_request(&mut self) -> Option<Request> {
        let parallel = self.session.arena().parallel;
        if self.running.len() > parallel || self.is_stuck() {
            return None;
        }
        self.inbox.sweep();
        let may_start =
            |request: &mut Request| self.running.len() < parallel && self.can_start(request);
        if let Some(request) = self.inbox.mail().queue.pop_front_if(may_start) {
            return Some(request);
        }
        let unread = self.running.iter().map(|running| running.unread_tokens(&self.session));
        let longest = unread.max().filter(|&tokens| is_long(tokens))?;
        self.measure_queue();
        let queue = &mut self.inbox.mail().queue;
        let is_short =
            |request: &Request| request.unknown_tokens.is_some_and(|it| overtakes(it, longest));
        queue.remove(queue.iter().position(|request| is_short(request) && self.can_start(request))?)
    }

    /// Finds how much each waiting request has to read. That asks the disk, so it holds no lock then.
    fn measure_queue(&mut self) {
        let unmeasured = |request: &Request| {
            request
                .unknown_tokens
                .is_none()
                .then(|| (request.meter.id(), request.prompt.tokens.clone()))
        };
        loop {
            let Some((id, tokens)) = self.inbox.mail().queue.iter().find_map(unmeasured) else {
                return;
            };
            let unknown_tokens = Some(self.session.unknown_tokens(&tokens));
            if let Some(request) = self.inbox.mail().queue.iter_mut().find(|it| it.meter.id() == id)
            {
                request.unknown_tokens = unknown_tokens;
            }
        }
    }

    fn can_start(&self, request: &Request) -> bool {
        let (session, prompt) = (&self.session, &request.prompt);
        self.running.is_empty()
            || session.can_admit(request.tokens() + MINIMUM_CHUNK_TOKENS, prompt.load)
                && !self.running.iter().any(|running| running.will_supply(session, prompt.tokens()))
    }

    fn paused(&self) -> Option<&Running> {
        self.running.iter().find(|running| running.is_paused(&self.session))
    }

    /// Whether a paused chunk has to wait for the memory of other requests.
    fn is_stuck(&self) -> bool {
        self.paused().is_some_and(|paused| !self.session.can_resume(&paused.generation))
    }

    /// The first prompt that is not resting, or with nothing else to do one that is. Only one chunk
    /// can be paused, so meanwhile other long prompts wait.
    fn next_reader(&self, any_decodes: bool) -> Option<usize> {
        let (session, is_stuck) = (&self.session, self.is_stuck());
        let may_read = |running: &Running| match self.paused() {
            _ if running.is_paused(session) => !is_stuck,
            Some(paused) if !is_stuck => self.goes_before(running, paused),
            _ => running.is_reading(),
        };
        let is_due = |running: &Running| may_read(running) && !running.turn.is_resting();
        let any = || self.running.iter().position(may_read).filter(|_| !any_decodes);
        self.running.iter().position(is_due).or_else(any)
    }

    /// Whether a prompt is short, or much shorter than another.
    fn goes_before(&self, running: &Running, other: &Running) -> bool {
        let [own, others] = [running, other].map(|it| it.unread_tokens(&self.session));
        running.is_reading() && (!is_long(own) || overtakes(own, others))
    }

    /// Reads a prompt to the end of a chunk or of its turn. A new request ends a long one's turn.
    fn read(&mut self, index: usize) {
        let mut running = self.running.remove(index).expect("it was found there");
        running.turn.take();
        let waits = |other: &Running| other.is_decoding() || self.goes_before(other, &running);
        let (is_awaited, turn) = (self.running.iter().any(waits), running.turn);
        let is_long = is_long(running.unread_tokens(&self.session));
        let is_over =
            || is_awaited && turn.is_up() || is_long && self.inbox.mail().accepted > self.seen;
        running.read_chunk(&mut self.session, &self.inbox, &is_over);
        if running.is_reading() && !is_over() {
            self.running.push_front(running);
        } else {
            running.turn.end();
            self.running.push_back(running);
        }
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
        let (is_alone, session) = (self.running.len() == 1, &mut self.session);
        let mut batch: Vec<_> =
            self.running.iter_mut().filter(|running| running.is_decoding()).collect();
        batch.truncate(session.arena().parallel);
        let (before, mut written) = (session.memory_mut().counters(), 0);
        match &mut batch[..] {
            [] => {}
            [alone] if is_alone => written = alone.write_alone(session)?,
            batch => {
                let rows: Vec<_> = batch.iter().map(|running| running.row()).collect();
                let needed =
                    batch.iter().map(|running| running.needed_logits()).fold(0, usize::max);
                session.decode_batch(&rows, needed, &mut |row, logits| {
                    written += batch[row].write(logits)
                })?;
            }
        }
        let after = session.memory_mut().counters();
        Ok(Work {
            generated_tokens: written,
            decode_tokens: written,
            expert_hits: after.hits - before.hits,
            expert_misses: after.misses - before.misses,
            ..Work::default()
        })
    }

    /// Makes room for every answer's next token. If they do not all fit, the youngest request goes
    /// back to the head of the queue.
    fn claim_room(&mut self) {
        while self.running.len() > 1 {
            let mut all_fit = true;
            for running in self.running.iter().filter(|running| running.is_decoding()) {
                all_fit &= self.session.claim(&running.generation, 1);
            }
            if all_fit {
                return;
            }
            self.suspend_youngest();
        }
    }

    fn suspend_youngest(&mut self) {
        let youngest = (0..self.running.len()).max_by_key(|&index| self.running[index].number);
        let running =
            youngest.and_then(|index| self.running.remove(index)).expect("one is running");
        let request = running.suspend(&mut self.session);
        self.inbox.mail().queue.push_front(request);
        self.observe();
    }

    /// After a device's failure, so that the session can load the model again. The tokens that the
    /// other requests have had are sound, and they go on from those.
    fn suspend_all(&mut self) {
        while !self.running.is_empty() {
            self.suspend_youngest();
        }
    }

    fn finish_ended(&mut self) {
        let mut has_failed = false;
        while let Some(index) = self.running.iter().position(Running::has_ended) {
            let running = self.running.remove(index).expect("it was found there");
            has_failed |= matches!(&running.outcome, Some(Err(error)) if is_device_failure(error));
            running.finish(&mut self.session, &self.inbox);
        }
        if has_failed {
            self.suspend_all();
        }
    }

    fn observe(&mut self) {
        let mut status = self.inbox.status();
        status.observe(&mut self.session);
        (status.running, self.observed_at) = (self.running.len(), Instant::now());
    }
}

fn is_device_failure(error: &Error) -> bool {
    error.kind() == ErrorKind::Device
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.inbox.status().close();
        self.inbox.close();
    }
}
