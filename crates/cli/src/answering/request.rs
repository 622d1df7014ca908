//! What is to be answered, and the answer. Both are the same alone as through a server.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use spillway_engine::{Model, Prompt, Role};

use crate::answer_flags::AnswerFlags;
use crate::input;
use crate::message::Message;

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Raw(&'a str),
    /// Without the system message.
    Messages(&'a [Message]),
}

pub struct Request<'a> {
    pub input: Input<'a>,
    pub flags: &'a AnswerFlags,
    pub schema: Option<&'a Value>,
}

impl Request<'_> {
    pub fn messages(&self) -> &[Message] {
        if let Input::Messages(messages) = self.input { messages } else { &[] }
    }

    pub fn prompt(&self, model: &Model) -> Result<Prompt> {
        if let Input::Raw(text) = self.input {
            input::check_length(model, text.len())?;
            return Ok(model.raw_prompt(text)?);
        }
        input::check_length(model, self.messages().iter().map(|each| each.content.len()).sum())?;
        let system = self.system();
        let messages = system.iter().chain(self.messages()).map(Message::for_engine);
        let mut options = self.flags.chat_options();
        options.schema = self.schema.cloned();
        Ok(model.chat_prompt(&Vec::from_iter(messages), &options)?)
    }

    /// The fields of `/owner/answer` that say the same.
    pub fn json(&self) -> Value {
        let (mut body, system) = (json!(self.flags), self.system());
        match self.input {
            Input::Raw(text) => body["raw"] = text.into(),
            Input::Messages(messages) => {
                body["messages"] = json!(Vec::from_iter(system.iter().chain(messages)))
            }
        }
        body["schema"] = self.schema.cloned().into();
        body
    }

    fn system(&self) -> Option<Message> {
        self.flags.system.as_ref().map(|text| Message::new(Role::System, text))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Whole,
    Cancelled,
    MaxTokens,
    FullContext,
}

pub struct Answer {
    /// What `--json` prints.
    pub json: Value,
    pub ending: Ending,
    /// The URL of the server that gave it.
    pub server: Option<String>,
}

impl Answer {
    pub fn new(json: Value, request: &Request, server: Option<String>) -> Self {
        let tokens = json["tokens"].as_array().map(Vec::len);
        let ending = match json["finish_reason"].as_str() {
            Some("cancelled") => Ending::Cancelled,
            Some("length") if tokens == request.flags.max_tokens => Ending::MaxTokens,
            Some("length") => Ending::FullContext,
            _ => Ending::Whole,
        };
        Self { json, ending, server }
    }

    /// None if it was stopped before its first token.
    pub fn message(&self) -> Option<Message> {
        let text = |field| String::deserialize(&self.json[field]).unwrap_or_default();
        let message = Message::new(Role::Assistant, text("text"));
        let is_unbegun = self.ending == Ending::Cancelled && self.json["tokens"][0].is_null();
        (!is_unbegun).then(|| Message { reasoning: text("reasoning"), ..message })
    }
}
