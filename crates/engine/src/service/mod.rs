//! A session that many callers share.

mod idle;
mod inbox;
mod progress;
mod recent;
mod request;
mod running;
mod status;
mod turns;
mod worker;

use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::SystemTime;

use self::inbox::{Inbox, MOST_EXPECTED};
use self::request::{Request, stopped};
use self::worker::Worker;
use crate::capacity::Capacity;
use crate::{
    Error, ErrorKind, Fix, Image, Model, Prompt, Result, Sampling, Session, Setting, machine,
};

pub use progress::{Progress, RequestState};
pub use recent::{Recent, Work};
pub use request::{Listener, Ticket};
pub use status::Status;

/// As a main thread has: compiling a schema recurses. Only the pages in use are resident.
const STACK_BYTES: usize = 8 << 20;

/// Answers requests from any thread, in order of arrival and [`crate::Options::parallel`] at a
/// time, but a short one may go ahead of a long prompt. An answer does not depend on what else is served. Dropping the service cancels what is
/// left, and saves the conversations that are in memory.
pub struct Service {
    inbox: Arc<Inbox>,
    capacity: Capacity,
    queue_limit: usize,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Service {
    /// Gives the session a thread of its own. So many requests may wait beside those that are being
    /// answered; their prompts count as [`crate::Options::reserved_bytes`].
    pub fn start(mut session: Session, queue_limit: usize) -> Result<Self> {
        let disk_bytes_read = session.memory().files().bytes_read();
        let mut status = Status { disk_bytes_read, ..Status::default() };
        status.observe(&mut session);
        let capacity = session.capacity().clone();
        let inbox = Arc::new(Inbox::new(status));
        let worker = Worker::new(session, inbox.clone());
        let thread = std::thread::Builder::new()
            .name("engine".into())
            .stack_size(STACK_BYTES)
            .spawn(|| worker.run());
        let thread = Mutex::new(Some(thread.map_err(spillway_store::Error::Thread)?));
        Ok(Self { inbox, capacity, queue_limit, thread })
    }

    /// The model that is loaded.
    pub fn model(&self) -> &Model {
        &self.capacity.arena.model
    }

    /// The most tokens in a prompt and its answer.
    pub fn context(&self) -> usize {
        self.capacity.arena.context
    }

    /// Queues a request, and never waits. It is refused at once if it is not valid, if its prompt
    /// leaves no room for an answer ([`ErrorKind::Context`]), or if the queue is full
    /// ([`ErrorKind::Busy`]); then the listener hears nothing.
    pub fn submit(
        &self,
        prompt: Prompt,
        sampling: Sampling,
        listener: impl Listener,
    ) -> Result<Ticket> {
        self.capacity.check_prompt(&prompt)?;
        if prompt.tokens().len() == self.context() {
            let message = format!("the prompt fills the context of {} tokens.", self.context());
            let fixes = [Fix::Raise(Setting::Context), Fix::other("shorten it")];
            return Err(Error::new(ErrorKind::Context, message).fixed_by(fixes));
        }
        sampling.check()?;
        self.model().check_files()?;
        self.capacity.check_constraints(&prompt)?;
        let free_places = self.capacity.arena.parallel.saturating_sub(self.inbox.status().running);
        self.inbox.sweep();
        let mut mail = self.inbox.mail();
        if mail.is_closed {
            return Err(stopped());
        }
        if mail.queue.len() >= self.queue_limit + free_places {
            let message =
                format!("{} requests are waiting already. Try again later.", mail.queue.len());
            return Err(Error::new(ErrorKind::Busy, message));
        }
        mail.accepted += 1;
        let (request, ticket) = Request::new(mail.accepted, prompt, sampling, listener);
        mail.meters.retain(|meter| meter.strong_count() > 0);
        mail.meters.push(Arc::downgrade(&request.meter));
        mail.queue.push_back(request);
        self.inbox.arrival.notify_one();
        Ok(ticket)
    }

    /// The images that keep a prompt from being read, each with the cause: it needs too much memory,
    /// or has turned out to be damaged. The prompt can be read without them.
    pub fn unreadable_images(&self, prompt: &Prompt) -> Vec<(Image, Error)> {
        self.capacity.unreadable_images(prompt)
    }

    /// Reads a prompt that is expected later, such as a [`Model::history_prompt`], while there is
    /// nothing else to do. This changes no answer.
    pub fn prepare(&self, prompt: Prompt) {
        if self.capacity.check_prompt(&prompt).is_ok() {
            let mut mail = self.inbox.mail();
            if mail.expected.len() == MOST_EXPECTED {
                mail.expected.pop_front();
            }
            mail.expected.push_back(prompt);
            self.inbox.arrival.notify_one();
        }
    }

    /// What the service holds and has done. It does not wait for the engine.
    pub fn status(&self) -> Status {
        let mut status = self.inbox.status().clone();
        let mail = self.inbox.mail();
        status.queued = mail.queue.iter().filter(|request| !request.is_cancelled()).count();
        let meters = mail.meters.iter().filter_map(Weak::upgrade);
        status.requests =
            meters.filter(|meter| !meter.is_over()).map(|meter| meter.progress()).collect();
        drop(mail);
        status.recent.advance(SystemTime::now());
        status.resident_bytes = machine::resident_bytes();
        status.peak_memory_bytes = machine::peak_resident_bytes();
        status
    }

    /// Does what dropping it would, and so frees the session's memory. Later requests are refused.
    pub fn close(&self) {
        self.inbox.close();
        let thread = self.thread.lock().ok().and_then(|mut thread| thread.take());
        // A listener may hold the last reference, and a thread cannot wait for itself.
        let other = thread.filter(|thread| thread.thread().id() != std::thread::current().id());
        let _ = other.map(JoinHandle::join);
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.close();
    }
}
