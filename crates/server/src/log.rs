//! A line of log for each request, and signs of life while it runs.
//!
//! Whatever a client wrote is a string field, which a subscriber must quote and escape.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use spillway_engine::{Answer, Event, Stats};
use tracing::info;

use crate::App;
use crate::failure::{Dialect, Failure};
use crate::reply::Ending;

/// The silence before the first sign of life, and between those of a prompt and of an answer.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const READING_PAUSE: Duration = Duration::from_secs(10);
const WRITING_PAUSE: Duration = Duration::from_secs(30);
/// A poll that keeps failing in the same way is logged this often.
const POLL_PAUSE: Duration = Duration::from_secs(60);
const MOST_FAILING_POLLS: usize = 16;
const ROUTE_BYTES: usize = 200;
const TEXT_BYTES: usize = 1000;
/// As nginx has it, for a client that left before the response began.
const CLIENT_LEFT: u16 = 499;

static REQUESTS: AtomicU64 = AtomicU64::new(1);
static FAILING_POLLS: Mutex<VecDeque<(Instant, String, u16)>> = Mutex::new(VecDeque::new());

/// What is known of one request. Its line is written when the connection and the engine have both
/// dropped it. The default belongs to no request, and writes nothing.
#[derive(Clone, Default)]
pub struct Entry(Option<Arc<Mutex<Line>>>);

#[derive(Default)]
struct Line {
    route: String,
    is_poll: bool,
    shows_text: bool,
    key: Option<String>,
    arrived: Option<Instant>,
    status: Option<u16>,
    /// Only a request for an answer has a number and a model.
    number: Option<u64>,
    model: Option<String>,
    reused_tokens: Option<usize>,
    read_tokens: Option<usize>,
    written_tokens: Option<usize>,
    stats: Option<Stats>,
    ending: Option<&'static str>,
    error: Option<String>,
    question: Option<String>,
    answer: Option<String>,
    /// When the engine took it up, and when the last sign of life was given.
    started: Option<Instant>,
    signed: Option<Instant>,
}

pub async fn record(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let (method, path) = (request.method(), request.uri().path());
    let mut line = Line::default();
    (line.shows_text, line.key) = (app.settings.logs_text, app.settings.api_key.clone());
    line.is_poll = method.is_safe() && !path.starts_with("/v1/responses/");
    // Without the query, where some clients put their key.
    line.route = line.excerpt(&format!("{method} {path}"), ROUTE_BYTES);
    line.arrived = Some(Instant::now());
    // A model that is being replaced must not wait for this request.
    drop(app);
    let entry = Entry(Some(Arc::new(Mutex::new(line))));
    request.extensions_mut().insert(entry.clone());
    let response = next.run(request).await;
    entry.change(|line| line.status = Some(response.status().as_u16()));
    response.extensions().get().into_iter().for_each(|failure| entry.end(Err(failure)));
    response
}

impl Entry {
    fn change(&self, change: impl FnOnce(&mut Line)) {
        if let Some(line) = &self.0 {
            change(&mut locked(line));
        }
    }

    /// The request goes to the engine. `question` is its last message.
    pub fn submit(&self, model: &str, question: &str) {
        self.change(|line| {
            line.number.get_or_insert_with(|| REQUESTS.fetch_add(1, Ordering::Relaxed));
            (line.model, line.question) = (Some(model.into()), line.text(question));
        });
    }

    pub fn start(&self, reused_tokens: usize) {
        self.change(|line| {
            (line.started, line.signed) = (Some(Instant::now()), None);
            line.reused_tokens = Some(reused_tokens);
            (line.read_tokens, line.written_tokens) = (Some(0), Some(0));
        });
    }

    pub fn progress(&self, event: Event) {
        self.change(|line| match event {
            Event::Prefill { done_tokens, total_tokens, .. } => {
                line.read(done_tokens, total_tokens)
            }
            Event::Token(_) => line.write_token(),
            _ => {}
        });
    }

    pub fn answer(&self, answer: &Answer) {
        self.change(|line| {
            line.stats = Some(answer.stats.clone());
            if line.shows_text {
                let calls =
                    answer.tool_calls.iter().map(|it| format!("{}({})", it.name, it.arguments));
                let parts = [answer.text.clone()].into_iter().chain(calls).collect::<Vec<_>>();
                line.answer = line.text(parts.join("\n").trim());
            }
        });
    }

