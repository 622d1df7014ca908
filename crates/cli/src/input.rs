//! Text from files and from standard input.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use serde_json::Value;
use spillway_engine::Model;

/// Four times the text that fills a context of a million tokens.
const MAXIMUM_BYTES: u64 = 16 << 20;

pub fn standard_input() -> Result<String> {
    read(Ok(io::stdin()), "standard input")
}

pub fn file(path: &Path) -> Result<String> {
    read(File::open(path), &format!("{path:?}"))
}

pub fn schema(path: &Path) -> Result<Value> {
    let schema: Value = serde_json::from_str(without_mark(&file(path)?))
        .map_err(|cause| anyhow!("{path:?} is not valid JSON: {cause}. Give a JSON schema."))?;
    if !schema.is_object() && !schema.is_boolean() {
        bail!("{path:?} is no JSON schema, which is an object.");
    }
    // Such a wrapper is a schema of unknown keywords, which would allow any answer.
    if schema["schema"].is_object() || schema["json_schema"].is_object() {
        bail!("{path:?} has a wrapper around its schema. Give the schema itself.");
    }
    Ok(schema)
}

fn read(source: io::Result<impl Read>, name: &str) -> Result<String> {
    let mut bytes = Vec::new();
    source.and_then(|source| source.take(MAXIMUM_BYTES + 1).read_to_end(&mut bytes)).map_err(
        |cause| anyhow!("cannot read {name}: {cause}. Check that it is a readable file."),
    )?;
    if bytes.len() as u64 > MAXIMUM_BYTES {
        bail!("{name} is longer than {} MiB. Shorten it.", MAXIMUM_BYTES >> 20);
    }
    let text = String::from_utf8(bytes).map_err(|cause| {
        let offset = cause.utf8_error().valid_up_to();
        anyhow!("{name} is not UTF-8 text at byte {offset}. Convert it, for example with iconv.")
    })?;
    Ok(text)
}

/// Refuses a text that is far too long, before copies of it and its tokens take memory.
pub fn check_length(model: &Model, text_bytes: usize) -> Result<()> {
    if text_bytes > model.limit_bytes() {
        let most = model.maximum_context();
        bail!(
            "the text has {text_bytes} bytes, and this model takes at most {most} tokens. Shorten it."
        );
    }
    Ok(())
}

/// Editors put a byte-order mark before the text, and nobody means it as a part of a prompt.
pub fn without_mark(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

/// A message reads the same whichever system's editor saved it. Among other line ends, a lone
/// carriage return is part of the text, as in a log.
pub fn with_plain_line_ends(text: String) -> String {
    if !text.contains('\r') {
        return text;
    }
    text.replace(if text.contains('\n') { "\r\n" } else { "\r" }, "\n")
}
