//! Where the engine leaves an answer's events for the connection. The engine never waits here.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use spillway_engine::{Answer, Event, Listener, Logprobs};
use tokio::sync::Notify;

use crate::failure::{Failure, Kind, Result};
use crate::limits;
use crate::log::Entry;
use crate::reply::{Arguments, Piece};

/// What has happened since the connection last looked.
#[derive(Default)]
pub struct News {
    pub pieces: Vec<Piece>,
    pub end: Option<Result<Answer>>,
    bytes: usize,
}

#[derive(Default)]
struct Shared {
    news: Mutex<News>,
    arrived: Notify,
}

impl Shared {
    fn news(&self) -> MutexGuard<'_, News> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl From<Failure> for News {
    fn from(failure: Failure) -> Self {
        Self { end: Some(Err(failure)), ..Self::default() }
    }
}

pub struct Inbox(Arc<Shared>);

pub struct Sender {
    shared: Arc<Shared>,
    streams: bool,
    ended: bool,
    log: Entry,
}

impl Inbox {
    /// Unless it `streams`, it gets only the end.
    pub fn new(streams: bool, log: Entry) -> (Self, Sender) {
        let shared = Arc::new(Shared::default());
        (Self(shared.clone()), Sender { shared, streams, ended: false, log })
    }

    /// It may be empty. Nothing is lost if the wait is given up.
    pub async fn next(&self) -> News {
        self.0.arrived.notified().await;
        std::mem::take(&mut self.0.news())
    }
}

impl Sender {
    fn send(&mut self, piece: Piece, bytes: usize) {
        if !self.streams || self.ended {
            return;
        }
        let mut news = self.shared.news();
        news.bytes += bytes;
        if news.bytes > limits::UNREAD_BYTES {
            drop(news);
            let message = "the client fell too far behind the answer. Read the stream faster.";
            return self.end(Err(Failure::new(Kind::TooSlow, message)));
        }
        match (news.pieces.last_mut(), piece) {
            (Some(Piece::Reasoning(text)), Piece::Reasoning(more)) => *text += &more,
            (Some(Piece::Text(text, logprobs)), Piece::Text(more, further)) => {
                *text += &more;
                logprobs.extend(further);
            }
            (Some(Piece::Arguments(last)), Piece::Arguments(more)) if last.name == more.name => {
                last.json += &more.json
            }
            (Some(last @ Piece::Prefill { .. }), piece @ Piece::Prefill { .. }) => *last = piece,
            (_, piece) => news.pieces.push(piece),
        }
        self.shared.arrived.notify_one();
    }

    fn end(&mut self, answer: Result<Answer>) {
        if !std::mem::replace(&mut self.ended, true) {
            self.shared.news().end = Some(answer);
            self.shared.arrived.notify_one();
        }
    }
}

impl Listener for Sender {
    fn started(&mut self, cached_tokens: usize) {
        self.log.start(cached_tokens);
        self.send(Piece::Started { cached_tokens }, 0);
    }

    fn event(&mut self, event: Event) {
        self.log.progress(event);
        match event {
            Event::Prefill { done_tokens, total_tokens, .. } => {
                self.send(Piece::Prefill { done_tokens, total_tokens }, 0);
            }
            Event::Reasoning(text) => self.send(Piece::Reasoning(text.into()), text.len()),
            Event::Text(text) => self.send(Piece::Text(text.into(), Vec::new()), text.len()),
            Event::Logprobs(logprobs) => {
                let bytes = size_of::<Logprobs>() + size_of_val(&*logprobs.alternatives);
                self.send(Piece::Text(String::new(), vec![logprobs.clone()]), bytes);
            }
            Event::ToolCallPiece { id, name, arguments, .. } => {
                let (id, name, json) = (id.into(), name.into(), arguments.into());
                self.send(Piece::Arguments(Arguments { id, name, json }), arguments.len());
            }
            Event::ToolCall(call) => {
                self.send(Piece::Call(call.clone()), call.arguments.to_string().len());
            }
            _ => {}
        }
    }

    fn finished(&mut self, answer: spillway_engine::Result<Answer>) {
        answer.iter().for_each(|answer| self.log.answer(answer));
        self.end(answer.map_err(Failure::from));
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.end(Err(Failure::new(Kind::Internal, "the engine stopped. Restart the server.")));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_reader_that_falls_behind_gets_a_bounded_prefix_and_an_error() {
        let (inbox, mut sender) = Inbox::new(true, Entry::default());
        let word = "x".repeat(1024);
        (0..4096).for_each(|_| sender.event(Event::Text(&word)));
        let news = inbox.next().now_or_never().unwrap();
        assert!(
            matches!(&news.pieces[..], [Piece::Text(text, _)] if text.len() == limits::UNREAD_BYTES)
        );
        assert_eq!(news.end.unwrap().unwrap_err().kind, Kind::TooSlow);
        sender.event(Event::Text("after the gap"));
        assert!(inbox.next().now_or_never().is_none());
    }
}
