//! Inkling's answer is a series of messages, whose headers end in a token for their kind:
//! `<|message_model|>f<|content_invoke_tool_json|>{"name":"f","args":{"a":1}}<|end_message|>`.

use serde_json::Value;

use super::{Calls, Channels, Headers, Marker, Notation, Reasoning, Several, Syntax};
use crate::grammar::Lark;

const START: &str = "<|message_model|>";
const END: &str = "<|end_message|>";
const THINKING: &str = "<|content_thinking|>";
const TEXT: &str = "<|content_text|>";
const JSON_CALL: &str = "<|content_invoke_tool_json|>";
const TEXT_CALL: &str = "<|content_invoke_tool_text|>";

pub(super) static SYNTAX: Syntax = Syntax {
    reasoning: Reasoning {
        open: THINKING,
        padding: "",
        close: END,
        bridge: START,
        by_default: true,
    },
    calls: Calls {
        notation: Notation::Addressed,
        before: "",
        open: JSON_CALL,
        spelled_open: Some(TEXT_CALL),
        before_name: "{\"name\":\"",
        after_name: "\",\"",
        after_arguments: "}",
        close: END,
        several: Several::Apart(START),
        closings: &[END],
        lead: "{",
        arguments,
        write: None,
    },
    channels: Some(Channels {
        headers: Headers::Tokens,
        first: START,
        text: TEXT,
        others: &["<|message_user|>", "<|message_system|>", "<|message_tool|>"],
    }),
    other_markers: &[
        (START, Marker::Header),
        (END, Marker::Header),
        (THINKING, Marker::Header),
        (TEXT, Marker::Header),
        (JSON_CALL, Marker::Call),
        (TEXT_CALL, Marker::Call),
        ("<|content_tool_error|>", Marker::Stray),
        ("<|content_xml|>", Marker::Stray),
        ("<|begin_of_text|>", Marker::Stray),
    ],
};

/// The template sorts the keys of schemas and of arguments, so this is the order that the model knows.
fn arguments(lark: &mut Lark, schema: &Value) -> String {
    let mut schema = schema.clone();
    schema.sort_all_objects();
    format!("{} {}", lark.literal("args\":"), lark.compact_json(&schema))
}
