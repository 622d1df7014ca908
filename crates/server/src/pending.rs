//! An accepted request, from its place in the engine's queue to the next prompt that is expected.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use spillway_engine::{ChatOptions, FinishReason, Message, Prompt, Role, Ticket};
use tokio::runtime::Handle;

use crate::App;
use crate::admission::{Wait, in_turn, readable_prompt};
use crate::failure::{Failure, Kind, Result};
use crate::inbox::{Inbox, News};
use crate::limits::Share;
use crate::log::Entry;
use crate::reply::Outcome;
use crate::request::Request;
use crate::weight::Weight;

/// Dropping it cancels the answer.
pub struct Pending {
    pub prompt_tokens: usize,
    pub log: Entry,
    inbox: Inbox,
    history: Option<History>,
    /// A request with images, since the damage of one may show only when the engine decodes it.
    original: Option<Box<(Request, Prompt)>>,
    /// The same request on its way back into the queue, with a note in that image's place.
    retry: Option<BoxFuture<'static, Result<Pending>>>,
    app: Arc<App>,
    open: Option<Open>,
    ticket: Option<Ticket>,
    _share: Share,
}

struct History {
    messages: Vec<Message>,
    options: ChatOptions,
    _share: Share,
}

/// Counts among [`App::open_requests`].
struct Open(Arc<App>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.open_requests.fetch_sub(1, Ordering::Relaxed);
        if self.0.is_spent()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(in_turn(self.0.clone(), |app, _| {
                app.unload_if_spent();
                Ok(())
            }));
        }
    }
}

impl Pending {
    pub fn submit(app: &Arc<App>, mut request: Request, wait: &Wait) -> Result<Self> {
        let prompt = readable_prompt(app, &mut request, wait)?;
        Self::enqueue(app, request, prompt)
    }

    pub fn enqueue(app: &Arc<App>, mut request: Request, prompt: Prompt) -> Result<Self> {
        let (sampling, prompt_tokens) = (request.bounded_sampling(), prompt.tokens().len());

        // A prompt holds its schemas and tools, to check the answer against them.
        let mut weight = Weight::default();
        weight.add_options(&request.options);
        sampling.stop.iter().for_each(|text| weight.add_text(text));
        let mut bytes =
            weight.held_bytes() + size_of_val(prompt.tokens()) + size_of_val(&*sampling.logit_bias);
        request.messages.iter().for_each(|message| weight.add_message(message));
        let has_images = request.messages.iter().any(|message| !message.images.is_empty());
        let kept_prompt = has_images.then(|| prompt.clone());
        bytes += if has_images { bytes + weight.held_bytes() } else { 0 };
        let full =
            || Failure::new(Kind::Busy, "the queue is full of long prompts. Try again shortly.");
        let share = app.pools.prompts.try_take(bytes).ok_or_else(full)?;
        let (inbox, listener) =
            Inbox::new(request.stream || request.is_watched, request.log.clone());
        request.log.submit(&app.settings.model_name, request.question());
        let ticket = app.service.submit(prompt, sampling, listener)?;

        // Reading ahead only saves time, so without room it is skipped.
        let room = app.pools.histories.try_take(weight.held_bytes()).filter(|_| !request.one_off);
        let history = room.map(|share| {
            // Only a request with images is kept as well.
            let (messages, options) = match has_images {
                true => (request.messages.clone(), request.options.clone()),
                false => (take(&mut request.messages), take(&mut request.options)),
            };
            History { messages, options, _share: share }
        });
        app.open_requests.fetch_add(1, Ordering::Relaxed);
        app.set_expired(request.unloads);
        Ok(Self {
            prompt_tokens,
            log: request.log.clone(),
            inbox,
            history,
            original: kept_prompt.map(|prompt| Box::new((request, prompt))),
            retry: None,
            app: app.clone(),
            open: Some(Open(app.clone())),
            ticket: Some(ticket),
            _share: share,
        })
    }

    /// Ends the answer as a limit would.
    pub fn cut_short(&mut self) {
        self.ticket = None;
    }

    /// It may be empty. Nothing is lost if the wait is given up.
    pub async fn next(&mut self) -> News {
        if let Some(retry) = &mut self.retry {
            match retry.await {
                Ok(pending) => *self = pending,
                Err(failure) => return failure.into(),
            }
        }
        let mut news = self.inbox.next().await;
        if let (Some(Ok(answer)), None) = (&mut news.end, &self.ticket) {
            answer.finish_reason = FinishReason::Length;
        }
        let is_damaged = |prompt| !self.app.service.unreadable_images(prompt).is_empty();
        if matches!(news.end, Some(Err(_)))
            && let Some(original) = self.original.take()
            && is_damaged(&original.1)
        {
            // A change of model waits for the open requests while it holds the turn.
            self.app.set_expired(false);
            (news.end, self.open, self.history) = (None, None, None);
            let submit = |app: &Arc<App>, wait: &Wait| Self::submit(app, original.0, wait);
            self.retry = Some(in_turn(self.app.clone(), submit).boxed());
        }
        news
    }

    /// A person will now take a while to reply, so the engine can read the conversation as the
    /// template will rewrite it.
    pub fn read_ahead(&mut self, outcome: &Outcome) {
        let Some(mut history) = self.history.take().filter(|_| outcome.ends_the_turn()) else {
            return;
        };
        history.messages.push(as_returned(&history.messages, outcome));
        let work = move |app: &Arc<App>, _: &Wait| {
            let History { messages, options, _share } = history;
            app.service.prepare(app.service.model().history_prompt(&messages, &options)?);
            Ok(())
        };
        tokio::spawn(in_turn(self.app.clone(), work));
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
