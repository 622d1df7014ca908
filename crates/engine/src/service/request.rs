//! A caller's request, and the two ends by which the caller holds it.

use std::sync::Arc;

use super::progress::Meter;
use crate::generation::Generation;
use crate::writer::Writer;
use crate::{Answer, Error, ErrorKind, Event, Prompt, Result, Sampling};

/// Hears of one request. Its methods hold up every other request, so they must not block.
pub trait Listener: Send + 'static {
    /// The request has left the queue, and so many of its tokens need no reading. No event comes
    /// before this.
    fn started(&mut self, _cached_tokens: usize) {}

    /// The next of the answer's events.
    fn event(&mut self, event: Event);

    /// The last call, made exactly once for every request that was accepted.
    fn finished(&mut self, answer: Result<Answer>);
}

/// Keeps a request alive. Dropping it cancels the request, within a token or a prefill layer.
#[must_use = "dropping a ticket cancels its request"]
pub struct Ticket(Arc<Meter>);

impl Ticket {
    /// The request's [`crate::Progress::id`].
    pub fn id(&self) -> u64 {
        self.0.id()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.end();
    }
}

pub struct Request {
    pub prompt: Prompt,
    pub sampling: Sampling,
    /// The answer so far, if it had to give up its memory and wait again.
    pub suspended: Option<Box<(Generation, Writer)>>,
    /// How many of its tokens had to be read, when that was first asked.
    pub unknown_tokens: Option<usize>,
    pub meter: Arc<Meter>,
    listener: Option<Box<dyn Listener>>,
}

impl Request {
    pub fn new(
        id: u64,
        prompt: Prompt,
        sampling: Sampling,
        listener: impl Listener,
    ) -> (Self, Ticket) {
        let (meter, listener) = (Arc::new(Meter::new(id, prompt.tokens.len())), Box::new(listener));
        let ticket = Ticket(meter.clone());
        (
            Self {
                prompt,
                sampling,
                suspended: None,
                unknown_tokens: None,
                meter,
                listener: Some(listener),
            },
            ticket,
        )
    }

    pub fn is_cancelled(&self) -> bool {
        self.meter.is_over()
    }

    /// How many tokens its sequence must hold before it can go on.
    pub fn tokens(&self) -> usize {
        self.prompt.tokens.len()
            + self.suspended.as_ref().map_or(0, |answer| answer.1.tokens().len())
    }

    pub fn listener(&mut self) -> &mut dyn Listener {
        self.listener.as_deref_mut().expect("only finishing takes the listener")
    }

    pub fn finish(mut self, answer: Result<Answer>) {
        self.meter.end();
        self.listener.take().expect("a request finishes once").finished(answer);
    }
}

impl Drop for Request {
    /// Nobody is left waiting, even if the engine's thread panics.
    fn drop(&mut self) {
        let error = if self.is_cancelled() {
            Error::new(ErrorKind::Cancelled, "the request was cancelled.")
        } else {
            stopped()
        };
        self.meter.end();
        if let Some(mut listener) = self.listener.take() {
            listener.finished(Err(error));
        }
    }
}

pub fn stopped() -> Error {
    Error::new(
        ErrorKind::Cancelled,
        "the engine has stopped. Start it again, and repeat the request.",
    )
}
