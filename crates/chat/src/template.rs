//! A model's template: what it can do, and running it.

use std::path::Path;
use std::sync::OnceLock;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use spillway_formats::{Catalog, Source};
use spillway_tokenizer::Tokenizer;

use crate::guard::Guards;
use crate::habits::Habits;
use crate::jinja::MAX_OUTPUT_BYTES;
use crate::json::dumps;
use crate::sandbox::{Rendering, Request, Sandbox};
use crate::source::{MAX_TEMPLATE_BYTES, Sources};
use crate::syntax::{self, Syntax};
use crate::{ChatOptions, Effort, Error, Message, Tool, preamble};

/// A value for a template. As text it is several times smaller than as a tree.
pub(crate) type Json = Box<RawValue>;

/// All that a template is given besides the messages.
pub(crate) struct Variables {
    /// A later entry replaces an earlier one of the same name.
    values: Vec<(String, Json)>,
    /// Present if the template is to show them.
    tools: Option<Json>,
    fuel: u64,
}

/// A model's chat template.
pub struct Template {
    source: String,
    tool_use: Option<String>,
    special_tokens: Vec<(&'static str, String)>,
    guards: Guards,
    syntax: Option<&'static Syntax>,
    shows_calls: bool,
    habits: OnceLock<Habits>,
}

impl Template {
    /// Reads the template from a model's own files.
    pub fn new(catalog: &Catalog, tokenizer: &Tokenizer) -> Result<Self, Error> {
        match catalog.source() {
            Source::Gguf(metadata) => Self::of(Sources::from_gguf(metadata)?, tokenizer),
            Source::Folder(folder) => {
                let model_type = folder.config["model_type"].as_str().unwrap_or_default();
                Self::of(Sources::from_model_folder(&folder.path, model_type)?, tokenizer)
            }
        }
    }

    /// Reads the template from a Hugging Face folder, which needs no weights.
    pub fn from_folder(path: &Path, tokenizer: &Tokenizer) -> Result<Self, Error> {
        Self::of(Sources::from_folder(path)?, tokenizer)
    }

    /// Takes a template's text. It is parsed only when it runs, since even that can take a gigabyte.
    pub fn from_source(source: &str, tokenizer: &Tokenizer) -> Result<Self, Error> {
        Self::of(Sources { default: source.into(), tool_use: None }, tokenizer)
    }

    fn of(sources: Sources, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let all: Vec<&str> =
            [&*sources.default].into_iter().chain(sources.tool_use.as_deref()).collect();
        all.iter().try_for_each(|source| match source.len() {
            0 => Err(Error::Missing),
            1..=MAX_TEMPLATE_BYTES => Ok(()),
            _ => Err(Error::Unusable(format!("it is longer than {MAX_TEMPLATE_BYTES} bytes"))),
        })?;
        let spelling = |id| String::from_utf8_lossy(tokenizer.bytes(id)).into_owned();
        let special_tokens = [("bos_token", tokenizer.bos()), ("eos_token", tokenizer.eos())]
            .into_iter()
            .filter_map(|(name, id)| Some((name, spelling(id?))))
            .collect();
        let for_tools = sources.tool_use.as_ref().unwrap_or(&sources.default);
        let syntax = syntax::detect(for_tools);
        Ok(Self {
            syntax,
            shows_calls: for_tools.contains("tool_calls"),
            habits: OnceLock::new(),
            special_tokens,
            guards: Guards::new(tokenizer, &all, syntax.unwrap_or(syntax::TAUGHT)),
            source: sources.default,
            tool_use: sources.tool_use,
        })
    }

    /// The template's text.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether the model can reason before it answers.
    pub fn reasons(&self) -> bool {
        self.source.contains(self.syntax().reasoning.open)
    }

    /// Whether the template has a syntax for calls. Otherwise a system message teaches one.
    pub fn calls_tools(&self) -> bool {
        self.syntax.is_some()
    }

    pub(crate) fn syntax(&self) -> &'static Syntax {
        self.syntax.unwrap_or(syntax::TAUGHT)
    }

    pub(crate) fn has_variable(&self, name: &str) -> bool {
        self.source.contains(name)
    }

    /// How calls get into a message's text, if the template would leave them out.
    pub(crate) fn writes_calls(&self) -> Option<fn(&mut String, &[String])> {
        self.syntax().calls.write.filter(|_| !(self.calls_tools() && self.shows_calls))
    }

    pub(crate) fn guards(&self) -> &Guards {
        &self.guards
    }

    pub(crate) fn habits(&self, sandbox: &Sandbox) -> Result<Habits, Error> {
        if let Some(habits) = self.habits.get() {
            return Ok(*habits);
        }
        let habits = Habits::probe(|messages| {
            let variables = self.variables(&ChatOptions::default(), messages, 0);
            let messages: Vec<_> = messages.iter().map(|message| self.message(message)).collect();
            self.run(sandbox, &messages, &variables, true, MAX_OUTPUT_BYTES)
        })?;
        Ok(*self.habits.get_or_init(|| habits))
    }

