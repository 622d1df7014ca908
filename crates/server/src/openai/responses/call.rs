//! A call as an item of a response, whose text grows as the model writes.

use serde::Deserialize;
use serde_json::{Value, json};
use spillway_engine::ToolCall;

use super::disguise::{CUSTOM_INPUT, Disguise};
use crate::reply::Arguments;

pub struct CallItem {
    /// The item without its text.
    pub fields: Value,
    /// What the item's events are named after, and the key of its text.
    pub event: &'static str,
    pub key: &'static str,
    pub text: String,
    /// The JSON so far of a custom tool's call, whose text is one string in it.
    custom: Option<String>,
}

impl CallItem {
    /// `item_id` makes an id from a prefix.
    pub fn new(
        id: &str,
        name: &str,
        disguise: Option<&Disguise>,
        item_id: impl Fn(&str) -> String,
    ) -> Self {
        let custom = disguise.filter(|tool| tool.is_custom).map(|_| String::new());
        let (kind, prefix, event, key) = match custom {
            Some(_) => ("custom_tool_call", "ctc", "custom_tool_call_input", "input"),
            None => ("function_call", "fc", "function_call_arguments", "arguments"),
        };
        let mut fields = json!({
            "id": item_id(prefix), "type": kind, "call_id": id,
            "name": disguise.map_or(name, |tool| &tool.name), "status": "in_progress",
        });
        if let Some(namespace) = disguise.and_then(|tool| tool.namespace.as_deref()) {
            fields["namespace"] = namespace.into();
        }
        Self { fields, event, key, text: String::new(), custom }
    }

    /// Returns the text that `more` adds.
    pub fn grow(&mut self, more: &Arguments) -> &str {
        let start = self.text.len();
        match &mut self.custom {
            None => self.text += &more.json,
            Some(json) => {
                *json += &more.json;
                if let Some(input) = partial_input(json) {
                    self.text = input;
                }
            }
        }
        &self.text[start..]
    }

    /// Returns the rest of the text.
    pub fn complete(&mut self, call: &ToolCall) -> &str {
        let start = self.text.len();
        let input = call.arguments[CUSTOM_INPUT].as_str().filter(|_| self.custom.is_some());
        self.text = input.map_or_else(|| call.arguments.to_string(), String::from);
        self.fields["status"] = "completed".into();
        &self.text[start..]
    }
}

/// The input so far, if the arguments open with it.
fn partial_input(json: &str) -> Option<String> {
    let value = json.strip_prefix(&format!("{{\"{CUSTOM_INPUT}\":"))?;
    let closed = format!("{value}\"");
    String::deserialize(&mut serde_json::Deserializer::from_str(&closed)).ok()
}
