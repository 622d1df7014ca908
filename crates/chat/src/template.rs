use std::path::Path;

use minijinja::Value;
use serde_json::Value as Json;
use spillway_formats::{Catalog, Source};
use spillway_tokenizer::{TokenId, Tokenizer};

use crate::guard::{Guard, unmark};
use crate::jinja::Program;
use crate::source::{MAX_TEMPLATE_BYTES, Sources};
use crate::splitter::OPEN;
use crate::{Error, Message, Options};

/// A conversation, ready for the model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    /// The whole prompt. The template writes any BOS token itself, so nothing is to be added.
    pub tokens: Vec<TokenId>,
    /// How many leading tokens come before the generation prompt. A template may rewrite what
    /// follows them once the answer has become history, so this is the place for a checkpoint.
    pub history_tokens: usize,
    /// The prompt ends inside an open `<think>`, so the answer begins with reasoning.
    pub in_reasoning: bool,
}

/// A model's chat template.
pub struct Template {
    source: String,
    default: Program,
    tool_use: Option<Program>,
    special_tokens: Vec<(&'static str, String)>,
    guard: Guard,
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
        Ok(Self {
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

    /// The prompt as text, as transformers renders it. Text cannot say which control tokens came
    /// from the messages, so a model is given the result of [`Self::encode`] instead.
    pub fn render(&self, messages: &[Message], options: &Options) -> Result<String, Error> {
        self.run(messages, options, options.add_generation_prompt, &str::to_owned)
    }

    /// The prompt as tokens. A control token spelled in a message or a variable stays text.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &Options,
    ) -> Result<Prompt, Error> {
        let encode = |add_generation_prompt| -> Result<_, Error> {
            let mark = |text: &str| self.guard.mark(text);
            let (text, marks) =
                unmark(&self.run(messages, options, add_generation_prompt, &mark)?);
            let tokens = tokenizer.encode_guarded(&text, |offset| marks.contains(&offset));
            Ok((tokens, text.trim_end().ends_with(OPEN)))
        };
        let (tokens, in_reasoning) = encode(options.add_generation_prompt)?;
        let mut history_tokens = tokens.len();
        if options.add_generation_prompt {
            let (history, _) = encode(false)?;
            history_tokens = tokens.iter().zip(&history).take_while(|(a, b)| a == b).count();
        }
        Ok(Prompt { tokens, history_tokens, in_reasoning })
    }

    fn run(
        &self,
        messages: &[Message],
        options: &Options,
        add_generation_prompt: bool,
        prepare: &dyn Fn(&str) -> String,
    ) -> Result<String, Error> {
        let fuel = fuel(messages, options);
        let messages = messages.iter().map(|message| convert(&message.to_json(), prepare));
        // A later entry replaces an earlier one of the same name.
        let mut variables = vec![("tools", Value::from(())), ("documents", Value::from(()))];
        variables.extend(self.special_tokens.iter().map(|(name, text)| (*name, text.into())));
        for (name, value) in &options.variables {
            variables.push((name, convert(value, prepare)));
        }
        variables.push(("messages", messages.collect()));
        variables.push(("add_generation_prompt", add_generation_prompt.into()));

        let has_tools = options.variables.get("tools").is_some_and(|tools| !tools.is_null());
        let program = self.tool_use.as_ref().filter(|_| has_tools).unwrap_or(&self.default);
        program.run(Value::from_pairs(variables), fuel)
    }
}

impl std::fmt::Debug for Template {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Template").finish_non_exhaustive()
    }
}

/// The work that a template may do. It grows with the input, so that for a short conversation a
/// runaway template is stopped within 32 MB and a fraction of a second.
fn fuel(messages: &[Message], options: &Options) -> u64 {
    const BASE: u64 = 500_000;
    const PER_MESSAGE: u64 = 1_000;
    // Gemma's template scans the rest of the conversation for each message.
    const PER_PAIR_OF_MESSAGES: u64 = 8;
    // Tool schemas are walked field by field, where a message is only copied.
    const PER_VARIABLE_BYTE: u64 = 16;
    const MAX: u64 = 200_000_000;

    let count = messages.len() as u64;
    let bytes =
        |each: &Message| each.content.len() + each.reasoning.as_ref().map_or(0, String::len);
    let message_bytes: usize = messages.iter().map(bytes).sum();
    let variable_bytes: usize = options.variables.values().map(|v| v.to_string().len()).sum();
    let for_messages = count.saturating_mul(PER_MESSAGE + count * PER_PAIR_OF_MESSAGES);
    let for_bytes = message_bytes as u64 + variable_bytes as u64 * PER_VARIABLE_BYTE;
    for_messages.saturating_add(BASE + for_bytes).min(MAX)
}

/// Every string, keys included, passes through `prepare`.
fn convert(json: &Json, prepare: &dyn Fn(&str) -> String) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number.as_i128().map_or(number.as_f64().into(), Value::from),
        Json::String(text) => prepare(text).into(),
        Json::Array(items) => items.iter().map(|item| convert(item, prepare)).collect(),
        Json::Object(fields) => Value::from_pairs(
            fields.iter().map(|(key, value)| (prepare(key), convert(value, prepare))),
        ),
    }
}
