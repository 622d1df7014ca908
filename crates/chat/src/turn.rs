//! What a prompt asks of its answer.

use std::sync::Arc;

use spillway_tokenizer::Tokenizer;

use crate::grammar::Lark;
use crate::parser::Place;
use crate::syntax::{Several, Syntax};
use crate::{ChatOptions, Effort, Error, Grammars, Template, Tool, ToolChoice, schema};

/// The efforts of a model whose template has no switch for them. The higher ones are unlimited.
const LOW_EFFORT_TOKENS: usize = 1024;
const MEDIUM_EFFORT_TOKENS: usize = 4096;

/// How the answer to a prompt is read and steered.
#[derive(Clone, Debug)]
pub struct Turn {
    pub(crate) syntax: &'static Syntax,
    pub(crate) place: Place,
    /// The start of the first header, if the prompt lacks it.
    pub(crate) header: &'static str,
    /// The model is expected to open reasoning by itself.
    pub(crate) will_reason: bool,
    pub(crate) budget_tokens: Option<usize>,
    /// Those that may be called.
    pub(crate) tools: Arc<[Tool]>,
    pub(crate) must_call: bool,
    /// The prompt tells of tools, and none may be called.
    pub(crate) must_not_call: bool,
    pub(crate) single_call: bool,
    /// A call is held to its tool's schema once it has opened.
    pub(crate) guides_calls: bool,
    /// Of the text that a schema allows, or else the opening of a call.
    pub(crate) grammar: Option<Arc<str>>,
}

impl Turn {
    /// `text` is the rendered prompt.
    pub(crate) fn new(
        template: &Template,
        tokenizer: &Tokenizer,
        options: &ChatOptions,
        text: &str,
        continues: bool,
    ) -> Result<Self, Error> {
        let (syntax, ending) = (template.syntax(), text.trim_end());
        let place = match () {
            _ if continues => Place::Text,
            _ if ending.ends_with(syntax.reasoning.open) => Place::Reasoning,
            _ => Place::Start,
        };
        let header = syntax.channels.as_ref().map(|channels| channels.first);
        let header = header.filter(|first| place == Place::Start && !ending.ends_with(first));
        let switch = options.reasoning_switch();
        let will_reason = place == Place::Start
            && (template.has_variable("enable_thinking") || syntax.channels.is_some())
            && template.reasons()
            && switch.unwrap_or(syntax.reasoning.by_default)
            && (header.is_some() || !ending.ends_with(syntax.reasoning.close));
        let effort_tokens =
            match options.effort.filter(|_| !template.has_variable("reasoning_effort")) {
                Some(Effort::Low) => Some(LOW_EFFORT_TOKENS),
                Some(Effort::Medium) => Some(MEDIUM_EFFORT_TOKENS),
                Some(Effort::High | Effort::Max) | None => None,
            };

        let choice = &options.tool_choice;
        let tools: Arc<[Tool]> = match choice {
            ToolChoice::None => Arc::default(),
            ToolChoice::Named(name) => {
                options.tools.iter().filter(|tool| tool.name == *name).map(Tool::bare).collect()
            }
            ToolChoice::Auto | ToolChoice::Required => {
                options.tools.iter().map(Tool::bare).collect()
            }
        };
        let must_call = matches!(choice, ToolChoice::Required | ToolChoice::Named(_));
        if must_call && tools.is_empty() {
            return Err(Error::Invalid(
                "tool_choice asks for a tool that is not among the tools. Add the tool, or change tool_choice.",
            ));
        }
        if continues && (must_call || options.schema.is_some()) {
            return Err(Error::Invalid(
                "a schema or a forced call cannot continue an assistant's message. Leave one of them out.",
            ));
        }
        let schema =
            options.schema.as_ref().filter(|_| !must_call).map(schema::for_answer).transpose()?;
        let grammar = schema.map(|schema| {
            let mut lark = Lark::new(tokenizer);
            let header =
                lark.literal(syntax.channels.as_ref().map_or("", |channels| channels.text));
            let mut start = format!("{header} {}", lark.free_json(&schema));
            if !tools.is_empty() {
                start +=
                    &format!(" | {}", syntax.calls.opening(&lark, syntax.calls.before, &tools));
            }
            lark.finish(&start).into()
        });
        // A grammar fixes the order of the arguments, which would hinder a model that knows better.
        let needs_help =
            template.writes_calls().is_some() || options.tools.iter().any(|tool| tool.strict);
        Ok(Self {
            syntax,
            place,
            header: header.unwrap_or_default(),
            will_reason,
            budget_tokens: if switch == Some(false) {
                Some(0)
            } else {
                options.reasoning_budget.or(effort_tokens)
            },
            must_call,
            must_not_call: tools.is_empty() && !options.tools.is_empty(),
            single_call: options.single_call
                || matches!(choice, ToolChoice::Named(_))
                || syntax.calls.several == Several::Never,
            guides_calls: !tools.is_empty() && (must_call || needs_help || grammar.is_some()),
            tools,
            grammar,
        })
    }

    /// Whether the answer may need [`Grammars`].
    pub fn is_constrained(&self) -> bool {
        self.guides_calls || self.grammar.is_some()
    }

    /// Refuses a schema that cannot be enforced.
    pub fn check(&self, grammars: &Grammars, tokenizer: &Tokenizer) -> Result<(), Error> {
        self.grammar.as_ref().map_or(Ok(()), |grammar| grammars.check(tokenizer, grammar))
    }
}
