//! The values of parameters between tags, where a string has no quotes.

use serde_json::{Map, Value};

use super::objects::MAX_NAME_BYTES;
use super::reader::whole_value;
use crate::schema::Shape;

const MAX_SCALAR_BYTES: usize = 64;

/// Nothing is quoted, so only the schema says what is a string. `shapes` is empty if it is silent.
pub(super) fn typed(text: &str, shapes: &[Shape]) -> Value {
    let string = Value::from(text);
    let fits = |value: &Value| shapes.iter().any(|shape| shape.fits(value));
    let may_be_text = shapes.is_empty() || fits(&string);
    let is_word = text.trim().bytes().all(|byte| byte.is_ascii_alphabetic());
    let value = match may_be_text && (shapes.is_empty() || !is_word) {
        true => serde_json::from_str(text).ok(),
        false => whole_value(text),
    };
    match value {
        // A number that would not come back as written, such as `1.10`, is better off as text.
        Some(Value::Number(number)) if may_be_text && number.to_string() != text.trim() => string,
        Some(Value::String(_)) if may_be_text => string,
        Some(value) if fits(&value) || !value.is_string() && !fits(&string) => value,
        _ => string,
    }
}

/// A value that goes on, without what may be the start of a tag, or white space before one.
pub(super) fn settled(value: &str) -> &str {
    let last =
        value.rfind('<').filter(|&at| value.len() - at < MAX_NAME_BYTES + "<parameter".len());
    let begun_tag = last.filter(|&at| !value[at..].contains(['>', '\n']));
    value[..begun_tag.unwrap_or(value.len())].trim_end()
}

/// The start of a value, if it can only be a string. JSON may yet turn out to be broken.
pub(super) fn partial_text<'a>(text: &'a str, shapes: &[Shape]) -> Option<&'a str> {
    let fits = |value: Value| shapes.iter().any(|shape| shape.fits(&value));
    let is_text = match text.trim_start().chars().next()? {
        '{' => fits(text.into()) && !fits(Map::new().into()),
        '[' => fits(text.into()) && !fits(Value::Array(Vec::new())),
        _ => shapes.is_empty() || fits(text.into()),
    };
    // A number or a truth value has no white space in it, and is short.
    (is_text && (text.len() > MAX_SCALAR_BYTES || text.trim().contains(char::is_whitespace)))
        .then_some(text)
}
