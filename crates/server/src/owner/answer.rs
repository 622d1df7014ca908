//! `/owner/answer`: what `spillway run` would answer alone. None of the server's defaults apply, and
//! a request is refused where a dialect would get a note in an image's place.

use std::io;
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request as HttpRequest, State};
use axum::response::Response;
use futures_util::future::{Either, select};
use futures_util::stream;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spillway_engine::{Answer, FinishReason, Message};
use tokio::sync::broadcast;
use tokio::time::timeout;

use crate::App;
use crate::admission::{self, Wait, in_turn};
use crate::body::{self, Received};
use crate::failure::{Dialect, Failure, Result};
use crate::field::Field;
use crate::host::{Host, Need};
use crate::log::Entry;
use crate::names;
use crate::pending::Pending;
use crate::relay::unbuffered;
use crate::reply::{Outcome, Piece};
use crate::request::{Raw, Request, role};

/// The room that `run` plans for an answer when it is alone.
const ANSWER_TOKENS: usize = 2048;

/// A line of the stream.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Update {
    /// The first line, and the keep-alive.
    Alive,
    /// The request has left the queue.
    Started,
    Prefill {
        done_tokens: usize,
        total_tokens: usize,
    },
    Reasoning(String),
    Text(String),
    /// An [`Answer`]. It is the last line, or else an error is.
    Answer(Value),
    Error(String),
}

pub async fn answer(
    State((host, cancellations)): State<(Host, broadcast::Sender<String>)>,
    http: HttpRequest,
) -> Response {
    let (app, cancellations) = (host.app(), cancellations.subscribe());
    let keep_alive = app.settings.keep_alive;
    let log = http.extensions().get().cloned().unwrap_or_default();
    let admitted = async {
        let received = body::receive(&app, http).await?;
        in_turn(app.clone(), move |_, wait| admit(&host, received, log, wait)).await
    };
    let relay = match admitted.await {
        Ok((id, pending)) => Relay { id, pending, cancellations, is_cancelled: false, keep_alive },
        Err(failure) => return failure.response(Dialect::Ollama),
    };
    let first = stream::iter([Ok(lines(&[Update::Alive]))]);
    let rest = stream::unfold(Some(relay), |relay| async {
        let mut relay = relay?;
        let updates = relay.next().await;
        let goes_on = !matches!(updates.last(), Some(Update::Answer(_) | Update::Error(_)));
        Some((Ok::<_, io::Error>(lines(&updates)), goes_on.then_some(relay)))
    });
    unbuffered("application/x-ndjson", Body::from_stream(stream::StreamExt::chain(first, rest)))
}

fn lines(updates: &[Update]) -> String {
    let line = |update| serde_json::to_string(update).expect("every key is a string") + "\n";
    updates.iter().map(line).collect()
}

fn admit(
    host: &Host,
    mut received: Received,
    log: Entry,
    wait: &Wait,
) -> Result<(String, Pending)> {
    let (tally, uploads) = (received.tally, received.uploads.take());
    let json = received.parse()?;
    let body = Field::root(&json);
    let wanted = names::meant(&host.app(), body.get("model").text()?)?.to_owned();
    let app = &host.serving(&wanted, wait, |_| Ok(Need::Weights))?;
    let mut request = Request::new(app.service.model(), tally, uploads);
    request.log = log;
    read(&body, &mut request)?;
    let (id, context) = (body.get("id").name()?.into(), body.get("context").count()?);
    drop((json, request.uploads.take()));
    let prompt = admission::prompt(app, &request, app.service.context(), wait)?;
    fit(app, &mut request, prompt.tokens().len(), context)?;
    Ok((id, Pending::enqueue(app, request, prompt)?))
}

fn read(body: &Field, request: &mut Request) -> Result<()> {
    request.raw = body.get("raw").text()?.map(|text| Raw::Text(text.into()));
    for each in body.get("messages").items()? {
        let mut message = Message::new(role(&each)?, "");
        each.get("images")
            .items()?
            .try_for_each(|image| request.add_image(&mut message, &image))?;
        message.content.push_str(each.get("content").text_or_empty()?);
        message.reasoning = each.get("reasoning").text()?.map(String::from);
        request.messages.push(message);
    }
    if let Some((_, cause)) = request.left_out.first() {
        return Err(Failure::invalid(cause));
    }
    request.read_sampling(body)?;
    request.read_max_tokens(&body.get("max_tokens"))?;
    request.read_effort(&body.get("reasoning_effort"))?;
    request.options.reasoning = body.get("no_reasoning").is_set().then_some(false);
    request.options.reasoning_budget = body.get("reasoning_budget").count()?;
    request.options.schema = body.get("schema").schema()?;
    (request.stream, request.one_off) = (true, !body.get("is_chat").is_set());
    request.finish()
}

/// Ends the answer with the `context` that was asked for. With none, it refuses a prompt that would
/// have far more room alone.
fn fit(app: &App, request: &mut Request, tokens: usize, context: Option<usize>) -> Result<()> {
    let (own, longest) = (app.service.context(), app.service.model().maximum_context());
    let limit = request.sampling.max_tokens.unwrap_or(usize::MAX);
    let room = context.unwrap_or(own).saturating_sub(tokens);
    let is_cramped =
        context.is_none() && own < longest && room < limit.min(ANSWER_TOKENS).min(own / 4);
    if room == 0 || is_cramped {
        let message =
            format!("a prompt of {tokens} tokens leaves too little of its context of {own}.");
        return Err(Failure::invalid(message));
    }
    request.sampling.max_tokens = Some(limit.min(room));
    Ok(())
}

struct Relay {
    id: String,
    pending: Pending,
    cancellations: broadcast::Receiver<String>,
    is_cancelled: bool,
    keep_alive: Duration,
}

impl Relay {
    async fn next(&mut self) -> Vec<Update> {
        if self.is_cancelled {
            self.pending.cut_short();
        }
        let news = {
            let (news, cancelled) = (pin!(self.pending.next()), pin!(self.cancellations.recv()));
            match timeout(self.keep_alive, select(cancelled, news)).await {
                Ok(Either::Right((news, _))) => news,
                Ok(Either::Left((id, _))) => {
                    self.is_cancelled |= id.is_ok_and(|id| id == self.id);
                    return vec![Update::Alive];
                }
                Err(_) => return vec![Update::Alive],
            }
        };
        let pieces = news.pieces.into_iter().map(|piece| match piece {
            Piece::Prefill { done_tokens, total_tokens } => {
                Update::Prefill { done_tokens, total_tokens }
            }
            Piece::Reasoning(text) => Update::Reasoning(text),
            Piece::Text(text, _) => Update::Text(text),
            _ => Update::Started,
        });
        pieces.chain(news.end.map(|end| self.conclude(end))).collect()
    }

    fn conclude(&mut self, end: Result<Answer>) -> Update {
        match end {
            Ok(answer) if answer.finish_reason == FinishReason::Cancelled && !self.is_cancelled => {
                Update::Error("the server stopped before the answer was whole. Ask again.".into())
            }
            Ok(mut answer) => {
                answer.stats.load_seconds = 0.0;
                if self.is_cancelled {
                    answer.finish_reason = FinishReason::Cancelled;
                }
                let json = json!(answer);
                if let Some(outcome) = Outcome::new(answer) {
                    self.pending.log.end(Ok(&outcome.ending));
                    self.pending.read_ahead(&outcome);
                }
                Update::Answer(json)
            }
            Err(failure) => {
                self.pending.log.end(Err(&failure));
                Update::Error(failure.message)
            }
        }
    }
}
