//! The one request that every dialect is translated to, and the parts that dialects have in common.

use serde_json::{Value, json};
use spillway_engine::{
    ChatOptions, Effort, Image, Message, Model, Role, Sampling, TokenId, Tool, ToolCall, ToolChoice,
};

use crate::failure::{Failure, Result};
use crate::field::Field;
use crate::limits;
use crate::scanner::Tally;
use crate::uploads::{Cause, Uploads};

const BETWEEN_PARTS: &str = "\n\n";
const IMAGE_PARTS: [&str; 3] = ["image", "image_url", "input_image"];

const MISPLACED: &str =
    "an image must be a part of a user's message or of a tool's result. Move it.";
const UNREADABLE: &str = "audio, video and files are not supported. Send text.";

/// What is to be continued as it is, in place of a conversation.
#[derive(Debug, PartialEq)]
pub enum Raw {
    Text(String),
    Tokens(Vec<TokenId>),
}

pub struct Request {
    pub messages: Vec<Message>,
    pub raw: Option<Raw>,
    pub options: ChatOptions,
    pub sampling: Sampling,
    pub stream: bool,
    /// No later request will build on this one.
    pub one_off: bool,
    /// How many messages came before the last attachment that was left out, and why it was.
    last_attachment: Option<(usize, Cause)>,
    /// Or why the model reads no images.
    uploads: Result<Uploads, Cause>,
    tally: Tally,
}

impl Request {
    pub fn new(model: &Model, tally: Tally, uploads: Option<Uploads>) -> Self {
        let vision = model.check_vision().map_err(|error| error.to_string());
        Self {
            messages: Vec::new(),
            raw: None,
            options: ChatOptions::default(),
            sampling: model.sampling(),
            stream: false,
            one_off: false,
            last_attachment: None,
            uploads: vision.and(uploads.ok_or(UNREADABLE.into())),
            tally,
        }
    }

    /// The next message, from a string, a list of parts, or nothing.
    pub fn message(&mut self, role: Role, content: &Field) -> Result<Message> {
        let mut message = Message::new(role, "");
        self.add_content(&mut message, content)?;
        Ok(message)
    }

    pub fn add_content(&mut self, message: &mut Message, content: &Field) -> Result<()> {
        match content.value {
            Value::Array(_) => content.items()?.try_for_each(|part| self.add_part(message, &part)),
            _ => self.content(content).map(|text| add_text(message, &text)),
        }
    }

    pub fn add_part(&mut self, message: &mut Message, part: &Field) -> Result<()> {
        if !IMAGE_PARTS.iter().any(|kind| part.value["type"] == *kind) {
            return self.part(part).map(|text| add_text(message, &text));
        }
        let (url, source) = (part.get("image_url"), part.get("source"));
        let url = if url.value.is_object() { url.get("url") } else { url };
        self.add_image(message, &url.or(source.get("data")).or(source.get("url")))
    }

    /// Adds the image that a string of base64 or a URL gives, or else a note in its place.
    pub fn add_image(&mut self, message: &mut Message, source: &Field) -> Result<()> {
        match self.image(message.role, source.text_or_empty()?) {
            Ok(image) => message.push_image(image),
            Err(cause) => add_text(message, &self.attachment("An image", cause)),
        }
        Ok(())
    }

    fn image(&mut self, role: Role, source: &str) -> Result<Image, Cause> {
        let uploads = self.uploads.as_mut().map_err(|cause| cause.clone())?;
        match source {
            _ if !role.shows_images() => Err(MISPLACED.into()),
            "" => Err("the image has no data. Send it in base64, as a data: URL.".into()),
            _ => uploads.image(source),
        }
    }

    /// The text of a string, a list of parts, or nothing, for the next message.
    pub fn content(&mut self, content: &Field) -> Result<String> {
        match content.value {
            Value::Null | Value::String(_) => Ok(content.text_or_empty()?.into()),
            Value::Array(_) => content.items()?.try_fold(String::new(), |mut text, part| {
                append(&mut text, &self.part(&part)?);
                Ok(text)
            }),
            _ => Err(content.must_be("a string or a list of parts")),
        }
    }

    fn part(&mut self, part: &Field) -> Result<String> {
        if let Value::String(text) = part.value {
            return Ok(text.clone());
        }
        let source = part.get("source");
        let text = match part.kind()? {
            "" | "text" | "input_text" | "output_text" | "summary_text" | "reasoning_text" => {
                part.get("text")
            }
            "refusal" => part.get("refusal"),
            "tool_reference" => part.get("tool_name"),
            "search_result" => return self.content(&part.get("content")),
            "document" if source.value["type"] == "text" => source.get("data"),
            "document" if source.value["type"] == "content" => {
                return self.content(&source.get("content"));
            }
            kind if IMAGE_PARTS.contains(&kind) => {
                return Ok(self.attachment("An image", MISPLACED));
            }
            "document" | "file" | "input_file" => return Ok(self.attachment("A file", UNREADABLE)),
            "audio" | "input_audio" | "video_url" => {
                return Ok(self.attachment("A recording", UNREADABLE));
            }
            // Such as the traces of another server's hosted tools.
            _ => return Ok(part.value["text"].as_str().unwrap_or_default().into()),
        };
        Ok(text.text_or_empty()?.into())
    }

    /// The note that stands for an attachment of the next message. The cause is not in it, since it
    /// may change from turn to turn, and the prefix would be lost.
    fn attachment(&mut self, what: &str, cause: impl Into<Cause>) -> String {
        self.last_attachment = Some((self.messages.len(), cause.into()));
        format!("[{what} was left out: it cannot be shown to this model.]")
    }

    pub fn push_result(&mut self, id: &Field, mut message: Message) -> Result<()> {
        message.tool_call_id = id.text()?.map(String::from);
        self.messages.push(message);
        Ok(())
    }

