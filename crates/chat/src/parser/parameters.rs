//! Parameters whose values stand between tags with no margins, as GLM and DeepSeek write them.
//!
//! Values are not escaped, so a tag may belong to the call or to a value. The reading in which
//! every tag has its partner comes first. Only if the answer ends without one is a tag taken to be
//! missing.

use serde_json::{Map, Value};

use super::objects::{MAX_NAME_BYTES, find_tool};
use super::reader::{Ending, Read, Reader, Stop, whole_value};
use super::unquoted::{partial_text, settled, typed};
use crate::Tool;
use crate::schema::{self, Shape};
use crate::syntax::Call;

/// Each search for a missing closing tag reads the rest of the answer.
const MAX_SEARCHES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tag<'a> {
    /// It opens a call, or a block of them.
    Call,
    /// The flag says whether the value is a string, if the notation does.
    Parameter(&'a str, Option<bool>),
    ParameterEnd,
    CallEnd,
}

/// Finds the tag that a text starts with, and the text after it.
pub(super) type Lexer = for<'a> fn(&'a str) -> Option<(Tag<'a>, &'a str)>;

/// The tag that comes next, and the text after it. It waits for one that is still being written.
pub(super) fn next<'a>(reader: &mut Reader<'a>, lexer: Lexer) -> Read<Option<(Tag<'a>, &'a str)>> {
    reader.peek()?;
    let may_grow = reader.rest.len() < 2 * MAX_NAME_BYTES && !reader.rest.contains('\n');
    match lexer(reader.rest) {
        None if may_grow && reader.ending != Ending::Whole => Err(Stop::More),
        found => Ok(found),
    }
}

/// Reads the parameters of a call whose name has been read, up to the tag that closes it.
pub(super) fn call(reader: &mut Reader, tools: &[Tool], name: &str, lexer: Lexer) -> Read<Call> {
    let root = find_tool(tools, name).map_or(&Value::Null, |tool| &tool.parameters);
    let (mut arguments, mut searches) = (Map::new(), 0);
    let body = Body { lexer, ending: reader.ending };
    while let Some((Tag::Parameter(key, is_text), rest)) = next(reader, lexer)? {
        let shapes = schema::parameter(root, key).unwrap_or_default();
        let is_awaited = |other: &str| {
            other != key
                && !arguments.contains_key(other)
                && (schema::parameter(root, other).is_some() || !schema::lists_parameters(root))
        };
        let paired = if searches < MAX_SEARCHES { body.paired_end(rest) } else { None };
        searches += usize::from(paired.is_none());
        let is_over = reader.ending != Ending::Open;
        let end = paired.or_else(|| is_over.then(|| body.first_end(rest, is_awaited)).flatten());
        let Some((text, after)) = end else {
            let start = partial_text(settled(body.before_any_tag(rest)), &shapes);
            let start = start.filter(|_| is_text != Some(false));
            arguments.extend(start.map(|text| (key.into(), text.into())));
            reader.partial_call = Some((name.into(), arguments));
            return Err(reader.ran_out());
        };
        reader.has_slipped |= !matches!(lexer(&rest[text.len()..]), Some((Tag::ParameterEnd, _)));
        reader.rest = after;
        let value = value(text, is_text, &shapes);
        if arguments.insert(key.into(), value.clone()).is_some_and(|first| first != value) {
            return Err(Stop::Broken);
        }
    }
    Ok((name.into(), unwrapped(arguments, root)))
}

/// The schema goes before what the model says of a value's type.
fn value(text: &str, is_text: Option<bool>, shapes: &[Shape]) -> Value {
    let stated =
        is_text.and_then(|is_text| if is_text { Some(text.into()) } else { whole_value(text) });
    let fits = |value: &Value| shapes.is_empty() || shapes.iter().any(|shape| shape.fits(value));
    stated.filter(fits).unwrap_or_else(|| typed(text, shapes))
}

