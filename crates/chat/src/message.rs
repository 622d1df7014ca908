use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::ToolCall;

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// What an assistant thought before it answered. The template decides whether it is shown.
    pub reasoning: Option<String>,
    /// The calls that an assistant made.
    #[serde(default)]
    pub tool_calls: Vec<ToolCall>,
    /// The call that a [`Role::Tool`] message answers.
    pub tool_call_id: Option<String>,
    /// The tool that such a message comes from. If it is absent, it is found from the id.
    pub name: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let (content, tool_calls) = (content.into(), Vec::new());
        Self { role, content, reasoning: None, tool_calls, tool_call_id: None, name: None }
    }

    /// The message as templates expect it.
    pub(crate) fn to_json(&self) -> Value {
        let mut fields = serde_json::json!({ "role": self.role, "content": self.content });
        if let Some(reasoning) = &self.reasoning {
            // Qwen and Gemma read the first name, gpt-oss the second.
            for name in ["reasoning_content", "thinking"] {
                fields[name] = reasoning.as_str().into();
            }
        }
        fields
    }
}

/// How a conversation is rendered.
#[derive(Clone, Debug)]
pub struct Options {
    /// Whether the prompt ends by opening the assistant's turn. True by default.
    pub add_generation_prompt: bool,
    /// The template's variables, such as `enable_thinking`, `preserve_thinking` or `tools`.
    pub variables: Map<String, Value>,
}

impl Options {
    /// Sets a template variable.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }
}

impl Default for Options {
    fn default() -> Self {
        Self { add_generation_prompt: true, variables: Map::new() }
    }
}
