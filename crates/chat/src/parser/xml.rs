//! Qwen's calls in tags. Values are not escaped, so a tag may belong to the call or to a value,
//! as when an agent edits a file about them. The reading in which every tag has its partner comes
//! first. Only if there is none is a tag taken to be missing.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::objects::{self, MAX_NAME_BYTES, find_tool};
use super::reader::{Ending, Read, Reader, Stop};
use super::unquoted::{partial_text, settled, typed};
use crate::Tool;
use crate::schema;
use crate::syntax::Call;

/// Each search for a missing closing tag reads the rest of the call.
const MAX_SEARCHES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Call,
    Function,
    Parameter,
    ParameterEnd,
    FunctionEnd,
    CallEnd,
}

#[derive(Clone, Copy)]
struct Tag<'a> {
    kind: Kind,
    start: usize,
    end: usize,
    name: &'a str,
    /// It is not `<parameter=a>`, but has the usual form of XML: `<parameter name="a">`.
    is_attributed: bool,
    /// The tag before it, if only white space lies between them.
    after: Option<Kind>,
    starts_line: bool,
    /// No line ends between the tag before and this one.
    shares_line: bool,
}

/// The tag that `text` starts with, its name and its length.
fn tag(text: &str) -> Option<(Kind, &str, bool, usize)> {
    let fixed = [
        ("</parameter>", Kind::ParameterEnd),
        ("</function>", Kind::FunctionEnd),
        ("</tool_call>", Kind::CallEnd),
        ("<tool_call>", Kind::Call),
    ];
    if let Some((spelling, kind)) = fixed.into_iter().find(|(each, _)| text.starts_with(each)) {
        return Some((kind, "", false, spelling.len()));
    }
    // Qwen3-Coder's misspellings: `</parameter/>`, `</parameter1>`, and no `>` before the line ends.
    if let Some(rest) = text.strip_prefix("</parameter") {
        let bytes = match rest.as_bytes() {
            [b'/' | b'0'..=b'9', b'>', ..] => 2,
            [b'\n', ..] => 0,
            _ => return None,
        };
        return Some((Kind::ParameterEnd, "", false, text.len() - rest.len() + bytes));
    }
    let (kind, rest) = match text.strip_prefix("<parameter") {
        Some(rest) => (Kind::Parameter, rest),
        None => (Kind::Function, text.strip_prefix("<function")?),
    };
    let end = rest.bytes().take(MAX_NAME_BYTES).position(|byte| b"<>\n".contains(&byte))?;
    let (inside, after) = rest.split_at(end);
    let (name, is_attributed) = match inside.trim_start().strip_prefix('=') {
        Some(name) => (name, false),
        None if inside.is_empty() || inside.starts_with(' ') => {
            (inside.trim_start().strip_prefix("name=").unwrap_or_default(), true)
        }
        None => return None,
    };
    // The end of the line stands in for a missing `>`.
    let bytes = text.len() - after.len() + usize::from(after.starts_with('>'));
    let name = name.trim().trim_matches(['"', '\'']);
    (!after.starts_with('<')).then_some((kind, name, is_attributed, bytes))
}

fn tags(text: &str) -> impl Iterator<Item = Tag<'_>> {
    let mut last: Option<Tag> = None;
    text.match_indices('<').filter_map(move |(start, _)| {
        let (kind, name, is_attributed, bytes) = tag(&text[start..])?;
        let between = &text[last.map_or(0, |last| last.end)..start];
        last = Some(Tag {
            kind,
            start,
            end: start + bytes,
            name,
            is_attributed,
            after: last.filter(|_| between.trim_start().is_empty()).map(|last| last.kind),
            starts_line: between.trim_end_matches([' ', '\t']).ends_with('\n'),
            shares_line: !between.contains('\n'),
        });
        last
    })
}

