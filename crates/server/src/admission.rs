//! From a request to a prompt that the engine can read.

use std::sync::{Arc, Weak};

use spillway_engine::Prompt;

use crate::App;
use crate::failure::{Failure, Kind, Result};
use crate::limits;
use crate::request::{Raw, Request};
use crate::weight::Weight;

/// Tells work whether anyone still waits for it.
pub struct Wait(Weak<()>);

impl Wait {
    pub fn is_given_up(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// Runs `work` on the one thread that parses and renders. A request that is dropped while it waits
/// for its turn costs nothing.
pub async fn in_turn<T: Send + 'static>(
    app: Arc<App>,
    work: impl FnOnce(&Arc<App>, &Wait) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (turn, waiter) = (app.pools.rendering.take(1).await, Arc::new(()));
    let wait = Wait(Arc::downgrade(&waiter));
    let done = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work(&app, &wait)
    });
    done.await.unwrap_or_else(|error| Err(Failure::new(Kind::Internal, error)))
}

/// Refuses what no model could answer.
pub fn check(app: &App, request: &Request) -> Result<()> {
    check_size(app, request)?;
    Ok(app.service.model().check_chat(&request.messages, &request.options)?)
}

fn check_size(app: &App, request: &Request) -> Result<()> {
    let mut weight = Weight::default();
    weight.add_options(&request.options);
    request.messages.iter().for_each(|message| weight.add_message(message));
    request.raw.iter().flat_map(Raw::texts).for_each(|text| weight.add_text(text));
    if weight.text_bytes <= limits::TEXT_BYTES && weight.word_bytes <= limits::WORD_BYTES {
        return Ok(());
    }
    let (text, word) = (limits::TEXT_BYTES >> 20, limits::WORD_BYTES >> 10);
    let message = format!(
        "That is an estimate: the text is over {text} MiB, or has a word of over {word} KiB. Shorten it."
    );
    Err(too_long(app, weight.text_bytes / 4, &message))
}

fn too_long(app: &App, tokens: usize, message: &str) -> Failure {
    let context = app.service.context();
    Failure::new(Kind::TooLong { tokens: tokens.max(context), context }, message)
}

/// A prompt that is far beyond `most_tokens` may be refused before it is made.
pub fn prompt(app: &App, request: &Request, most_tokens: usize, wait: &Wait) -> Result<Prompt> {
    check_size(app, request)?;
    let (model, Request { messages, options, .. }) = (app.service.model(), request);
    let prompt = match &request.raw {
        None => model.chat_prompt_within(messages, options, most_tokens, &|| wait.is_given_up()),
        Some(Raw::Text(text)) => model.raw_prompt(text),
        Some(Raw::Tokens(tokens)) => Ok(Prompt::from_tokens(tokens.clone())),
        Some(Raw::Infill(infill)) => model.infill_prompt(infill),
        Some(Raw::Sample { text, has_start, has_controls }) => {
            let start =
                if *has_start { model.raw_prompt("")?.tokens().to_vec() } else { Vec::new() };
            let tokens =
                if *has_controls { model.tokenize(text) } else { model.tokenize_plain(text) };
            Ok(Prompt::from_tokens([start, tokens?].concat()))
        }
    };
    prompt.map_err(|error| match error.estimated_tokens() {
        Some(tokens) => too_long(app, tokens, "That is an estimate. Shorten the conversation."),
        None => error.into(),
    })
}

/// The prompt, if it leaves room for an answer, with notes for the images that cannot be read.
pub fn readable_prompt(app: &App, request: &mut Request, wait: &Wait) -> Result<Prompt> {
    let context = app.service.context();
    let mut made = prompt(app, request, context, wait)?;
    let unreadable = app.service.unreadable_images(&made);
    if !unreadable.is_empty() {
        request.leave_out_images(&unreadable)?;
        made = prompt(app, request, context, wait)?;
    }
    // Otherwise minutes would go into reading a prompt that leaves the summary no room.
    let summary_tokens = if request.is_summary { (context / 16).min(4096) } else { 0 };
    if made.tokens().len() + summary_tokens >= context {
        let message = "Shorten the conversation, or start the server with a larger --context.";
        return Err(too_long(app, made.tokens().len(), message));
    }
    Ok(made)
}
