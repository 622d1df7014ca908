//! From a body to a place in the engine's queue, and back to the next prompt that is expected.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use spillway_engine::{ChatOptions, Message, Prompt, Role, Ticket};

use crate::App;
use crate::failure::{Failure, Kind, Result};
use crate::inbox::Inbox;
use crate::limits::{self, Share};
use crate::reply::Outcome;
use crate::request::{Raw, Request};
use crate::weight::Weight;

/// Runs `work` on the one thread that parses and renders. A request that is dropped while it waits
/// for its turn costs nothing.
pub async fn in_turn<T: Send + 'static>(
    app: &Arc<App>,
    work: impl FnOnce(&Arc<App>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (turn, app) = (app.pools.rendering.take(1).await, app.clone());
    let done = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work(&app)
    });
    done.await.unwrap_or_else(|error| Err(Failure::new(Kind::Internal, error)))
}

pub fn prompt(app: &App, request: &Request) -> Result<Prompt> {
    let mut weight = Weight::default();
    weight.add_options(&request.options);
    request.messages.iter().for_each(|message| weight.add_message(message));
    if let Some(Raw::Text(text)) = &request.raw {
        weight.add_text(text);
    }
    if !can_render(&weight) {
        let (context, text, word) =
            (app.service.context(), limits::TEXT_BYTES >> 20, limits::WORD_BYTES >> 10);
        let tokens = (weight.text_bytes / 4).max(context);
        let message = format!(
            "That is an estimate: the text is over {text} MiB, or has a word of over {word} KiB. Shorten it."
        );
        return Err(Failure::new(Kind::TooLong { tokens, context }, message));
    }
    let model = app.service.model();
    Ok(match &request.raw {
        None => model.chat_prompt(&request.messages, &request.options)?,
        Some(Raw::Text(text)) => model.raw_prompt(text)?,
        Some(Raw::Tokens(tokens)) => Prompt::from_tokens(tokens.clone()),
    })
}

fn can_render(weight: &Weight) -> bool {
    weight.text_bytes <= limits::TEXT_BYTES && weight.word_bytes <= limits::WORD_BYTES
}

/// An accepted request. Dropping it cancels the answer.
pub struct Job {
    pub inbox: Inbox,
    pub prompt_tokens: usize,
    history: Option<History>,
    app: Arc<App>,
    _ticket: Ticket,
    _share: Share,
}

struct History {
    messages: Vec<Message>,
    options: ChatOptions,
    _share: Share,
}

pub fn submit(app: &Arc<App>, request: Request) -> Result<Job> {
    let sampling = request.bounded_sampling();
    sampling.check()?;
    let prompt = prompt(app, &request)?;
    let (prompt_tokens, context) = (prompt.tokens().len(), app.service.context());
    if prompt_tokens >= context {
        let message = "Shorten the conversation, or start the server with a larger --context.";
        return Err(Failure::new(Kind::TooLong { tokens: prompt_tokens, context }, message));
    }

    // A prompt holds its schemas and tools, to check the answer against them.
    let mut weight = Weight::default();
    weight.add_options(&request.options);
    sampling.stop.iter().for_each(|text| weight.add_text(text));
    let bytes =
        weight.held_bytes() + size_of_val(prompt.tokens()) + size_of_val(&*sampling.logit_bias);
    let full = || Failure::new(Kind::Busy, "the queue is full of long prompts. Try again shortly.");
    let share = app.pools.prompts.try_take(bytes).ok_or_else(full)?;
    let (inbox, listener) = Inbox::new(request.stream);
    let ticket = app.service.submit(prompt, sampling, listener)?;

    let Request { messages, options, one_off, .. } = request;
    messages.iter().for_each(|message| weight.add_message(message));
    // Reading ahead only saves time, so without room it is skipped.
    let history = app.pools.histories.try_take(weight.held_bytes()).filter(|_| !one_off);
    let history = history.map(|share| History { messages, options, _share: share });
    app.open_requests.fetch_add(1, Ordering::Relaxed);
    Ok(Job { inbox, prompt_tokens, history, app: app.clone(), _ticket: ticket, _share: share })
}

impl Job {
    /// A person will now take a while to reply, so the engine can read the conversation as the
    /// template will rewrite it.
    pub fn read_ahead(&mut self, outcome: &Outcome) {
        let Some(mut history) = self.history.take().filter(|_| outcome.ends_the_turn()) else {
            return;
        };
        history.messages.push(as_returned(&history.messages, outcome));
        let app = self.app.clone();
        let work = move |app: &Arc<App>| {
            let History { messages, options, _share } = history;
            app.service.prepare(app.service.model().history_prompt(&messages, &options)?);
            Ok(())
        };
        tokio::spawn(async move { in_turn(&app, work).await });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.app.open_requests.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The answer as this client will send it back. One whose earlier answers all came back without
/// reasoning will drop it again.
fn as_returned(earlier: &[Message], outcome: &Outcome) -> Message {
    let mut answers = earlier.iter().filter(|message| message.role == Role::Assistant).peekable();
    let returns_reasoning =
        answers.peek().is_none() || answers.any(|answer| answer.reasoning.is_some());
    let mut message = Message::new(Role::Assistant, &outcome.text);
    if returns_reasoning && !outcome.reasoning.is_empty() {
        message.reasoning = Some(outcome.reasoning.clone());
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::outcome;

    #[test]
    fn reasoning_is_read_ahead_unless_the_client_has_been_dropping_it() {
        let (asked, bare) = (Message::new(Role::User, "a"), Message::new(Role::Assistant, "b"));
        let whole = as_returned(std::slice::from_ref(&asked), &outcome());
        assert_eq!(whole.reasoning, Some(outcome().reasoning));
        assert_eq!(as_returned(&[whole.clone(), bare.clone(), asked.clone()], &outcome()), whole);
        assert_eq!(as_returned(&[bare, asked], &outcome()).reasoning, None);
    }
}