/// Reads from `<function=f>` up to the tags that close the call.
pub(super) fn call(reader: &mut Reader, tools: &[Tool], is_tagged: bool) -> Read<Call> {
    let text = reader.rest;
    let Some(head) =
        tags(text.get(..MAX_NAME_BYTES * 2).unwrap_or(text)).next().filter(|tag| tag.start == 0)
    else {
        let may_grow = reader.ending != Ending::Whole && text.len() < MAX_NAME_BYTES;
        return Err(if may_grow && !text.contains(['>', '\n']) {
            Stop::More
        } else {
            Stop::NoCall
        });
    };
    let tool = find_tool(tools, head.name);
    if head.name.is_empty() || (tool.is_none() && !is_tagged) {
        return Err(Stop::NoCall);
    }
    reader.rest = &text[head.end..];
    reader.has_slipped |= head.is_attributed;
    if reader.sees("{")? {
        reader.has_slipped = true;
        return objects::arguments(reader, tools, head.name);
    }
    if !reader.sees("<parameter")? {
        reader.has_slipped |= reader.skip("</parameter>")?;
        let is_closed = reader.clone().skip_any(&["</function>", "</tool_call>"])?;
        return if is_closed { Ok((head.name.into(), Map::new())) } else { Err(Stop::NoCall) };
    }
    let (root, rest) = (tool.map_or(&Value::Null, |tool| &tool.parameters), reader.rest);
    let body = extent(reader, tools).inspect_err(|_| {
        reader.partial_call = Some((head.name.into(), partial_parameters(rest, root)));
    })?;
    // Under a grammar, a parameter that has run into the one before has to be written again.
    let read = |may_repeat| parameters(body, root, may_repeat, &mut reader.has_slipped);
    let arguments = [true, false].into_iter().find_map(read).ok_or(Stop::Broken)?;
    Ok((head.name.into(), arguments))
}

/// A place at which a call may end.
#[derive(Clone, Copy)]
struct End {
    at: usize,
    /// The end of the tags that follow it at once.
    tail: usize,
    /// Two closing tags stand together here, so this is no passing mention.
    is_paired: bool,
    /// It closes a call that opened inside a value, and that one is to an offered tool.
    nested: Option<bool>,
}

/// Takes a call's parameters. A call has ended only once the next one or the end of the answer
/// shows that no value goes on.
fn extent<'a>(reader: &mut Reader<'a>, tools: &[Tool]) -> Read<&'a str> {
    let text = reader.rest;
    // `earlier` stands if every call after it closes by itself.
    let (mut latest, mut earlier): (Option<End>, Option<End>) = (None, None);
    let (mut nested, mut last): (Vec<bool>, Option<Tag>) = (Vec::new(), None);
    for tag in tags(text) {
        let is_closing = matches!(tag.kind, Kind::FunctionEnd | Kind::CallEnd);
        let is_inner = is_closing || tag.kind == Kind::Parameter;
        if let Some(head) = last.filter(|_| is_inner && tag.after == Some(Kind::Function)) {
            nested.push(head.starts_line && find_tool(tools, head.name).is_some());
        }
        let follows_value = tag.after == Some(Kind::ParameterEnd);
        if is_inner && follows_value {
            latest = None;
            earlier = earlier.filter(|_| !nested.is_empty());
        }
        let here = End { at: tag.start, tail: tag.end, is_paired: follows_value, nested: None };
        let adjoins =
            |end: &End| tag.after.is_some() && last.is_some_and(|last| last.end == end.tail);
        match (tag.kind, latest.as_mut().filter(|end| adjoins(end))) {
            (Kind::Function, Some(end)) if end.nested.is_none() && earlier.is_none() => {
                reader.rest = &text[end.at..];
                return Ok(&text[..end.at]);
            }
            (Kind::Function, None) if follows_value && nested.is_empty() && earlier.is_none() => {
                reader.rest = &text[tag.start..];
                return Ok(&text[..tag.start]);
            }
            (Kind::Function, _) => earlier = earlier.or(latest.take().filter(|end| end.is_paired)),
            (Kind::Call | Kind::CallEnd, Some(end)) => {
                (end.tail, end.is_paired) = (tag.end, end.is_paired || tag.kind == Kind::CallEnd)
            }
            (Kind::FunctionEnd, Some(end)) if end.nested.is_none() => end.tail = tag.end,
            (Kind::Call, None) if follows_value && nested.is_empty() => latest = Some(here),
            (Kind::FunctionEnd | Kind::CallEnd, _) => {
                let end = End { nested: nested.pop(), ..here };
                if latest.is_none_or(|latest| !latest.is_paired || latest.nested.is_some()) {
                    earlier =
                        earlier.filter(|earlier| end.nested.is_some() || earlier.nested.is_none());
                    latest = Some(end);
                }
            }
            _ => {}
        }
        last = Some(tag);
    }
    let stop = reader.ran_out();
    let is_last = |at: usize| reader.ending == Ending::Whole && text[at..].trim().is_empty();
    let end = earlier.or(latest.filter(|end| end.is_paired || is_last(end.tail)));
    let at = match (end, reader.ending) {
        (_, Ending::Open) => None,
        (Some(End { nested: Some(_), .. }), Ending::Cut) => None,
        // Either a value holds half a call, or the model gave up on this call and began another.
        (Some(End { nested: Some(true), .. }), _) => None,
        (Some(end), _) => Some(end.at),
        (None, _) => {
            last.filter(|tag| tag.kind == Kind::ParameterEnd && is_last(tag.end)).map(|tag| tag.end)
        }
    };
    let (body, rest) = text.split_at(at.ok_or(stop)?);
    reader.rest = rest;
    Ok(body)
}