/// The model may put all the arguments into one parameter that the tool does not have.
fn unwrapped(arguments: Map<String, Value>, root: &Value) -> Map<String, Value> {
    let only = arguments.iter().next().filter(|_| arguments.len() == 1);
    let wrapper = only.filter(|(key, _)| {
        ["arguments", "input"].contains(&key.as_str())
            && schema::lists_parameters(root)
            && schema::parameter(root, key).is_none()
    });
    let inner =
        wrapper.and_then(|(_, value)| value.as_str().map_or(Some(value.clone()), whole_value));
    match inner {
        Some(Value::Object(inner)) => inner,
        _ => arguments,
    }
}

struct Body {
    lexer: Lexer,
    ending: Ending,
}

/// What comes after a tag that may close a value.
#[derive(PartialEq, Eq)]
enum Sequel {
    /// Another parameter, another call or the end of the answer.
    Certain,
    /// The tags that close the call, and then text, which may still be the value's.
    Text,
    Other,
}

// A value is given as its text, and what follows its closing tag.
impl Body {
    fn tags<'a>(&self, text: &'a str) -> impl Iterator<Item = (usize, Tag<'a>, &'a str)> {
        let mut done = 0;
        text.match_indices('<').filter_map(move |(at, _)| {
            let (tag, after) = (at >= done).then(|| (self.lexer)(&text[at..]))??;
            done = text.len() - after.len();
            Some((at, tag, after))
        })
    }

    fn before_any_tag<'a>(&self, text: &'a str) -> &'a str {
        let first = self.tags(text).next().map_or(text.len(), |(at, ..)| at);
        // GLM's opening has several parts, and may be only half written.
        &text[..text[..first].find("<arg_key>").unwrap_or(first)]
    }

    /// Ends at the closing tag that is left once those inside the value have been paired.
    fn paired_end<'a>(&self, text: &'a str) -> Option<(&'a str, &'a str)> {
        let mut depth = 0;
        for (at, tag, after) in self.tags(text) {
            match tag {
                Tag::Parameter(..) => depth += 1,
                Tag::ParameterEnd if depth > 0 => depth -= 1,
                Tag::ParameterEnd if self.sequel(self.past_repeat(after)) == Sequel::Certain => {
                    return Some((&text[..at], self.past_repeat(after)));
                }
                _ => {}
            }
        }
        None
    }

    /// Ends at the first closing tag that fits, or else where the call plainly goes on without one.
    fn first_end<'a>(
        &self,
        text: &'a str,
        is_awaited: impl Fn(&str) -> bool,
    ) -> Option<(&'a str, &'a str)> {
        let is_whole = self.ending == Ending::Whole;
        // Past a call that opens inside the value, no tag is plainly the value's own.
        let mut has_call = false;
        self.tags(text).find_map(|(at, tag, after)| {
            let unclosed = || (text[..at].strip_suffix('\n').unwrap_or(&text[..at]), &text[at..]);
            has_call |= tag == Tag::Call;
            match tag {
                _ if has_call => None,
                Tag::ParameterEnd if self.sequel(self.past_repeat(after)) != Sequel::Other => {
                    Some((&text[..at], self.past_repeat(after)))
                }
                Tag::Parameter(key, _) if is_whole && is_awaited(key) => Some(unclosed()),
                Tag::CallEnd if is_whole && self.sequel(&text[at..]) == Sequel::Certain => {
                    Some(unclosed())
                }
                _ => None,
            }
        })
    }

    fn past_repeat<'a>(&self, text: &'a str) -> &'a str {
        match (self.lexer)(text.trim_start()) {
            Some((Tag::ParameterEnd, after)) => after,
            _ => text,
        }
    }

    fn sequel(&self, mut text: &str) -> Sequel {
        // A call and its block may each close, and twice.
        for closings in 0..=4 {
            text = text.trim_start();
            match (self.lexer)(text) {
                Some((Tag::CallEnd, after)) => text = after,
                Some((Tag::Call, _)) => return Sequel::Certain,
                Some((Tag::Parameter(..), _)) if closings == 0 => return Sequel::Certain,
                None if text.is_empty() && self.ending == Ending::Whole => return Sequel::Certain,
                _ if closings > 0 => return Sequel::Text,
                _ => break,
            }
        }
        Sequel::Other
    }
}
