//! A model's template: what it can do, and running it.

use std::path::Path;
use std::sync::OnceLock;

use minijinja::Value;
use serde_json::{Value as Json, json};
use spillway_formats::{Catalog, Source};
use spillway_tokenizer::Tokenizer;

use crate::conversation::Habits;
use crate::guard::Guard;
use crate::jinja::{MAX_OUTPUT_BYTES, Program};
use crate::json::{convert, dumps};
use crate::source::{MAX_TEMPLATE_BYTES, Sources};
use crate::syntax::{self, Syntax};
use crate::{ChatOptions, Effort, Error, Message, Tool};

/// All that a template is given besides the messages.
pub(crate) struct Variables {
    /// A later entry replaces an earlier one of the same name.
    values: Vec<(String, Value)>,
    has_tools: bool,
    fuel: u64,
}

/// A model's chat template.
pub struct Template {
    source: String,
    default: Program,
    tool_use: Option<Program>,
    special_tokens: Vec<(&'static str, String)>,
    guard: Guard,
    syntax: Option<&'static Syntax>,
    shows_calls: bool,
    habits: OnceLock<Habits>,
}

impl Template {
    /// Reads the template from a model's own files.
    pub fn new(catalog: &Catalog, tokenizer: &Tokenizer) -> Result<Self, Error> {
        match catalog.source() {
            Source::Gguf(metadata) => Self::compile(Sources::from_gguf(metadata)?, tokenizer),
            Source::Folder(folder) => Self::from_folder(&folder.path, tokenizer),
        }
    }

    /// Reads the template from a Hugging Face folder, which needs no weights.
    pub fn from_folder(path: &Path, tokenizer: &Tokenizer) -> Result<Self, Error> {
        Self::compile(Sources::from_folder(path)?, tokenizer)
    }

    /// Compiles a template's text.
    pub fn from_source(source: &str, tokenizer: &Tokenizer) -> Result<Self, Error> {
        Self::compile(Sources { default: source.into(), tool_use: None }, tokenizer)
    }

    fn compile(sources: Sources, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let program = |source: &str| match source.len() {
            0 => Err(Error::Missing),
            1..=MAX_TEMPLATE_BYTES => Program::new(source),
            _ => Err(Error::Unusable(format!("it is longer than {MAX_TEMPLATE_BYTES} bytes"))),
        };
        let spelling = |id| String::from_utf8_lossy(tokenizer.bytes(id)).into_owned();
        let special_tokens = [("bos_token", tokenizer.bos()), ("eos_token", tokenizer.eos())]
            .into_iter()
            .filter_map(|(name, id)| Some((name, spelling(id?))))
            .collect();
        let for_tools = sources.tool_use.as_ref().unwrap_or(&sources.default);
        Ok(Self {
            syntax: syntax::detect(for_tools),
            shows_calls: for_tools.contains("tool_calls"),
            habits: OnceLock::new(),
            default: program(&sources.default)?,
            tool_use: sources.tool_use.as_deref().map(program).transpose()?,
            special_tokens,
            guard: Guard::new(tokenizer.control_spellings()),
            source: sources.default,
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

    pub(crate) fn habits(&self) -> Habits {
        *self.habits.get_or_init(|| {
            Habits::probe(|messages, sign| {
                let variables = self.variables(&ChatOptions::default(), messages, 0);
                let messages = messages.iter().map(|message| self.message(message)).collect();
                self.run(messages, &variables, true, MAX_OUTPUT_BYTES)
                    .is_ok_and(|text| text.contains(sign))
            })
        })
    }

    /// A message as the template is given it, with its text guarded.
    pub(crate) fn message(&self, message: &Message) -> Value {
        let mark = |text: &str| self.guard.mark(text);
        let Some(write) = self.writes_calls().filter(|_| !message.tool_calls.is_empty()) else {
            return convert(&message.to_json(), &mark);
        };
        let calls: Vec<_> = message
            .tool_calls
            .iter()
            .map(|call| mark(&dumps(&call.to_json()["function"])))
            .collect();
        let mut content = mark(&message.content);
        write(&mut content, &calls);
        convert(&json!({ "role": message.role, "content": content }), &str::to_owned)
    }

    /// `schema_bytes` is [`ChatOptions::bytes`].
    pub(crate) fn variables(
        &self,
        options: &ChatOptions,
        messages: &[Message],
        schema_bytes: usize,
    ) -> Variables {
        let mark = |text: &str| self.guard.mark(text);
        let mut values = vec![("tools", Value::from(())), ("documents", Value::from(()))];
        values.extend(self.special_tokens.iter().map(|(name, text)| (*name, text.into())));
        // Reasoning that was dropped from the history would cost the prefix from there on.
        values.push(("preserve_thinking", true.into()));
        let switch = options.reasoning_switch();
        values.extend(switch.map(|switch| ("enable_thinking", switch.into())));
        let effort = if switch == Some(false) { Some(Effort::Low) } else { options.effort };
        let effort = effort.map(|effort| match effort {
            Effort::Low => "low",
            Effort::Medium => "medium",
            Effort::High if self.source.contains("'xhigh'") && !self.source.contains("'high'") => {
                "xhigh"
            }
            Effort::High => "high",
        });
        values.extend(effort.map(|effort| ("reasoning_effort", effort.into())));
        values.extend(
            options.variables.iter().map(|(name, value)| (name.as_str(), convert(value, &mark))),
        );
        let has_tools = !options.tools.is_empty() && self.calls_tools();
        if has_tools {
            let to_json =
                if self.syntax().channels.is_some() { Tool::to_strict_json } else { Tool::to_json };
            values.push((
                "tools",
                convert(&options.tools.iter().map(to_json).collect::<Json>(), &mark),
            ));
        }
        let values = values.into_iter().map(|(name, value)| (name.into(), value)).collect();
        Variables { values, has_tools, fuel: fuel(messages, schema_bytes) }
    }

    pub(crate) fn run(
        &self,
        messages: Vec<Value>,
        variables: &Variables,
        opens_answer: bool,
        limit_bytes: usize,
    ) -> Result<String, Error> {
        let mut values = variables.values.clone();
        values.push(("messages".into(), messages.into_iter().collect()));
        values.push(("add_generation_prompt".into(), opens_answer.into()));
        let program =
            self.tool_use.as_ref().filter(|_| variables.has_tools).unwrap_or(&self.default);
        program.run(Value::from_pairs(values), variables.fuel, limit_bytes)
    }
}

impl std::fmt::Debug for Template {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Template").finish_non_exhaustive()
    }
}

/// The work that a template may do. It grows with the input, so that for a short conversation a
/// runaway template is stopped within 32 MB and a fraction of a second.
fn fuel(messages: &[Message], schema_bytes: usize) -> u64 {
    const BASE: u64 = 500_000;
    const PER_MESSAGE: u64 = 1_000;
    // Gemma's template scans the rest of the conversation for each message.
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