    pub fn call(&mut self, id: &Field, name: &str, arguments: &Field) -> Result<ToolCall> {
        let arguments = match arguments.value {
            Value::Null => json!({}),
            Value::String(text) => self.tally.add(text).map(|()| text.as_str().into())?,
            value => value.clone(),
        };
        Ok(ToolCall::new(id.text_or_empty()?, name, arguments))
    }

    /// Offers the model a tool with a `name` and a `description`.
    pub fn offer(&mut self, definition: &Field, parameters: &Field) -> Result<&mut Tool> {
        let parameters =
            parameters.schema()?.unwrap_or_else(|| json!({"type": "object", "properties": {}}));
        let mut tool = Tool::new(definition.get("name").name()?, parameters);
        tool.description = definition.get("description").text()?.map(String::from);
        self.options.tools.push(tool);
        Ok(self.options.tools.last_mut().expect("it was just added"))
    }

    /// The settings that are spelled alike wherever they are known.
    pub fn read_sampling(&mut self, fields: &Field) -> Result<()> {
        let sampling = &mut self.sampling;
        for (name, setting) in [
            ("temperature", &mut sampling.temperature),
            ("top_p", &mut sampling.top_p),
            ("min_p", &mut sampling.min_p),
            ("presence_penalty", &mut sampling.presence_penalty),
            ("frequency_penalty", &mut sampling.frequency_penalty),
        ] {
            *setting = fields.get(name).number()?.unwrap_or(*setting);
        }
        let repetition = fields.get("repetition_penalty").or(fields.get("repeat_penalty"));
        sampling.repetition_penalty = repetition.number()?.unwrap_or(sampling.repetition_penalty);
        if fields.get("top_k").is_set() {
            sampling.top_k = fields.get("top_k").limit()?.unwrap_or(0);
        }
        // Several clients send -1 for a random seed.
        let seed = fields.get("seed").integer()?.filter(|&seed| seed != -1);
        sampling.seed = seed.map(|seed| seed as u64);
        let stop = fields.get("stop").or(fields.get("stop_sequences"));
        sampling.stop = match stop.value {
            Value::String(text) => vec![text.clone()],
            _ => {
                stop.items()?.map(|item| Ok(item.text_or_empty()?.into())).collect::<Result<_>>()?
            }
        };
        sampling.stop.retain(|text| !text.is_empty());
        Ok(())
    }

    pub fn read_effort(&mut self, effort: &Field) -> Result<()> {
        let Some(name) = effort.text()? else { return Ok(()) };
        self.options.effort = match name {
            "none" => None,
            "minimal" | "low" => Some(Effort::Low),
            "medium" => Some(Effort::Medium),
            "high" | "xhigh" | "max" => Some(Effort::High),
            _ => return Err(effort.must_be("none, minimal, low, medium, high, xhigh or max")),
        };
        self.options.reasoning = Some(self.options.effort.is_some());
        Ok(())
    }

    /// `logprobs` as a switch, with `top_logprobs`.
    pub fn read_logprobs(&mut self, body: &Field) -> Result<()> {
        let alternatives = body.get("top_logprobs").count()?.unwrap_or(0);
        self.sampling.logprobs =
            (body.get("logprobs").flag()? == Some(true)).then_some(alternatives);
        Ok(())
    }

    /// Makes a last message of the assistant's the start of the answer.
    pub fn continue_if_prefilled(&mut self) {
        let is_open = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
        self.messages.pop_if(|last| is_open(last) && last.content.is_empty());
        self.options.continue_last = self.messages.last().is_some_and(is_open);
    }

    /// The checks that need the whole request.
    pub fn finish(&mut self) -> Result<()> {
        let Some(last) = self.messages.last().filter(|_| self.raw.is_none()) else {
            let empty = || Failure::invalid("the request has no messages. Send at least one.");
            return self.raw.as_ref().ok_or_else(empty).map(drop);
        };
        // An agent would send a refused image again with every turn, so it gets the note instead.
        if let Some((earlier_messages, cause)) = &self.last_attachment
            && (last.role, *earlier_messages) == (Role::User, self.messages.len() - 1)
            && self.options.tools.is_empty()
        {
            return Err(Failure::invalid(cause));
        }
        let is_forced =
            matches!(self.options.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        self.one_off |= is_forced || self.options.continue_last || self.options.schema.is_some();
        Ok(())
    }

    /// The sampling, with an answer no longer than its log probabilities may be.
    pub fn bounded_sampling(&self) -> Sampling {
        let mut sampling = self.sampling.clone();
        if let Some(alternatives) = sampling.logprobs {
            let most = limits::LOGPROBS / alternatives.saturating_add(1);
            sampling.max_tokens = Some(sampling.max_tokens.map_or(most, |limit| limit.min(most)));
        }
        sampling
    }
}

/// Adds a part to a message's text.
pub fn append(text: &mut String, part: &str) {
    if !text.is_empty() && !part.is_empty() {
        text.push_str(BETWEEN_PARTS);
    }
    text.push_str(part);
}

/// The same, but nothing comes between an image and the text after it.
fn add_text(message: &mut Message, part: &str) {
    match message.images.last() {
        Some(&(offset, _)) if offset == message.content.len() => message.content.push_str(part),
        _ => append(&mut message.content, part),
    }
}

pub fn role(message: &Field) -> Result<Role> {
    let role = message.get("role");
    match role.text_or_empty()? {
        "system" => Ok(Role::System),
        "developer" => Ok(Role::Developer),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        _ => Err(role.must_be("system, developer, user, assistant or tool")),
    }
}

/// The schema of plain JSON mode.
pub fn any_object() -> Value {
    json!({"type": "object"})
}
