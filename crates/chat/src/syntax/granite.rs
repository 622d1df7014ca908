//! Granite's calls, which end the answer: `<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]`.

use super::{Calls, Marker, Several, Syntax, THINK, hermes};

pub(super) static SYNTAX: Syntax = Syntax {
    reasoning: THINK,
    calls: Calls {
        open: "<|tool_call|>",
        // Granite 3.1 is told of the control token, and writes this.
        spelled_open: Some("<tool_call>"),
        before_name: "[{\"name\": \"",
        after_arguments: "}",
        close: "",
        several: Several::Listed { end: "]", more: ",", before_name: " {\"name\": \"" },
        closings: &["</tool_call>", "<|/tool_call|>", "</|tool_call|>"],
        lead: "[",
        write: Some(|text, calls| text.push_str(&format!("<|tool_call|>[{}]", calls.join(", ")))),
        ..hermes::CALLS
    },
    channels: None,
    other_markers: &[
        ("<|start_of_role|>assistant<|end_of_role|>", Marker::Stray),
        ("<|start_of_role|>", Marker::Stray),
        ("<|end_of_role|>", Marker::Stray),
        ("<|end_of_text|>", Marker::Stray),
    ],
};
