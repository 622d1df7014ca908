//! The header of one of Inkling's messages, whose last token says what its content is.

use super::header::{MAX_HEADER_BYTES, Section};
use super::objects::find_tool;
use super::reader::{Ending, Read, Reader};
use crate::Tool;
use crate::syntax::{Channels, Syntax};

/// The length of the header that `text` starts with, and what follows it. Any part of a header may
/// be missing. That of a call ends before its last token, which opens the call as a tag would.
pub(super) fn read(
    text: &str,
    ending: Ending,
    tools: &[Tool],
    syntax: &Syntax,
    channels: &Channels,
) -> Read<(usize, Section)> {
    let Syntax { reasoning, calls, .. } = syntax;
    // A header that runs on is over.
    let ending = if text.len() > MAX_HEADER_BYTES { Ending::Whole } else { ending };
    let bytes = |reader: &Reader| text.len() - reader.rest.len();
    let (mut reader, mut start) = (Reader::new(text, ending), 0);
    while reader.skip_any(&[reasoning.close, reasoning.bridge])? {
        start = bytes(&reader);
    }
    let name = reader.until(|c| c == '<' || c.is_whitespace())?;
    for opening in calls.openings() {
        if reader.sees(opening)? {
            return Ok((bytes(&reader), Section::Commentary));
        }
    }
    // Any other word is text that had no header.
    if name.is_empty() || find_tool(tools, name).is_some() {
        if reader.skip(reasoning.open)? {
            return Ok((bytes(&reader), Section::Reasoning));
        } else if reader.skip(channels.text)? {
            start = bytes(&reader);
        }
    }
    Ok((start, Section::Commentary))
}
