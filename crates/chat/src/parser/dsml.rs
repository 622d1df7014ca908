//! DeepSeek's calls. The spellings of V3.2, V4 and V4.1 are all read, as are plain or doubled bars.

use serde_json::Map;

use super::objects::{self, MAX_NAME_BYTES};
use super::parameters::{self, Tag};
use super::reader::{Read, Reader, Stop};
use crate::Tool;
use crate::syntax::Call;

const BARS: [char; 2] = ['｜', '|'];
const STARTS: [&str; 4] = ["<｜DSML", "<｜｜DSML", "<|DSML", "<||DSML"];

/// Whether one of its opening tags comes next.
pub(super) fn starts(reader: &Reader) -> Read<bool> {
    reader.clone().skip_any(&STARTS)
}

/// Reads the calls of a block, and says whether the block was closed. Its opening tag may be
/// missing or misspelled.
pub(super) fn block(reader: &mut Reader, tools: &[Tool]) -> Read<(Vec<Call>, bool)> {
    let mut calls = Vec::new();
    while reader.peek()? == Some('<') {
        let Some((tag, after)) = parameters::next(reader, tag)? else { break };
        let inside = inside(reader.rest).map_or("", |(inside, _)| inside);
        let is_block = element(inside).ends_with("calls");
        match tag {
            Tag::Parameter(..) => return Err(Stop::Broken),
            _ => reader.rest = after,
        }
        match (tag, attribute(inside, "name")) {
            (Tag::CallEnd, _) if is_block && !calls.is_empty() => return Ok((calls, true)),
            (Tag::Call, Some(name)) if inside.ends_with('/') => {
                calls.push((name.into(), Map::new()))
            }
            (Tag::Call, Some(name)) => {
                let call = invocation(reader, tools, name);
                // Only the first is shown in pieces.
                reader.partial_call.take_if(|_| !calls.is_empty());
                calls.push(call?);
            }
            (Tag::Call, None) if !is_block => return Err(Stop::Broken),
            _ => {}
        }
    }
    if calls.is_empty() { Err(Stop::NoCall) } else { Ok((calls, false)) }
}

fn invocation(reader: &mut Reader, tools: &[Tool], name: &str) -> Read<Call> {
    if reader.sees("{")? {
        return objects::arguments(reader, tools, name);
    }
    match parameters::next(reader, tag)? {
        Some((Tag::Parameter(..) | Tag::CallEnd, _)) => parameters::call(reader, tools, name, tag),
        _ => Err(Stop::NoCall),
    }
}

/// What the tag that a text starts with has after its bars, and the text after the tag.
fn inside(text: &str) -> Option<(&str, &str)> {
    let rest = text.strip_prefix("</").or(text.strip_prefix('<'))?.strip_prefix(BARS)?;
    let rest = rest.strip_prefix(BARS).unwrap_or(rest).strip_prefix("DSML")?;
    let end = rest.bytes().take(MAX_NAME_BYTES + 64).position(|byte| b"<>\n".contains(&byte))?;
    let (inside, after) = rest.split_at(end);
    // The end of the line stands in for a missing `>`.
    Some((inside.trim_start_matches(BARS).trim(), after.strip_prefix('>').unwrap_or(after)))
}

fn element(inside: &str) -> &str {
    inside.split(' ').next().unwrap_or_default()
}

fn attribute<'a>(inside: &'a str, name: &str) -> Option<&'a str> {
    let value = inside.split_once(&format!(" {name}="))?.1;
    match value.chars().next()? {
        quote @ ('"' | '\'') => Some(value[1..].split_once(quote)?.0),
        _ => value.split(' ').next(),
    }
}

fn tag(text: &str) -> Option<(Tag<'_>, &str)> {
    let (inside, after) = inside(text)?;
    let is_outer = element(inside) == "invoke" || element(inside).ends_with("calls");
    let tag = match (text.starts_with("</"), is_outer) {
        (true, true) => Tag::CallEnd,
        // However it is misspelled, no other tag closes.
        (true, false) => Tag::ParameterEnd,
        (false, true) => Tag::Call,
        (false, false) => {
            let is_text = attribute(inside, "string").and_then(|flag| flag.parse().ok());
            Tag::Parameter(attribute(inside, "name").filter(|key| !key.is_empty())?, is_text)
        }
    };
    Some((tag, after))
}
