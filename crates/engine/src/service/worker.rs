//! The engine's thread: it admits requests in order, reads their prompts a chunk at a time, and
//! decodes all their answers in one batch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::pace::Pace;
use super::request::Request;
use super::running::Running;
use super::{Work, idle};
use crate::arena::MINIMUM_CHUNK_TOKENS;
use crate::{Error, ErrorKind, FinishReason, Result, Session};

/// The status is brought up to date this often while answers are decoded.
const STATUS_INTERVAL: Duration = Duration::from_millis(200);

pub struct Worker {
    session: Session,
    inbox: Arc<Inbox>,
    pace: Pace,
    /// Prompts take turns in this order.
    running: VecDeque<Running>,
    admitted: u64,
    /// After a chunk of a long prompt, the answers get as much time.
    decode_until: Instant,
    observed_at: Instant,
}

impl Worker {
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
        idle::warm_up(&mut self.session, &self.inbox);
        while !self.inbox.mail().is_closed {
            self.finish_ended();
            self.admit();
            let any_decodes = self.running.iter().any(Running::is_decoding);
            let may_read = !any_decodes || Instant::now() >= self.decode_until;
            if may_read && let Some(index) = self.running.iter().position(Running::is_reading) {
                self.read(index);
            } else if any_decodes {
                self.decode();
            } else {
                self.observe();
                idle::rest(&mut self.session, &self.inbox);
                idle::read_expected(&mut self.session, &self.inbox, self.pace.most_tokens(true));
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
            self.inbox.sweep();
            let next = self.inbox.mail().queue.pop_front_if(|request| self.can_start(request));
            let Some(request) = next else { return };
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

    fn can_start(&self, request: &Request) -> bool {
        let (session, prompt) = (&self.session, &request.prompt);
        self.running.is_empty()
            || session.can_admit(request.tokens() + MINIMUM_CHUNK_TOKENS, prompt.load)
                && !self.running.iter().any(|running| running.will_supply(session, prompt.tokens()))
    }

    /// Reads one chunk of a prompt, which then goes to the back of the line.
    fn read(&mut self, index: usize) {
        let mut running = self.running.remove(index).expect("it was found there");
        let most = self.pace.most_tokens(self.running.is_empty());
        let (start, held) = (Instant::now(), self.session.held(&running.generation));
        running.read_chunk(&mut self.session, &self.inbox, most);
        let time = start.elapsed();
        self.pace.record(self.session.held(&running.generation) - held, time);
        if running.unread_tokens(&self.session) > MINIMUM_CHUNK_TOKENS {
            self.decode_until = Instant::now() + time;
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
        let (is_alone, session) = (self.running.len() == 1, &mut self.session);
        let mut batch: Vec<_> =
            self.running.iter_mut().filter(|running| running.is_decoding()).collect();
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
