//! Carries an answer to its client, and keeps the client waiting.

use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use spillway_engine::Answer;
use tokio::time::{Instant, timeout, timeout_at};

use crate::failure::{Failure, Kind, Result};
use crate::json::{JSON, json_response};
use crate::open_call::OpenCall;
use crate::pending::Pending;
use crate::reply::{Outcome, Piece, Reply};

/// An unstreamed answer holds its status back for so many keep-alive periods. That is less than the
/// minute after which proxies give up.
const PERIODS_BEFORE_STATUS: u32 = 5;

pub struct Relay {
    pending: Pending,
    reply: Box<dyn Reply>,
    keep_alive: Duration,
    call: OpenCall,
}

impl Relay {
    pub fn new(pending: Pending, mut reply: Box<dyn Reply>, keep_alive: Duration) -> Self {
        reply.accept();
        Self { pending, reply, keep_alive, call: OpenCall::default() }
    }

    pub fn streamed(mut self) -> Response {
        let (content_type, mut out) = (self.reply.stream_type(), String::new());
        self.reply.open(&mut out, self.pending.prompt_tokens);
        let chunks = stream::unfold(Some((self, out)), |state| async {
            let (mut relay, mut out) = state?;
            let goes_on = relay.fill(&mut out).await;
            Some((Ok::<_, io::Error>(in_whole_lines(out)), goes_on.then(|| (relay, String::new()))))
        });
        unbuffered(content_type, Body::from_stream(chunks))
    }

    /// Waits until there is something to send, and says whether more will follow.
    async fn fill(&mut self, out: &mut String) -> bool {
        let deadline = Instant::now() + self.keep_alive;
        while out.is_empty() {
            let Ok(news) = timeout_at(deadline, self.pending.next()).await else {
                self.reply.keep_alive(out);
                break;
            };
            let passed = news.pieces.into_iter().try_for_each(|piece| self.pass(out, piece));
            match passed.err().map(Err).or(news.end).map(|end| self.conclude(end)) {
                None => continue,
                Some(Ok(outcome)) => self.reply.finish(out, &outcome),
                Some(Err(failure)) => self.reply.fail(out, &failure),
            }
            return false;
        }
        true
    }

    fn pass(&mut self, out: &mut String, piece: Piece) -> Result<()> {
        if self.reply.streams_arguments() {
            self.call.follow(&piece)?;
        }
        self.reply.piece(out, piece);
        if self.reply.has_enough() {
            self.pending.cut_short();
        }
        Ok(())
    }

    /// A late answer is preceded by white space, which JSON allows. After that the status is sent,
    /// so a failure can only break the connection, which clients retry.
    pub async fn unstreamed(mut self) -> Result<Response> {
        if let Ok(json) = timeout(self.keep_alive * PERIODS_BEFORE_STATUS, self.whole()).await {
            return json.map(json_response);
        }
        let chunks = stream::unfold(Some(self), |relay| async {
            let mut relay = relay?;
            Some(match timeout(relay.keep_alive, relay.whole()).await {
                Ok(json) => (json.map_err(|failure| io::Error::other(failure.message)), None),
                Err(_) => (Ok("\n".into()), Some(relay)),
            })
        });
        Ok(unbuffered(JSON, Body::from_stream(chunks)))
    }

    async fn whole(&mut self) -> Result<String> {
        loop {
            let news = self.pending.next().await;
            news.pieces.into_iter().try_for_each(|piece| self.pass(&mut String::new(), piece))?;
            if let Some(end) = news.end {
                let outcome = self.conclude(end)?;
                return Ok(self.reply.whole(&outcome));
            }
        }
    }

    fn conclude(&mut self, end: Result<Answer>) -> Result<Outcome> {
        let stopping = || Failure::new(Kind::Busy, "the server is stopping.");
        let outcome = end
            .and_then(|answer| Outcome::new(answer).ok_or_else(stopping))
            .and_then(|outcome| self.call.end(&outcome.ending).map(|()| outcome));
        self.pending.log.end(outcome.as_ref().map(|outcome| &outcome.ending));
        outcome.inspect(|outcome| self.pending.read_ahead(outcome))
    }
}

/// Python ends a line at these characters too. They occur only in JSON's strings, so they can be
/// escaped.
fn in_whole_lines(text: String) -> String {
    ['\u{85}', '\u{2028}', '\u{2029}']
        .into_iter()
        .fold(text, |text, end| text.replace(end, &format!("\\u{:04x}", u32::from(end))))
}

pub fn unbuffered(content_type: &'static str, body: Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE.as_str(), content_type),
        ("cache-control", "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    (headers, body).into_response()
}
