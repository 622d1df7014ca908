//! A conversation as tokens, and the places in it that later prompts will share.

use minijinja::Value;
use serde_json::json;
use spillway_tokenizer::{TokenId, Tokenizer};

use crate::guard::unmark;
use crate::jinja::is_space;
use crate::prefix::{Encoded, Text};
use crate::template::Variables;
use crate::{
    ChatOptions, Error, Message, Role, Template, ToolCall, Turn, conversation, json, syntax,
};

/// Two texts that share nothing, of which one merges with a line break before it.
const PROBES: [&str; 2] = ["a", "\nb"];
/// Marks the end of a message that is to be continued. Its space shows whether the template trims.
const CONTINUATION: &str = "\u{fdd1}continue\u{fdd1} ";

/// A conversation, ready for the model.
#[derive(Clone, Debug)]
pub struct Prompt {
    /// The whole prompt. The template writes any BOS token itself, so nothing is to be added.
    pub tokens: Vec<TokenId>,
    /// The prefix of every conversation with this system prompt and these tools; 0 if it has neither.
    pub system_tokens: usize,
    /// The prefix that the next prompt repeats, whatever the answer, if the template keeps the history.
    pub stable_tokens: usize,
    pub turn: Turn,
}

/// A conversation as the template is given it.
struct Draft<'a> {
    template: &'a Template,
    messages: Vec<Value>,
    /// How many of them are the instructions at the start.
    instructions: usize,
    variables: Variables,
    continues: bool,
    limit_bytes: usize,
}

impl Template {
    /// The prompt as text. Text cannot say which control tokens came from the messages, so a model
    /// is given the result of [`Self::prompt`] instead.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String, Error> {
        Ok(Draft::new(self, messages, options, usize::MAX)?.prompt()?.text)
    }

    /// The prompt as tokens. A control token spelled in a message, a tool or a variable stays text.
    /// A text longer than `limit_bytes` is refused before it is encoded.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
        limit_bytes: usize,
    ) -> Result<Prompt, Error> {
        if messages.is_empty() {
            return Err(Error::Invalid("the conversation is empty. Send at least one message."));
        }
        let mut draft = Draft::new(self, messages, options, limit_bytes)?;
        let text = draft.prompt()?;
        let turn = Turn::new(self, tokenizer, options, &text.text, draft.continues)?;
        let encoded = Encoded::new(tokenizer, &text);
        let stable_tokens = if draft.continues {
            encoded.tokens.len()
        } else {
            draft.stable_tokens(&encoded, options)
        };
        let system_tokens = draft.system_tokens(&encoded, options).min(stable_tokens);
        Ok(Prompt { tokens: encoded.tokens, system_tokens, stable_tokens, turn })
    }

    /// The tokens that a prompt starts with if a user's message follows these, and their
    /// [`Prompt::system_tokens`].
    pub fn history(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
        limit_bytes: usize,
    ) -> Result<(Vec<TokenId>, usize), Error> {
        let options = &ChatOptions { continue_last: false, ..options.clone() };
        let draft = Draft::new(self, messages, options, limit_bytes)?;
        let [one, other] =
            PROBES.map(|text| draft.with(draft.messages.len(), &[Message::new(Role::User, text)]));
        let one = one?;
        let mut encoded = Encoded::new(tokenizer, &one);
        let (shared, system_tokens) =
            (encoded.shared_tokens(&other?), draft.system_tokens(&encoded, options));
        encoded.tokens.truncate(shared);
        Ok((encoded.tokens, system_tokens.min(shared)))
    }
}

