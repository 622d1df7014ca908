//! The one request that every dialect is translated to, and the parts that dialects have in common.

use serde_json::{Value, json};
use spillway_engine::{
    ChatOptions, Effort, Infill, Message, Model, Role, Sampling, TokenId, Tool, ToolCall,
    ToolChoice,
};

use crate::Defaults;
use crate::failure::{Failure, Result};
use crate::field::Field;
use crate::flags::with_flags;
use crate::limits;
use crate::log::Entry;
use crate::openai::Store;
use crate::scanner::Tally;
use crate::uploads::{Cause, Uploads};

/// What is to be continued as it is, in place of a conversation.
#[derive(Debug, PartialEq)]
pub enum Raw {
    Text(String),
    Tokens(Vec<TokenId>),
    Infill(Infill),
    /// Text that is only to be tokenized: after the start token or not, and with the control tokens
    /// that it spells or not.
    Sample {
        text: String,
        has_start: bool,
        has_controls: bool,
    },
}

impl Raw {
    /// A text with a gap, without other files.
    pub fn between(prefix: &str, suffix: &str) -> Self {
        let mut infill = Infill::default();
        (infill.prefix, infill.suffix) = (prefix.into(), suffix.into());
        Self::Infill(infill)
    }

    pub fn texts(&self) -> Vec<&String> {
        match self {
            Self::Text(text) | Self::Sample { text, .. } => vec![text],
            Self::Infill(infill) => infill.texts().collect(),
            Self::Tokens(_) => Vec::new(),
        }
    }
}

pub struct Request {
    pub messages: Vec<Message>,
    pub raw: Option<Raw>,
    pub options: ChatOptions,
    pub sampling: Sampling,
    pub stream: bool,
    /// Its reply is given the pieces even if they are not streamed.
    pub is_watched: bool,
    /// No later request will build on this one.
    pub one_off: bool,
    /// It asks for a summary of a full context. The client shortens it until it is accepted.
    pub is_summary: bool,
    /// The index of each message that has a note in the place of an attachment, and why it has.
    pub left_out: Vec<(usize, Cause)>,
    /// Why the model reads no images, if it does not.
    pub vision: Result<(), Cause>,
    pub uploads: Option<Uploads>,
    /// The model is to be unloaded after it.
    pub unloads: bool,
    pub defaults: Defaults,
    pub store: Store,
    pub log: Entry,
    tally: Tally,
}

impl Request {
    pub fn new(model: &Model, tally: Tally, uploads: Option<Uploads>) -> Self {
        Self {
            messages: Vec::new(),
            raw: None,
            options: ChatOptions::default(),
            sampling: model.sampling(),
            stream: false,
            is_watched: false,
            one_off: false,
            is_summary: false,
            left_out: Vec::new(),
            vision: model.check_vision().map_err(|error| with_flags(&error)),
            uploads,
            unloads: false,
            defaults: Defaults::default(),
            store: Store::default(),
            log: Entry::default(),
            tally,
        }
    }

    /// A dialect changes the sampling, and [`Self::complete`] adds the rest.
    pub fn with_defaults(self, defaults: &Defaults) -> Self {
        let sampling = defaults.sampling.clone().unwrap_or(self.sampling);
        Self { sampling, defaults: defaults.clone(), ..self }
    }

    /// Puts `earlier` messages before the one at `index`.
    pub fn insert(&mut self, index: usize, earlier: Vec<Message>) {
        let later = self.left_out.iter_mut().filter(|(at, _)| *at >= index);
        later.for_each(|(at, _)| *at += earlier.len());
        self.messages.splice(index..index, earlier);
    }

    /// Adds the default reasoning and system prompt, if the conversation has none of its own.
    pub fn complete(&mut self) {
        self.defaults.complete_reasoning(&mut self.options);
        if let Some(system) = self.defaults.system.take().filter(|text| !text.is_empty())
            && self.messages.first().is_some_and(is_turn)
        {
            self.insert(0, vec![Message::new(Role::System, system)]);
        }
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
        tool.strict = definition.get("strict").flag()? == Some(true);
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
        if let Some(seed) = fields.get("seed").integer()? {
            sampling.seed = (seed != -1).then_some(seed as u64);
        }
        let stop = fields.get("stop").or(fields.get("stop_sequences"));
        sampling.stop = match stop.value {
            Value::Null => return Ok(()),
            Value::String(text) => vec![text.clone()],
            _ => {
                stop.items()?.map(|item| Ok(item.text_or_empty()?.into())).collect::<Result<_>>()?
            }
        };
        sampling.stop.retain(|text| !text.is_empty());
        Ok(())
    }

    /// A negative number lifts the default limit.
    pub fn read_max_tokens(&mut self, limit: &Field) -> Result<()> {
        if !limit.value.is_null() {
            self.sampling.max_tokens = limit.limit()?;
        }
        Ok(())
    }

    pub fn read_effort(&mut self, effort: &Field) -> Result<()> {
        let Some(name) = effort.text()? else { return Ok(()) };
        self.options.effort = match name {
            "none" => None,
            "minimal" | "low" => Some(Effort::Low),
            "medium" => Some(Effort::Medium),
            "high" => Some(Effort::High),
            "xhigh" | "max" => Some(Effort::Max),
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
        self.messages
            .pop_if(|last| is_open(last) && last.content.is_empty() && last.reasoning.is_none());
        self.options.continue_last = self.messages.last().is_some_and(is_open);
    }

    /// The checks that need the whole request.
    pub fn finish(&mut self) -> Result<()> {
        if self.messages.is_empty() && self.raw.is_none() {
            return Err(Failure::invalid("the request has no messages. Send at least one."));
        }
        self.check_left_out()?;
        self.bounded_sampling().check()?;
        let is_forced =
            matches!(self.options.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        self.one_off |= self.unloads
            || is_forced
            || self.options.continue_last
            || self.options.schema.is_some();
        Ok(())
    }

    /// Refuses what was left out of the user's newest message. What is older has a note instead,
    /// or the conversation could never go on, and so has all that an agent sends, which would send
    /// it again with every turn.
    pub fn check_left_out(&self) -> Result<()> {
        let earlier = self.messages.len() - usize::from(self.options.continue_last);
        let newest = self.messages[..earlier].iter().rposition(is_turn);
        let newest = newest.filter(|&at| self.messages[at].role == Role::User);
        match self.left_out.iter().rfind(|(index, _)| Some(*index) == newest) {
            Some((_, cause)) if self.options.tools.is_empty() => Err(Failure::invalid(cause)),
            _ => Ok(()),
        }
    }

    /// The last message, or the text that is to be continued.
    pub fn question(&self) -> &str {
        match &self.raw {
            Some(Raw::Text(text)) => text,
            Some(Raw::Infill(infill)) => &infill.prefix,
            _ => self.messages.last().map_or("", |message| &message.content),
        }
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

fn is_turn(message: &Message) -> bool {
    !matches!(message.role, Role::System | Role::Developer)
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