/// The text of a call from its first parameter on, and the tags in it.
struct Body<'a> {
    text: &'a str,
    tags: Vec<Tag<'a>>,
}

/// `None` if a parameter is given twice, with two values.
fn parameters(
    text: &str,
    root: &Value,
    may_repeat: bool,
    has_slipped: &mut bool,
) -> Option<Map<String, Value>> {
    let body = Body { text, tags: tags(text).collect() };
    body.tags.first().filter(|first| first.start == 0)?;
    let follows_value = |tag: &&Tag| tag.after == Some(Kind::ParameterEnd);
    let in_place: HashSet<_> = body.tags.iter().filter(follows_value).map(|tag| tag.name).collect();
    let (mut arguments, mut next, mut searches) = (Map::new(), 0, 0);
    while let Some(open) = body.tags.get(next) {
        if open.kind != Kind::Parameter || open.name.is_empty() {
            return None;
        }
        let is_awaited = |key: &str| {
            key != open.name
                && !arguments.contains_key(key)
                && (may_repeat || !in_place.contains(key))
                && (schema::parameter(root, key).is_some() || !schema::lists_parameters(root))
        };
        let paired = if searches < MAX_SEARCHES { body.paired_end(next) } else { None };
        searches += usize::from(paired.is_none());
        let (end, after) = paired.unwrap_or_else(|| body.first_end(next, is_awaited));
        *has_slipped |= !text[end..].starts_with("</parameter>");
        let shapes = schema::parameter(root, open.name).unwrap_or_default();
        let value = typed(without_margins(&text[open.end..end]), &shapes);
        if arguments.insert(open.name.into(), value.clone()).is_some_and(|first| first != value) {
            return None;
        }
        next = after;
    }
    Some(arguments)
}

