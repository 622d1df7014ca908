//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};
use serde_json::Value as Json;

use crate::guard::MARK;
use crate::jinja::{MAX_OUTPUT_BYTES, invalid};

/// serde_json parses 128 levels, and a template may wrap a few more around them.
const MAX_DEPTH: usize = 160;
const MAX_INDENT: usize = 64;

struct Writer {
    text: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

pub(crate) fn tojson(value: &Value, ascii: Option<bool>, named: Kwargs) -> Result<String, Error> {
    let indent = named.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent = indent.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)),
    });
    let (item_separator, key_separator) = match named.get::<Option<Value>>("separators")? {
        Some(pair) if !pair.is_none() => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let mut writer = Writer {
        text: String::new(),
        ensure_ascii: named.get::<Option<bool>>("ensure_ascii")?.or(ascii).unwrap_or(false),
        sort_keys: named.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        item_separator,
        key_separator,
    };
    named.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.text)
}

fn convert(json: &Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number.as_i128().map_or(number.as_f64().into(), Value::from),
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => items.iter().map(convert).collect(),
        Json::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(key, value)| (key.clone(), convert(value))))
        }
    }
}

/// What `tojson` writes by default. A value that is too large for it is written compactly.
pub(crate) fn dumps(json: &Json) -> String {
    let no_options = Kwargs::from_iter(std::iter::empty::<(&str, Value)>());
    tojson(&convert(json), None, no_options).unwrap_or_else(|_| json.to_string())
}

/// About the length of its text.
pub(crate) fn bytes(json: &Json) -> usize {
    4 + match json {
        Json::String(text) => text.len(),
        Json::Array(items) => items.iter().map(bytes).sum(),
        Json::Object(fields) => fields.iter().map(|(key, value)| key.len() + bytes(value)).sum(),
        _ => 0,
    }
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.text.len() > MAX_OUTPUT_BYTES {
            return Err(invalid("the value is too large for tojson"));
        }
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.list(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    writer.string(&key.as_str().map_or_else(|| scalar(key), |key| Ok(key.into()))?);
                    writer.text.push_str(&writer.key_separator);
                    writer.value(&value.get_item(key)?, depth + 1)
                })?;
            }
            ValueKind::Seq | ValueKind::Iterable => {
                let item = |writer: &mut Self, item: &Value| writer.value(item, depth + 1);
                self.list(['[', ']'], value.try_iter()?, depth, item)?;
            }
            _ => self.text.push_str(&scalar(value)?),
        }
        Ok(())
    }

    fn list(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut Self, &Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.text.push(open);
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.text.push_str(&self.item_separator);
            }
            self.new_line(depth + 1);
            write_item(self, &item)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.text.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn string(&mut self, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' && character != MARK {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    let _ = write!(self.text, "\\u{unit:04x}");
                }
            } else {
                self.text.push(character);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => Ok(float(f64::try_from(value.clone())?)),
        kind => Err(invalid(&format!("tojson cannot write a value that is {kind}"))),
    }
}

/// The `string` filter, which spells a float as Python does.
pub(crate) fn string(value: &Value) -> Result<String, Error> {
    if value.kind() == ValueKind::Number { scalar(value) } else { Ok(value.to_string()) }
}

/// Rust's debug form switches to an exponent where Python does, but spells the exponent bare.
fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