    /// A message, whose text has been guarded, as the template is given it.
    pub(crate) fn message(&self, message: &Message) -> Json {
        let Some(write) = self.writes_calls().filter(|_| !message.tool_calls.is_empty()) else {
            return as_text(&message.to_json());
        };
        let calls: Vec<_> =
            message.tool_calls.iter().map(|call| dumps(&call.to_json()["function"])).collect();
        let mut content = message.content.clone();
        write(&mut content, &calls);
        as_text(&json!({ "role": message.role, "content": content }))
    }

    /// `schema_bytes` is [`ChatOptions::bytes`].
    pub(crate) fn variables(
        &self,
        options: &ChatOptions,
        messages: &[Message],
        schema_bytes: usize,
    ) -> Variables {
        let mut values = vec![("tools", Value::Null), ("documents", Value::Null)];
        values.extend(self.special_tokens.iter().map(|(name, text)| (*name, json!(text))));
        // Reasoning that was dropped from the history would cost the prefix from there on.
        let preserves = options.variables.get("preserve_thinking").is_none_or(|it| it != false);
        values.push(("preserve_thinking", preserves.into()));
        // GLM's name for the opposite, and DeepSeek's.
        values.extend(["clear_thinking", "drop_thinking"].map(|name| (name, (!preserves).into())));
        let switch = options.reasoning_switch();
        values.extend(switch.map(|switch| ("enable_thinking", switch.into())));
        let effort = if switch == Some(false) { Some(None) } else { options.effort.map(Some) };
        let effort = effort.and_then(|effort| self.listed(Effort::names(effort)));
        values.extend(effort.map(|effort| ("reasoning_effort", effort.into())));
        let given = options.variables.iter();
        values.extend(given.map(|(name, value)| (&**name, self.guards.text.mark_json(value))));
        Variables {
            values: values.iter().map(|(name, value)| ((*name).into(), as_text(value))).collect(),
            tools: self.tools(&options.tools),
            fuel: fuel(messages, schema_bytes),
        }
    }

    /// The first of these words that the template has in quotes, or else the last.
    fn listed(&self, words: &[&'static str]) -> Option<&'static str> {
        let is_listed = |word: &&&str| {
            ['\'', '"'].iter().any(|quote| self.source.contains(&format!("{quote}{word}{quote}")))
        };
        words.iter().find(is_listed).or(words.last()).copied()
    }

    /// Offers other tools than the options had.
    pub(crate) fn offer(&self, variables: &mut Variables, tools: &[Tool]) {
        variables.tools = self.tools(tools);
    }

    fn tools(&self, tools: &[Tool]) -> Option<Json> {
        let guarded = |tool: &Tool| as_text(&self.guards.text.mark_json(&tool.to_json()));
        (!tools.is_empty() && self.calls_tools())
            .then(|| as_text(&tools.iter().map(guarded).collect::<Vec<_>>()))
    }

    /// The prompt, with the guard's marks still in it.
    pub(crate) fn run<'a>(
        &'a self,
        sandbox: &Sandbox,
        messages: impl IntoIterator<Item = &'a Json>,
        variables: &'a Variables,
        opens_answer: bool,
        limit_bytes: usize,
    ) -> Result<String, Error> {
        let Variables { values, tools, fuel } = variables;
        let values = values.iter().map(|(name, value)| (name.into(), &**value));
        let source = self.tool_use.as_ref().filter(|_| tools.is_some()).unwrap_or(&self.source);
        let text = sandbox.run(&Request::Render(Rendering {
            source: source.into(),
            variables: values.chain(tools.as_deref().map(|all| ("tools".into(), all))).collect(),
            messages: messages.into_iter().map(|message| &**message).collect(),
            opens_answer,
            fuel: *fuel,
            limit_bytes,
        }))?;
        Ok(preamble::unpack(text, self.syntax()))
    }
}

fn as_text(value: &impl serde::Serialize) -> Json {
    to_raw_value(value).expect("it is JSON already")
}

impl std::fmt::Debug for Template {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Template").finish_non_exhaustive()
    }
}

/// The instructions that a template may run. This stops a plain endless loop sooner than the
/// sandbox would, and at the same point on every machine.
fn fuel(messages: &[Message], schema_bytes: usize) -> u64 {
    const BASE: u64 = 500_000;
    const PER_MESSAGE: u64 = 1_000;
    // A template may scan the rest of the conversation for each message.
    const PER_PAIR_OF_MESSAGES: u64 = 8;
    // Tool schemas are walked field by field, where a message is only copied.
    const PER_VARIABLE_BYTE: u64 = 16;
    const MAX: u64 = 200_000_000;

    let count = messages.len() as u64;
    let message_bytes: usize = messages.iter().map(Message::bytes).sum();
    let calls = messages.iter().flat_map(|message| &message.tool_calls);
    let variable_bytes = schema_bytes + calls.map(crate::ToolCall::bytes).sum::<usize>();
    let for_messages = count.saturating_mul(PER_MESSAGE + count * PER_PAIR_OF_MESSAGES);
    let for_bytes = message_bytes as u64 + variable_bytes as u64 * PER_VARIABLE_BYTE;
    for_messages.saturating_add(BASE + for_bytes).min(MAX)
}
