//! Qwen3's calls, and those of a model that has none of its own:
//! `<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>`.

use serde_json::Value;

use super::{CHATML, Calls, Notation, Several, Syntax, THINK};
use crate::grammar::Lark;

pub(super) static SYNTAX: Syntax =
    Syntax { reasoning: THINK, calls: CALLS, channels: None, other_markers: CHATML };

pub(super) const CALLS: Calls = Calls {
    notation: Notation::Common,
    before: "",
    open: "<tool_call>",
    spelled_open: None,
    before_name: "\n{\"name\": \"",
    after_name: "\", \"arguments\":",
    after_arguments: "}\n",
    close: "</tool_call>",
    several: Several::Apart("\n"),
    closings: &["</tool_call>"],
    lead: "{",
    arguments,
    write: Some(write),
};

fn arguments(lark: &mut Lark, schema: &Value) -> String {
    format!("\" \" {}", lark.json(schema))
}

fn write(text: &mut String, calls: &[String]) {
    for call in calls {
        let separator = if text.is_empty() { "" } else { "\n" };
        text.push_str(&format!("{separator}<tool_call>\n{call}\n</tool_call>"));
    }
}

/// The part of a system message that teaches this syntax. Each tool is given as JSON.
pub(crate) fn instructions(tools: &[String]) -> String {
    format!(
        "You can use these tools:\n{}\n\nTo use one, write its name and arguments like this, then \
         wait for the result:\n<tool_call>\n{{\"name\": \"NAME\", \"arguments\": {{...}}}}\n\
         </tool_call>",
        tools.join("\n")
    )
}

/// What goes around a tool's result, as a user's message.
pub(crate) const RESULT: [&str; 2] = ["<tool_response>\n", "\n</tool_response>"];