impl<'a> Draft<'a> {
    fn new(
        template: &'a Template,
        messages: &[Message],
        options: &ChatOptions,
        limit_bytes: usize,
    ) -> Result<Self, Error> {
        options.check()?;
        messages.iter().try_for_each(Message::check)?;
        let (message_bytes, schema_bytes) =
            (messages.iter().map(Message::bytes).sum::<usize>(), options.bytes());
        if message_bytes + schema_bytes > limit_bytes {
            return Err(Error::TooLong { limit_bytes });
        }
        let lesson = (!options.tools.is_empty() && !template.calls_tools()).then(|| {
            let tools: Vec<_> =
                options.tools.iter().map(|tool| json::dumps(&tool.to_json()["function"])).collect();
            syntax::instructions(&tools)
        });
        let mut messages = conversation::adapt(template, messages, lesson);
        let mut continues = false;
        if options.continue_last {
            let last =
                messages.pop_if(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
            let mut last = last.ok_or(Error::Invalid(
                "only an assistant's text can be continued. End the conversation with one.",
            ))?;
            continues = !last.content.is_empty();
            last.content.push_str(CONTINUATION);
            messages.extend(continues.then_some(last));
        }
        Ok(Self {
            template,
            instructions: messages.iter().take_while(|message| message.is_instruction()).count(),
            variables: template.variables(options, &messages, schema_bytes),
            messages: messages.into_iter().map(|message| template.message(&message)).collect(),
            continues,
            limit_bytes,
        })
    }

    fn prompt(&mut self) -> Result<Text, Error> {
        let mut text = match self.run(self.messages.clone(), !self.continues) {
            // Qwen's template looks for a user's query, and an agent's history may have none.
            Err(refusal @ Error::Refused(_)) => {
                self.messages.insert(
                    self.instructions,
                    self.template.message(&Message::new(Role::User, "")),
                );
                self.run(self.messages.clone(), !self.continues).or(Err(refusal))?
            }
            text => text?,
        };
        if self.continues {
            let end = text
                .text
                .rfind(CONTINUATION.trim_end())
                .ok_or_else(|| Error::Refused("it drops the message to be continued".into()))?;
            let keeps_space = text.text[end..].starts_with(CONTINUATION);
            text.text.truncate(if keeps_space {
                end
            } else {
                text.text[..end].trim_end_matches(is_space).len()
            });
        }
        Ok(text)
    }

    fn system_tokens(&self, prompt: &Encoded, options: &ChatOptions) -> usize {
        if self.instructions == 0 && options.tools.is_empty() {
            return 0;
        }
        let others = PROBES
            .iter()
            .map(|text| self.with(self.instructions, &[Message::new(Role::User, *text)]));
        others.map(|other| other.map_or(0, |other| prompt.shared_tokens(&other))).min().unwrap_or(0)
    }

    /// The answers that are tried have no reasoning, since with it a history follows the prompt
    /// at least as far.
    fn stable_tokens(&self, prompt: &Encoded, options: &ChatOptions) -> usize {
        let history =
            self.run(self.messages.clone(), false).map_or(0, |text| prompt.shared_tokens(&text));
        let said = [Message::new(Role::Assistant, PROBES[1]), Message::new(Role::User, PROBES[0])];
        let mut called = [Message::new(Role::Assistant, ""), Message::new(Role::Tool, PROBES[0])];
        called[0].tool_calls.push(ToolCall::new("a", "a", json!({})));
        let answers = [Some(said), Some(called).filter(|_| !options.tools.is_empty())];
        let others = answers
            .iter()
            .flatten()
            .filter_map(|answer| self.with(self.messages.len(), answer).ok());
        others
            .map(|other| prompt.shared_tokens(&other))
            .filter(|&shared| shared >= history)
            .min()
            .unwrap_or(history)
    }

    /// The prompt of so many of the messages, and then some more.
    fn with(&self, count: usize, more: &[Message]) -> Result<Text, Error> {
        let more = more.iter().map(|message| self.template.message(message));
        self.run(self.messages[..count].iter().cloned().chain(more).collect(), true)
    }

    fn run(&self, messages: Vec<Value>, opens_answer: bool) -> Result<Text, Error> {
        let (text, marks) = unmark(&self.template.run(
            messages,
            &self.variables,
            opens_answer,
            self.limit_bytes,
        )?);
        Ok(Text { text, marks })
    }
}
