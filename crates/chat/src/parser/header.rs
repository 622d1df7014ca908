//! The header of one of gpt-oss's messages, which says what its body is.

use super::objects::{MAX_NAME_BYTES, find_tool};
use super::reader::{Ending, Read, Reader};
use crate::Tool;

/// A header that runs on beyond this is over.
pub(super) const MAX_HEADER_BYTES: usize = 1024;
/// Stray words in a header are dropped up to this length. More of them are the message itself.
const MAX_STRAY_CHARACTERS: usize = 24;
const MARKERS: [&str; 6] =
    ["<|start|>", "<|channel|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>"];
const BODY: &str = "<|message|>";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Section {
    Reasoning,
    /// Text, after which the answer goes on.
    Commentary,
    Final,
    Call(String),
}

/// The length of the header that `text` starts with, and what follows it. Parts of a header may be
/// missing, repeated or out of order. The last channel that is named counts.
pub(super) fn read(text: &str, ending: Ending, tools: &[Tool]) -> Read<(usize, Section)> {
    let mut reader = Reader::new(text, ending);
    let (mut channel, mut recipient, mut has_begun) = (Section::Final, None, false);
    while text.len() - reader.rest.len() < MAX_HEADER_BYTES {
        if text.len() > MAX_HEADER_BYTES && reader.rest.trim_start().is_empty() {
            break;
        } else if reader.skip(BODY)? {
            has_begun = true;
            break;
        } else if reader.skip_any(&MARKERS)? {
            has_begun = true;
        } else if reader.skip("analysis")? {
            channel = Section::Reasoning;
        } else if reader.skip("commentary")? {
            channel = Section::Commentary;
        } else if reader.skip("final")? {
            channel = Section::Final;
        } else if reader.skip("to=")? || (has_begun && reader.sees("functions.")?) {
            let name = name(&mut reader, tools)?;
            let is_better = recipient.is_none_or(|first| find_tool(tools, first).is_none());
            if is_better && !["", "assistant", "user", "all"].contains(&name) {
                (recipient, has_begun) = (Some(name), true);
            }
        } else if reader.skip("assistant")? || (recipient.is_some() && reader.skip("json")?) {
        } else if !has_begun
            || (recipient.is_some() && reader.sees("{")?)
            || !skip_stray(&mut reader)?
        {
            break;
        }
    }
    let section = recipient.map_or(channel, |name| Section::Call(name.into()));
    Ok(if has_begun { (text.len() - reader.rest.len(), section) } else { (0, Section::Final) })
}

/// A recipient, without any word of the header that has run into it.
fn name<'a>(reader: &mut Reader<'a>, tools: &[Tool]) -> Read<&'a str> {
    let start = reader.rest;
    let name = match reader.until(|c| c.is_whitespace() || "<{".contains(c)) {
        Err(_) if start.len() > MAX_NAME_BYTES => return Ok(""),
        name => name?,
    };
    let trimmed =
        ["", "json", "commentary", "?", ":"].into_iter().filter_map(|end| name.strip_suffix(end));
    let known = trimmed.into_iter().find(|name| find_tool(tools, name).is_some());
    Ok(known.unwrap_or(name.strip_prefix("functions.").unwrap_or(name)))
}

/// Skips a few stray characters, if the header goes on after them.
fn skip_stray(reader: &mut Reader) -> Read<bool> {
    for (at, _) in reader.rest.char_indices().skip(1).take(MAX_STRAY_CHARACTERS) {
        let mut after = Reader::new(&reader.rest[at..], reader.ending);
        if after.clone().skip_any(&[BODY, "<|channel|>", "<|constrain|>", "to=functions."])? {
            after.peek()?;
            *reader = after;
            return Ok(true);
        } else if after.skip_any(&MARKERS)? {
            return Ok(false);
        }
    }
    match reader.rest.chars().nth(MAX_STRAY_CHARACTERS) {
        None if reader.ending == Ending::Open => Err(reader.ran_out()),
        _ => Ok(false),
    }
}
