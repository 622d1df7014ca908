//! How each family spells reasoning and calls. The parser and the steering are written once, over
//! these tables.

mod deepseek;
mod gemma;
mod glm;
mod granite;
mod harmony;
mod hermes;
mod inkling;
mod parameters;
mod qwen;
mod stages;

use serde_json::{Map, Value};

use crate::grammar::Lark;

pub(crate) use gemma::QUOTE as GEMMA_QUOTE;
pub(crate) use hermes::{RESULT, instructions};

/// A tool's name and its arguments.
pub(crate) type Call = (String, Map<String, Value>);

#[derive(Debug)]
pub(crate) struct Syntax {
    pub reasoning: Reasoning,
    pub calls: Calls,
    /// For a model whose answer is a series of messages, each with a header.
    pub channels: Option<Channels>,
    /// What the model may write besides the tags of its reasoning and its calls.
    pub other_markers: &'static [(&'static str, Marker)],
}

/// What a marker in an answer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Marker {
    Reasoning,
    ReasoningEnd,
    Call,
    CallEnd,
    /// It ends a message, or begins the header of the next.
    Header,
    /// It has no place in an answer.
    Stray,
}

impl Marker {
    pub fn is_of_call(self) -> bool {
        matches!(self, Self::Call | Self::CallEnd)
    }
}

impl Syntax {
    pub fn markers(&self) -> impl Iterator<Item = (&'static str, Marker)> {
        let Self { reasoning, calls, .. } = self;
        let tags = [(reasoning.open, Marker::Reasoning), (reasoning.close, Marker::ReasoningEnd)];
        let tags = tags
            .into_iter()
            .chain(calls.openings().map(|tag| (tag, Marker::Call)))
            .chain(calls.closings.iter().map(|&tag| (tag, Marker::CallEnd)));
        // Where messages have headers, these tags are only parts of them.
        tags.filter(|_| self.channels.is_none()).chain(self.other_markers.iter().copied())
    }
}

/// Reasoning is `open`, `padding`, the text, `padding`, `close` and `bridge`.
#[derive(Debug)]
pub(crate) struct Reasoning {
    pub open: &'static str,
    pub padding: &'static str,
    pub close: &'static str,
    pub bridge: &'static str,
    /// Whether the model reasons when its template has a switch that nobody set.
    pub by_default: bool,
}

/// A call is `open`, `before_name`, the name, `after_name`, the arguments, `after_arguments` and
/// `close`, and the first has `before` before it. Each seam that the steering changes grammars at is
/// also a seam between words, so that the model can use the tokens that it was trained on.
#[derive(Debug)]
pub(crate) struct Calls {
    pub notation: Notation,
    pub before: &'static str,
    pub open: &'static str,
    /// What the model may write in place of `open`.
    pub spelled_open: Option<&'static str>,
    pub before_name: &'static str,
    pub after_name: &'static str,
    pub after_arguments: &'static str,
    /// Empty if only the end of the answer closes it.
    pub close: &'static str,
    pub several: Several,
    /// What the model may write in place of `close`, itself included.
    pub closings: &'static [&'static str],
    /// How a call starts after `open`, which the model may leave out.
    pub lead: &'static str,
    /// The grammar of the arguments that a schema allows.
    pub arguments: fn(&mut Lark, &Value) -> String,
    /// Adds calls, given as JSON, to a message's text, for a template that would leave them out.
    pub write: Option<fn(&mut String, &[String])>,
}

impl Calls {
    pub fn openings(&self) -> impl Iterator<Item = &'static str> + Clone + use<> {
        [self.open].into_iter().chain(self.spelled_open)
    }
}

/// What a family's calls have that those of the others do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notation {
    /// JSON, Qwen's tags or Gemma's braces, which are read in every family's calls.
    Common,
    /// JSON with `args`, after a header that may name the tool too.
    Addressed,
    /// The bare name, and then a tag for each key and each value.
    Pairs,
    /// DeepSeek's markup language.
    Dsml,
}

/// How one call follows another.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Several {
    Never,
    /// Each has its own `open` and `close`, with this between them.
    Apart(&'static str),
    /// They share one `open` and `close`. Each is followed by `end`, or by `more` and another call,
    /// in which `before_name` takes the place of the first's.
    Listed {
        end: &'static str,
        more: &'static str,
        before_name: &'static str,
    },
}

#[derive(Debug)]
pub(crate) struct Channels {
    pub headers: Headers,
    /// The start of the first header, which the prompt may leave to the model.
    pub first: &'static str,
    /// The header of the answer's text.
    pub text: &'static str,
    /// Tokens that open a message of someone else's, and so end the answer.
    pub others: &'static [&'static str],
}

/// How a header says what its message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Headers {
    /// In words, for a channel and a recipient.
    Words,
    /// By its last token.
    Tokens,
}

const CHATML: &[(&str, Marker)] = &[
    ("<|im_start|>assistant", Marker::Stray),
    ("<|im_start|>", Marker::Stray),
    ("<|im_end|>", Marker::Stray),
    ("<|endoftext|>", Marker::Stray),
];

const THINK: Reasoning = Reasoning {
    open: "<think>",
    padding: "\n",
    close: "</think>",
    bridge: "\n\n",
    by_default: true,
};

const UNPADDED_THINK: Reasoning = Reasoning { padding: "", bridge: "", ..THINK };

/// What a model is taught when its template has no syntax that is known here.
pub(crate) const TAUGHT: &Syntax = &hermes::SYNTAX;

/// The syntax that a template's text shows.
pub(crate) fn detect(source: &str) -> Option<&'static Syntax> {
    let signs: [(&[&str], _); _] = [
        (&["<|channel|>"], &harmony::SYNTAX),
        (&[inkling::SYNTAX.calls.open], &inkling::SYNTAX),
        // DeepSeek's templates put their tags together from pieces.
        (&["｜DSML｜", " calls>"], &deepseek::V4_1),
        (&["｜DSML｜", "tool_calls>"], &deepseek::V4),
        (&["<|tool_call>"], &gemma::SYNTAX),
        (&["<|tool_call|>"], &granite::SYNTAX),
        (&["<arg_key>"], &glm::SYNTAX),
        (&["<function="], &qwen::SYNTAX),
        (&["<tool_call>"], &hermes::SYNTAX),
    ];
    let is_shown = |signs: &[&str]| signs.iter().all(|sign| source.contains(sign));
    signs.into_iter().find(|(signs, _)| is_shown(signs)).map(|(_, syntax)| syntax)
}
