use serde::{Deserialize, Serialize};
use serde_json::Value;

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
        if !self.tool_calls.is_empty() {
            fields["tool_calls"] = self.tool_calls.iter().map(ToolCall::to_json).collect();
        }
        for (name, value) in [("tool_call_id", &self.tool_call_id), ("name", &self.name)] {
            if let Some(value) = value.as_deref().filter(|value| !value.is_empty()) {
                fields[name] = value.into();
            }
        }
        fields
    }

    pub(crate) fn is_instruction(&self) -> bool {
        matches!(self.role, Role::System | Role::Developer)
    }

    /// About the length of its text in a prompt.
    pub(crate) fn bytes(&self) -> usize {
        // A role and its delimiters are several tokens.
        const FRAME_BYTES: usize = 64;
        let texts = [&self.reasoning, &self.tool_call_id, &self.name].into_iter().flatten();
        let calls = self.tool_calls.iter().map(|call| FRAME_BYTES + call.bytes());
        FRAME_BYTES + self.content.len() + texts.map(String::len).chain(calls).sum::<usize>()
    }
}
