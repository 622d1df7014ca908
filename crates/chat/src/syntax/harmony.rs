//! The channels of gpt-oss. Each part of an answer is a message with a header, and a call ends it:
//! `<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>`.

use super::{Calls, Channels, Headers, Marker, Notation, Reasoning, Several, Syntax};

pub(super) static SYNTAX: Syntax = Syntax {
    reasoning: Reasoning {
        open: "<|channel|>analysis<|message|>",
        padding: "",
        close: "<|end|>",
        bridge: "<|start|>assistant",
        by_default: true,
    },
    calls: Calls {
        notation: Notation::Common,
        before: "",
        open: "<|channel|>commentary to=functions",
        spelled_open: None,
        before_name: ".",
        after_name: " <|constrain|>json<|message|>",
        after_arguments: "",
        close: "<|call|>",
        several: Several::Never,
        closings: &["<|call|>", "<|end|>", "<|return|>"],
        lead: "",
        arguments: |lark, schema| lark.json(schema),
        write: None,
    },
    channels: Some(Channels {
        headers: Headers::Words,
        first: "",
        text: "<|channel|>final<|message|>",
        others: &[],
    }),
    other_markers: &[
        ("<|end|>", Marker::Header),
        ("<|call|>", Marker::Header),
        ("<|return|>", Marker::Header),
        ("<|start|>", Marker::Header),
        ("<|channel|>", Marker::Header),
        ("<|message|>", Marker::Stray),
        ("<|constrain|>", Marker::Stray),
    ],
};
