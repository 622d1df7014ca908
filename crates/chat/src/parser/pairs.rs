//! GLM's calls: the bare name, and then a pair of tags around each key and each value.

use serde_json::Map;

use super::objects::{MAX_NAME_BYTES, find_tool};
use super::parameters::{self, Tag};
use super::reader::{Read, Reader, Stop};
use crate::syntax::Call;
use crate::{Tool, schema};

const KEY: &str = "<arg_key>";
const KEY_END: &str = "</arg_key>";
const VALUE: &str = "<arg_value>";
const CALL: &str = "<tool_call>";
const CALL_END: &str = "</tool_call>";

/// Reads a call up to its closing tag. `None` if it is in some other notation.
pub(super) fn call(reader: &mut Reader, tools: &[Tool]) -> Read<Option<Call>> {
    let mut after = reader.clone();
    let start = after.rest;
    let head = after.until(|c| "<{(\n".contains(c));
    if start.len() - after.rest.len() > 2 * MAX_NAME_BYTES {
        return Ok(None);
    }
    let head = head?.trim_end();
    let is_known = find_tool(tools, head).is_some();
    let name = if after.sees(KEY)? && !head.is_empty() && !head.contains(char::is_whitespace) {
        head
    } else if after.sees(KEY_END)? {
        // The first key lacks its tag, and has run into the name.
        let Some(tool) = tools.iter().find(|tool| has_run_into_key(tool, head)) else {
            return Ok(None);
        };
        after.rest = &start[tool.name.len()..];
        &tool.name
    } else if is_known && (after.sees(CALL_END)? || after.peek()?.is_none()) {
        *reader = after;
        return Ok(Some((head.into(), Map::new())));
    } else if is_known && after.skip(CALL)? {
        // That tag has taken the place of the first key's.
        let mut key = after.clone();
        if key.until(|c| c == '<').is_ok() && !key.sees(KEY_END)? {
            return Ok(None);
        }
        head
    } else {
        return Ok(None);
    };
    *reader = after;
    match parameters::next(reader, tag)? {
        Some((Tag::Parameter(..), _)) => parameters::call(reader, tools, name, tag).map(Some),
        _ => Err(Stop::Broken),
    }
}

fn has_run_into_key(tool: &Tool, head: &str) -> bool {
    let key = head.strip_prefix(&tool.name);
    key.is_some_and(|key| schema::parameter(&tool.parameters, key.trim()).is_some())
}

/// Of the three tags around a key, one may be missing, and the first two doubled.
fn tag(text: &str) -> Option<(Tag<'_>, &str)> {
    let fixed = [("</arg_value>", Tag::ParameterEnd), (CALL_END, Tag::CallEnd), (CALL, Tag::Call)];
    if let Some(found) = fixed.iter().find_map(|(it, tag)| Some((*tag, text.strip_prefix(it)?))) {
        return Some(found);
    }
    let (is_opened, rest) = without(KEY, text);
    let (key, rest) = rest.split_at(rest.bytes().take(MAX_NAME_BYTES).position(|it| it == b'<')?);
    let (is_closed, rest) = without(KEY_END, rest);
    // GLM-4.5 put a line break before the value's tag.
    let value = rest.strip_prefix('\n').unwrap_or(rest).strip_prefix(VALUE);
    let tags = [is_opened, is_closed, value.is_some()].into_iter().filter(|&is_there| is_there);
    let is_key = !key.trim().is_empty() && !key.contains('\n');
    (is_key && tags.count() >= 2).then(|| (Tag::Parameter(key.trim(), None), value.unwrap_or(rest)))
}

/// Whether a text starts with a tag, and what follows that and its double.
fn without<'a>(tag: &str, text: &'a str) -> (bool, &'a str) {
    text.strip_prefix(tag)
        .map_or((false, text), |rest| (true, rest.strip_prefix(tag).unwrap_or(rest)))
}
