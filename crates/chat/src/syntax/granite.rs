//! Granite's calls, which end the answer: `<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]`.

use serde_json::Value;

use super::{Call, Calls, Several, Syntax, THINK, hermes};
use crate::Tool;

pub(super) static SYNTAX: Syntax = Syntax {
    reasoning: THINK,
    calls: Calls {
        open: "<|tool_call|>",
        // Granite 3.1 is told of the control token, and writes this.
        spelled_open: Some("<tool_call>"),
        before_name: "[{\"name\": \"",
        after_arguments: "}",
        close: "",
        several: Several::Listed(" {\"name\": \""),
        lead: "[",
        parse,
        write: Some(|text, calls| text.push_str(&format!("<|tool_call|>[{}]", calls.join(", ")))),
        ..hermes::CALLS
    },
    channels: None,
};

fn parse(body: &str, _: &[Tool]) -> Option<Vec<Call>> {
    let list: Vec<Value> = serde_json::from_str(body).ok()?;
    list.iter().map(hermes::call).collect()
}
