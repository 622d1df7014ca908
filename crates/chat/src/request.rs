//! What is asked of an answer.

use serde_json::{Map, Value};

use crate::{Tool, ToolChoice};

/// How long a model reasons: its template's own switch where it has one, otherwise a token budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    Low,
    Medium,
    High,
}

/// How a conversation is put to the model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChatOptions {
    /// Whether a model that can reason before it answers should. By default, its template decides.
    pub reasoning: Option<bool>,
    /// How long it reasons.
    pub effort: Option<Effort>,
    /// After so many tokens the reasoning is closed, and the answer goes on.
    pub reasoning_budget: Option<usize>,
    /// The tools that the model is told of.
    pub tools: Vec<Tool>,
    /// Whether it calls one.
    pub tool_choice: ToolChoice,
    /// The answer ends with its first call.
    pub single_call: bool,
    /// The JSON schema of the answer's text.
    pub schema: Option<Value>,
    /// The last message is the assistant's, and the answer continues its text.
    pub continue_last: bool,
    /// The template's own variables. They override those that the other fields set.
    pub variables: Map<String, Value>,
}
