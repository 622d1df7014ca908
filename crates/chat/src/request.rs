//! What is asked of an answer.

use serde_json::{Map, Value};

use crate::{Error, Tool, ToolChoice, json};

/// How long a model reasons: its template's own switch where it has one, otherwise a token budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    Low,
    Medium,
    High,
    /// The highest level that the template has.
    Max,
}

impl Effort {
    /// What templates call this level, or else the nearest, in order of preference. The last is for
    /// a template that lists none of them. `None` is no reasoning.
    pub(crate) fn names(effort: Option<Self>) -> &'static [&'static str] {
        match effort {
            None => &["none", "low"],
            Some(Self::Low) => &["low"],
            Some(Self::Medium) => &["medium", "high", "medium"],
            Some(Self::High) => &["high", "xhigh", "high"],
            Some(Self::Max) => &["max", "xhigh", "high"],
        }
    }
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

impl ChatOptions {
    /// Whether reasoning was turned on or off. Asking for an amount of it turns it on.
    pub(crate) fn reasoning_switch(&self) -> Option<bool> {
        let stated = self.variables.get("enable_thinking").and_then(Value::as_bool);
        let implied = self.reasoning_budget.map(|tokens| tokens > 0).or(self.effort.map(|_| true));
        stated.or(self.reasoning).or(implied)
    }

    /// About the length of the tools and the variables in a prompt.
    pub(crate) fn bytes(&self) -> usize {
        let tools = self.tools.iter().map(|tool| {
            tool.name.len()
                + tool.description.as_ref().map_or(0, String::len)
                + json::bytes(&tool.parameters)
        });
        tools.chain(self.variables.values().map(json::bytes)).sum()
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        // These would end a name in one syntax or another.
        let is_odd = |c: char| c.is_whitespace() || c.is_control() || "<>{}\"\\".contains(c);
        let is_bad =
            |tool: &Tool| !(1..=256).contains(&tool.name.len()) || tool.name.contains(is_odd);
        let refusal = if self.tools.len() > 1024 {
            "there are more than 1,024 tools. Send fewer."
        } else if self.tools.iter().any(is_bad) {
            "a tool's name is not valid. Use 1 to 256 bytes, without spaces, quotes, backslashes, braces or angle brackets."
        } else if self
            .schema
            .as_ref()
            .is_some_and(|schema| !schema.is_object() && !schema.is_boolean())
        {
            "the schema is not valid. Give a JSON schema, which is an object."
        } else {
            return Ok(());
        };
        Err(Error::Invalid(refusal))
    }
}
