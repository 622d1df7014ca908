//! Writing grammars in llguidance's dialect of Lark.

use serde_json::{Value, json};
use spillway_tokenizer::{TokenId, Tokenizer};

use crate::schema;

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

/// The pattern of a common format. llguidance has its own only for strings in JSON.
fn format(name: &str) -> Option<String> {
    const DATE: &str =
        "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
    const MINUTE: &str = "([01][0-9]|2[0-3]):[0-5][0-9]";
    const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    let time = format!(r"{MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[-+]{MINUTE})");
    Some(match name {
        "date" => DATE.into(),
        "time" => time,
        "date-time" => format!("{DATE}T{time}"),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "email" => {
            r"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*".into()
        }
        _ => return None,
    })
}

pub(crate) fn json_rule(schema: &Value, mut options: Value) -> String {
    // Unknown formats are then ignored, and oneOf is read as anyOf.
    options["lenient"] = true.into();
    let mut fields = schema.as_object().cloned().unwrap_or_default();
    fields.insert("x-guidance".into(), options);
    format!("%json {}", Value::Object(fields))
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
        self.between(text, "", "")
    }

    /// Exactly `text`, with no control token in it, between two literals.
    pub fn between(&self, before: &str, text: &str, after: &str) -> String {
        let (mut pieces, mut plain) = (Vec::new(), String::new());
        for (mut rest, next) in [(before, text), (after, "")] {
            while let Some((start, token, end)) = self.split_at_control(rest) {
                pieces.extend([
                    quoted(&(std::mem::take(&mut plain) + start)),
                    format!("<[{token}]>"),
                ]);
                rest = end;
            }
            plain.extend([rest, next]);
        }
        pieces.push(quoted(&plain));
        pieces.join(" ")
    }

    /// Any text, up to and including the first `end`.
    pub fn text_until(&mut self, end: &str) -> String {
        match self.split_at_control(end) {
            Some(("", token, "")) => format!("/(?s:.*)/ <[{token}]>"),
            Some(end) => self.text_before_control("/(?s:.*)/", end),
            None => {
                let name = self.name();
                self.define(&format!("{name}[lazy]"), &format!("/(?s:.*)/ {}", quoted(end)));
                name
            }
        }
    }

    /// The text of a string without quotes, and then `end`. `None` if its schema allows any.
    pub fn text_under(&mut self, schema: &Value, end: &str) -> Option<String> {
        const ANY: &str = "/(?s:.*)/";
        let mut terms = Vec::new();
        // An `end` that came before the text could stop would become part of it. Ruling that out
        // everywhere makes each token's mask costly, so this is the text that it must not follow.
        let mut too_little = None;
        let [least, most] = ["minLength", "maxLength"].map(|name| schema[name].as_u64());
        if least.or(most).is_some() {
            let (least, most) = (least.unwrap_or(0), most.map(|most| most.to_string()));
            terms.push(format!("/(?s:.{{{least},{}}})/", most.unwrap_or_default()));
            too_little = least.checked_sub(1).map(|count| format!("/(?s:.{{0,{count}}})/"));
        }
        if let Some(pattern) = schema["pattern"].as_str().filter(|pattern| !pattern.is_empty()) {
            let anchors = schema::anchors(pattern);
            let [before, after] = anchors.map(|is_tied| if is_tied { "" } else { ANY });
            terms
                .push(format!("({before} /{}/ {after})", llguidance::regex_to_lark(pattern, "dw")));
            too_little = if anchors[0] { too_little } else { Some(ANY.into()) };
        }
        terms.extend(schema["format"].as_str().and_then(format).map(|each| format!("/{each}/")));
        if terms.is_empty() {
            return None;
        }
        if let Some(end) = self.split_at_control(end) {
            return Some(self.text_before_control(&terms.join(" & "), end));
        }
        let name = self.name();
        terms.extend(too_little.map(|text| format!("~({text} {} {ANY})", quoted(end))));
        self.define(&format!("{name}[lazy]"), &format!("({}) {}", terms.join(" & "), quoted(end)));
        Some(name)
    }

    /// No text has a control token in it, so one that ends at such a token need not be lazy.
    fn text_before_control(
        &mut self,
        text: &str,
        (start, token, rest): (&str, TokenId, &str),
    ) -> String {
        let name = self.name().to_uppercase();
        self.define(&name, &format!("({text}) {}", quoted(start)));
        format!("{name} <[{token}]> {}", self.literal(rest))
    }

    /// The first control token that a text spells, and what lies on either side of it.
    fn split_at_control<'t>(&self, text: &'t str) -> Option<(&'t str, TokenId, &'t str)> {
        let tokenizer = self.tokenizer;
        let token =
            tokenizer.encode(text).into_iter().find(|&token| tokenizer.is_control(token))?;
        let (before, after) = text.split_once(str::from_utf8(tokenizer.bytes(token)).ok()?)?;
        Some((before, token, after))
    }

    /// JSON spaced as templates write it, so that a call comes back as the tokens that made it.
    pub fn json(&mut self, schema: &Value) -> String {
        let spacing =
            json!({ "item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false });
        self.spaced_json(schema, spacing)
    }

    /// The same, for a template that writes no spaces.
    pub fn compact_json(&mut self, schema: &Value) -> String {
        self.spaced_json(schema, json!({ "whitespace_flexible": false }))
    }

    /// JSON spaced as the model likes, within a bound that keeps it from looping on white space.
    pub fn free_json(&mut self, schema: &Value) -> String {
        self.spaced_json(schema, json!({ "whitespace_pattern": "[ \\t]{1,2}|\\n[ \\t]{0,32}" }))
    }

    fn spaced_json(&mut self, schema: &Value, options: Value) -> String {
        self.rule(&json_rule(schema, options))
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