    /// What the client is told in the end.
    pub fn end(&self, end: Result<&Ending, &Failure>) {
        self.change(|line| {
            line.ending = Some(match end {
                Ok(Ending::Stop | Ending::StopString(_)) => "stop",
                Ok(Ending::Length) => "length",
                Ok(Ending::Calls) => "tool_calls",
                Err(_) if line.started.is_some() => "failed",
                Err(_) => "refused",
            });
            let failure = end.err().filter(|failure| line.shows_text || !failure.may_quote());
            line.error = failure.map(|it| line.excerpt(&it.wording(Dialect::Ollama), TEXT_BYTES));
        });
    }
}

impl Line {
    /// The start of a client's text, without the key.
    fn excerpt(&self, text: &str, most_bytes: usize) -> String {
        let text = self.key.as_ref().map_or_else(|| text.into(), |key| text.replace(key, "[key]"));
        let (start, rest) = text.split_at(text.floor_char_boundary(most_bytes));
        format!("{start}{}", if rest.is_empty() { "" } else { "..." })
    }

    fn text(&self, text: &str) -> Option<String> {
        self.shows_text.then(|| self.excerpt(text, TEXT_BYTES))
    }

    fn is_sign_due(&mut self, first_pause: Duration, pause: Duration) -> bool {
        let (since, pause) =
            self.signed.map_or((self.started, first_pause), |at| (Some(at), pause));
        let is_due = since.is_some_and(|since| since.elapsed() >= pause);
        self.signed = is_due.then(Instant::now).or(self.signed);
        is_due
    }

    fn read(&mut self, read_tokens: usize, total_tokens: usize) {
        self.read_tokens = Some(read_tokens);
        if (1..total_tokens).contains(&read_tokens) && self.is_sign_due(FIRST_PAUSE, READING_PAUSE)
        {
            let left = (total_tokens - read_tokens) as f64 / read_tokens as f64;
            let seconds_left = (seconds_since(self.started) * left).ceil() as u64;
            let (request, reused_tokens) = (self.number, self.reused_tokens);
            info!(request, reused_tokens, read_tokens, total_tokens, seconds_left, "reading");
        }
    }

    fn write_token(&mut self) {
        *self.written_tokens.get_or_insert_default() += 1;
        if self.is_sign_due(WRITING_PAUSE, WRITING_PAUSE) {
            info!(request = self.number, written_tokens = self.written_tokens, "writing");
        }
    }

    /// A poll that succeeds, or is given up, is no news. Nor is one that has just failed alike.
    fn is_news(&self, status: u16) -> bool {
        if !self.is_poll || status < 400 || status == CLIENT_LEFT {
            return !self.is_poll;
        }
        let mut failing = locked(&FAILING_POLLS);
        failing.retain(|(at, ..)| at.elapsed() < POLL_PAUSE);
        let is_news = failing.len() < MOST_FAILING_POLLS
            && !failing
                .iter()
                .any(|(_, route, earlier)| *route == self.route && *earlier == status);
        failing.extend(is_news.then(|| (Instant::now(), self.route.clone(), status)));
        is_news
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let (status, stats) = (self.status.unwrap_or(CLIENT_LEFT), self.stats.as_ref());
        if !self.is_news(status) {
            return;
        }
        let was_awaited = self.status.is_none() || self.number.is_some();
        info!(
            route = self.route,
            status,
            request = self.number,
            model = self.model,
            ending = self.ending.or(was_awaited.then_some("cancelled")),
            seconds = rounded(seconds_since(self.arrived)),
            reused_tokens = self.reused_tokens,
            first_difference = stats.and_then(|stats| stats.first_difference),
            read_tokens = self.read_tokens,
            read_per_second = stats.map(|stats| rounded(stats.prefill_tokens_per_second)),
            written_tokens = self.written_tokens,
            written_per_second = stats.map(|stats| rounded(stats.decode_tokens_per_second)),
            error = self.error,
            question = self.question,
            answer = self.answer,
        );
    }
}

fn seconds_since(start: Option<Instant>) -> f64 {
    start.map_or(0.0, |start| start.elapsed().as_secs_f64())
}

fn rounded(figure: f64) -> f64 {
    (figure * 100.0).round() / 100.0
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
