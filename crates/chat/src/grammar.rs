//! Writing grammars in llguidance's dialect of Lark.

use serde_json::{Value, json};
use spillway_tokenizer::Tokenizer;

/// Descriptions are left out, so this is hundreds of properties. It bounds a compilation's memory.
pub(crate) const MAX_GRAMMAR_BYTES: usize = 64 << 10;
/// Compiling recurses from rule to rule.
const MAX_RULES: usize = 128;

/// A grammar that is being written. Its methods return expressions, for use in further rules.
pub(crate) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    rules: String,
    names: usize,
}

/// Exactly this text, with no control token in it.
pub(crate) fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

impl<'a> Lark<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, rules: String::new(), names: 0 }
    }

    /// A name for a rule that is defined later.
    pub fn name(&mut self) -> String {
        self.names += 1;
        format!("r{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        if !self.is_too_large() {
            self.rules.push_str(&format!("{name}: {body}\n"));
        }
    }

    pub fn rule(&mut self, body: &str) -> String {
        let name = self.name();
        self.define(&name, body);
        name
    }

    /// Exactly this text, with the control tokens that it spells.
    pub fn literal(&self, text: &str) -> String {
        let tokens = self.tokenizer.encode(text);
        let (mut pieces, mut rest) = (Vec::new(), text);
        for token in tokens.into_iter().filter(|&token| self.tokenizer.is_control(token)) {
            let spelling = String::from_utf8_lossy(self.tokenizer.bytes(token));
            let Some((before, after)) = rest.split_once(&*spelling) else { continue };
            pieces.extend([quoted(before), format!("<[{token}]>")]);
            rest = after;
        }
        pieces.push(quoted(rest));
        pieces.join(" ")
    }

    /// Any text, up to and including the first `end`.
    pub fn text_until(&mut self, end: &str) -> String {
        match self.tokenizer.token(end).filter(|&token| self.tokenizer.is_control(token)) {
            Some(token) => format!("/(?s:.*)/ <[{token}]>"),
            None => {
                let name = self.name();
                self.define(&format!("{name}[lazy]"), &format!("/(?s:.*)/ {}", quoted(end)));
                name
            }
        }
    }

    /// JSON spaced as templates write it, so that a call comes back as the tokens that made it.
    pub fn json(&mut self, schema: &Value) -> String {
        let spacing =
            json!({ "item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false });
        self.spaced_json(schema, spacing)
    }

    /// JSON spaced as the model likes, within a bound that keeps it from looping on white space.
    pub fn free_json(&mut self, schema: &Value) -> String {
        self.spaced_json(schema, json!({ "whitespace_pattern": "[ \\t]{1,2}|\\n[ \\t]{0,32}" }))
    }

    fn spaced_json(&mut self, schema: &Value, mut options: Value) -> String {
        // Unknown keywords and formats are then ignored, and oneOf is read as anyOf.
        options["lenient"] = true.into();
        let mut fields = schema.as_object().cloned().unwrap_or_default();
        fields.insert("x-guidance".into(), options);
        self.rule(&format!("%json {}", Value::Object(fields)))
    }

    /// Once it is, rules are dropped, and the grammar will be refused.
    pub fn is_too_large(&self) -> bool {
        self.rules.len() > MAX_GRAMMAR_BYTES || self.names > MAX_RULES
    }

    pub fn finish(mut self, start: &str) -> String {
        self.define("start", start);
        self.rules
    }
}
