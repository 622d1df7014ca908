//! The channels of gpt-oss. Each part of an answer is a message with a header, and a call ends it:
//! `<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>`.

use super::{Call, Calls, Channels, Reasoning, Section, Several, Syntax};
use crate::Tool;
use crate::tool::as_object;

const HEADER_END: &str = "<|message|>";

pub(super) static SYNTAX: Syntax = Syntax {
    reasoning: Reasoning {
        open: "<|channel|>analysis<|message|>",
        padding: "",
        close: "<|end|>",
        bridge: "<|start|>assistant",
        by_default: true,
    },
    calls: Calls {
        open: "<|channel|>commentary to=functions",
        spelled_open: None,
        before_name: ".",
        after_name: " <|constrain|>json<|message|>",
        after_arguments: "",
        close: "<|call|>",
        several: Several::Never,
        lead: "",
        quotes: ["\"", "\""],
        parse,
        arguments: |lark, schema| lark.json(schema),
        write: None,
    },
    channels: Some(Channels {
        header_end: HEADER_END,
        section,
        text: "<|channel|>final<|message|>",
    }),
};

fn section(header: &str) -> Section {
    match recipient(header) {
        Some(_) => Section::Call,
        None if header.contains("<|channel|>analysis") => Section::Reasoning,
        None => Section::Text,
    }
}

/// It may come before the channel or after it.
fn recipient(header: &str) -> Option<&str> {
    let name = header.split_once("to=")?.1.split([' ', '<']).next()?;
    Some(name.strip_prefix("functions.").unwrap_or(name))
}

fn parse(message: &str, _: &[Tool]) -> Option<Vec<Call>> {
    let (header, arguments) = message.split_once(HEADER_END)?;
    Some(vec![(recipient(header)?.into(), as_object(&arguments.into())?)])
}
