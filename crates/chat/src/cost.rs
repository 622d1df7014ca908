//! Refusing a schema that would take too much stack or memory to compile.

use serde_json::Value;

use crate::{Error, json};

/// Compiling recurses over an object's properties, so they must fit a thread's stack.
const MAX_PARTS: usize = 600;
/// Compiling takes up to 300 times this.
const MAX_BYTES: usize = 48 << 10;
const MAX_VISITS: usize = 20_000;
const MAX_DEPTH: usize = 160;

pub(crate) fn check(schema: &Value) -> Result<(), Error> {
    let mut walk = Walk { root: schema, open_references: Vec::new(), visits: 0 };
    if parts(schema) > MAX_PARTS {
        Err(Error::Schema(format!("it has more than {MAX_PARTS} parts")))
    } else if walk.size(schema, false, 0).bytes > MAX_BYTES as f64 {
        Err(Error::Schema(format!(
            "with its alternatives multiplied out it exceeds {MAX_BYTES} bytes"
        )))
    } else {
        Ok(())
    }
}

/// The schemas in a schema, and the properties that it requires without listing them.
fn parts(schema: &Value) -> usize {
    match schema {
        Value::Object(fields) => {
            let (listed, required) = (&schema["properties"], schema["required"].as_array());
            let required = required.into_iter().flatten().filter_map(Value::as_str);
            let unlisted = required.filter(|key| listed.get(key).is_none());
            let flags =
                listed.as_object().into_iter().flatten().filter(|(_, each)| !each.is_object());
            1 + unlisted.count() + flags.count() + fields.values().map(parts).sum::<usize>()
        }
        Value::Array(items) => {
            items.iter().map(|item| parts(item).max(item.is_boolean().into())).sum()
        }
        _ => 0,
    }
}

#[derive(Clone, Copy)]
struct Size {
    bytes: f64,
    /// The most alternatives at any one place.
    choices: f64,
}

const NOTHING: Size = Size { bytes: 0.0, choices: 1.0 };

impl Size {
    fn beside(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, choices: self.choices.max(other.choices) }
    }

    fn or(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, choices: self.choices + other.choices }
    }

    /// Each alternative of one is copied for each of the other.
    fn and(self, other: Self) -> Self {
        let bytes = self.bytes * other.choices + other.bytes * self.choices;
        // Kept finite, since infinity times the bytes of nothing is not a number.
        Self { bytes: bytes.min(1e30), choices: (self.choices * other.choices).min(1e30) }
    }
}

struct Walk<'a> {
    root: &'a Value,
    open_references: Vec<&'a str>,
    visits: usize,
}

impl<'a> Walk<'a> {
    /// A reference is copied in only where it `is_merged` with another schema.
    fn size(&mut self, schema: &'a Value, is_merged: bool, depth: usize) -> Size {
        self.visits += 1;
        if self.visits > MAX_VISITS || depth > MAX_DEPTH {
            return Size { bytes: 1e30, ..NOTHING };
        }
        let Some(fields) = schema.as_object() else {
            return match schema.as_array() {
                Some(items) => items
                    .iter()
                    .fold(NOTHING, |sum, item| sum.beside(self.size(item, is_merged, depth + 1))),
                None => Size { bytes: json::bytes(schema) as f64, ..NOTHING },
            };
        };
        let is_term = |name: &str, value: &Value| match name {
            "anyOf" | "oneOf" | "allOf" | "enum" => value.is_array(),
            "$ref" => value.is_string(),
            _ => false,
        };
        let terms = fields.iter().filter(|(name, value)| is_term(name, value)).count();
        let is_aside =
            |name: &&String| ["$defs", "definitions", "$schema"].contains(&name.as_str());
        let keywords = fields.keys().filter(|name| !is_aside(name)).count();
        let is_merged =
            is_merged || (terms > 0 && keywords > 1) || schema["allOf"].get(1).is_some();
        let (mut own, mut merged, mut definitions) = (NOTHING, NOTHING, NOTHING);
        for (name, value) in fields {
            own.bytes += name.len() as f64;
            let items = value.as_array().into_iter().flatten();
            let sizes = items.map(|item| self.size(item, is_merged, depth + 1));
            match name.as_str() {
                "$defs" | "definitions" => {
                    definitions = definitions.beside(self.size(value, false, depth + 1))
                }
                _ if !is_term(name, value) => {
                    own = own.beside(self.size(value, is_merged, depth + 1))
                }
                "allOf" => merged = sizes.fold(merged, Size::and),
                "$ref" if is_merged => merged = merged.and(self.target(value, depth)),
                "$ref" => own.bytes += json::bytes(value) as f64,
                _ => merged = merged.and(sizes.reduce(Size::or).unwrap_or(NOTHING)),
            }
        }
        let size = own.and(merged);
        Size { bytes: size.bytes + definitions.bytes, ..size }
    }

    fn target(&mut self, reference: &'a Value, depth: usize) -> Size {
        let path = reference.as_str().and_then(|path| path.strip_prefix('#'));
        let path = path.filter(|path| !self.open_references.contains(path));
        let Some((path, target)) = path.and_then(|path| Some((path, self.root.pointer(path)?)))
        else {
            return NOTHING;
        };
        self.open_references.push(path);
        let size = self.size(target, true, depth + 1);
        self.open_references.pop();
        size
    }
}
