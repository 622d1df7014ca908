//! What a request would cost to render, and to keep.

use serde_json::Value;
use spillway_engine::{ChatOptions, Message};

/// A parsed value with its place in a list or an object, and the allocator's share.
const VALUE_BYTES: usize = 200;

#[derive(Default)]
pub struct Weight {
    pub text_bytes: usize,
    /// The longest run with only white space, or with none. No tokenizer's word is much longer.
    pub word_bytes: usize,
    values: usize,
}

impl Weight {
    pub fn held_bytes(&self) -> usize {
        self.text_bytes + self.values * VALUE_BYTES
    }

    pub fn add_text(&mut self, text: &str) {
        self.values += 1;
        self.text_bytes += text.len();
        let (mut run_bytes, mut in_space) = (0, false);
        for character in text.chars() {
            if character.is_whitespace() != in_space {
                (run_bytes, in_space) = (0, !in_space);
            }
            run_bytes += character.len_utf8();
            self.word_bytes = self.word_bytes.max(run_bytes);
        }
    }

    pub fn add_options(&mut self, options: &ChatOptions) {
        for tool in &options.tools {
            [&tool.name].into_iter().chain(&tool.description).for_each(|text| self.add_text(text));
            self.add_json(&tool.parameters);
        }
        options.schema.iter().for_each(|schema| self.add_json(schema));
        options.variables.iter().for_each(|field| self.add_field(field));
    }

    pub fn add_message(&mut self, message: &Message) {
        let Message { content, reasoning, tool_call_id, name, .. } = message;
        self.add_text(content);
        [reasoning, tool_call_id, name].into_iter().flatten().for_each(|text| self.add_text(text));
        for call in &message.tool_calls {
            [&call.id, &call.name].into_iter().for_each(|text| self.add_text(text));
            self.add_json(&call.arguments);
        }
    }

    fn add_field(&mut self, (key, value): (&String, &Value)) {
        self.add_text(key);
        self.add_json(value);
    }

    fn add_json(&mut self, json: &Value) {
        match json {
            Value::String(text) => return self.add_text(text),
            Value::Array(items) => items.iter().for_each(|item| self.add_json(item)),
            Value::Object(fields) => fields.iter().for_each(|field| self.add_field(field)),
            _ => {}
        }
        self.values += 1;
    }
}