/// The parameters of a call that goes on, up to the first tag that may belong to a value.
fn partial_parameters(text: &str, root: &Value) -> Map<String, Value> {
    let opens = |tag: &Tag| tag.kind == Kind::Parameter && text[..tag.end].ends_with('>');
    let (mut arguments, mut tags) = (Map::new(), tags(text));
    let mut next = tags.next().filter(|tag| tag.start == 0 && opens(tag));
    while let Some(open) = next {
        let shapes = schema::parameter(root, open.name).unwrap_or_default();
        let close = tags.next();
        next = tags.next().filter(|next| {
            let is_alike = next.is_attributed == open.is_attributed;
            opens(next) && is_alike && next.after == Some(Kind::ParameterEnd)
        });
        let value = &text[open.end..close.map_or(text.len(), |tag| tag.start)];
        let value = match next {
            Some(_) => Some(typed(without_margins(value), &shapes)),
            None => partial_text(without_margins(settled(value)), &shapes).map(Value::from),
        };
        arguments.extend(value.map(|value| (open.name.into(), value)));
    }
    arguments
}

// A value's end is given as its offset, and the index of the tag that opens the next.
impl Body<'_> {
    /// The closing tag that is left once those inside the value have been paired.
    fn paired_end(&self, open: usize) -> Option<(usize, usize)> {
        // Tags in the middle of a line are only mentioned, unless they close on that line.
        let (mut blocks, mut in_line) = (0, 0);
        for (index, tag) in self.tags.iter().enumerate().skip(open + 1) {
            in_line = if tag.shares_line { in_line } else { 0 };
            match tag.kind {
                Kind::Parameter if tag.starts_line => blocks += 1,
                Kind::Parameter => in_line += 1,
                Kind::ParameterEnd if in_line > 0 => in_line -= 1,
                Kind::ParameterEnd if blocks > 0 => blocks -= 1,
                _ => {
                    if let Some(end) = self.closes(open, index) {
                        return Some(end);
                    }
                }
            }
        }
        None
    }

    /// The first closing tag that fits, or else the opening of a parameter that is awaited.
    fn first_end(&self, open: usize, is_awaited: impl Fn(&str) -> bool) -> (usize, usize) {
        let own = &self.tags[open];
        let is_inline = !self.text[own.end..].starts_with(['\n', '\r']);
        let opens = |tag: &Tag| {
            let is_mention = self.text[..tag.start].ends_with([' ', '`', '"', '\'', '(']);
            tag.kind == Kind::Parameter
                && tag.is_attributed == own.is_attributed
                && (tag.starts_line
                    || !is_mention && (is_inline || self.text[tag.end..].starts_with('\n')))
                && is_awaited(tag.name)
        };
        let mut later = self.tags.iter().enumerate().skip(open + 1);
        later
            .find_map(|(index, tag)| {
                self.closes(open, index).or(opens(tag).then_some((tag.start, index)))
            })
            .unwrap_or((self.text.len(), self.tags.len()))
    }

    /// The value's end, if the tag at `index` closes it and a parameter or nothing comes next.
    fn closes(&self, open: usize, index: usize) -> Option<(usize, usize)> {
        let (own, close) = (&self.tags[open], &self.tags[index]);
        if close.kind != Kind::ParameterEnd {
            return None;
        }
        // A tag that stands where the real one would may have been written twice.
        let may_repeat = close.starts_line || !self.text[own.end..].starts_with(['\n', '\r']);
        let is_repeat = |tag: &Tag| tag.kind == Kind::ParameterEnd && tag.after.is_some();
        let last =
            index + usize::from(may_repeat && self.tags.get(index + 1).is_some_and(is_repeat));
        let fits = match self.tags.get(last + 1) {
            Some(next) => {
                next.kind == Kind::Parameter
                    && next.after.is_some()
                    && (own.is_attributed || !next.is_attributed)
            }
            None => self.text[self.tags[last].end..].trim().is_empty(),
        };
        fits.then_some((close.start, last + 1))
    }
}

/// The line breaks next to the tags, and the closing tag's indentation, are not part of a value.
fn without_margins(text: &str) -> &str {
    let newline = if text.starts_with("\r\n") { "\r\n" } else { "\n" };
    let unindented = text.trim_end_matches([' ', '\t']);
    let text = unindented.strip_suffix(newline).unwrap_or(text);
    text.strip_prefix(newline).unwrap_or(text)
}
