//! Deciding whether a stretch of an answer is a call. The less it is marked as one, the more its
//! place has to show that it is.

use std::ops::Range;

use super::objects::{self, find_tool};
use super::reader::{Ending, Read, Reader, Stop};
use super::{dsml, pairs, xml};
use crate::Tool;
use crate::syntax::{Call, Notation, Syntax};

const FENCE: &str = "```";

/// How something that may be a call begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Opening {
    /// With the family's tag, of so many bytes.
    Tag(usize),
    /// With a header of so many bytes, which names the tool.
    Header(usize, String),
    /// With the tag, but in Markdown's code. It is a call only if that code never closes.
    InCode,
    /// With no tag.
    Bare(Setting),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setting {
    AfterCall,
    StartsAnswer,
    StartsLine,
    InLine,
    Reasoning,
}

pub(super) enum Outcome {
    More,
    NoCall,
    /// The calls, and the bytes that they take.
    Calls(Vec<Call>, usize),
    /// What is left of a call without its tags, and the bytes that it takes with them.
    Broken(Range<usize>, usize),
}

pub(super) struct Candidate<'a> {
    pub syntax: &'a Syntax,
    pub tools: &'a [Tool],
    pub opening: &'a Opening,
    pub is_in_reasoning: bool,
}

/// The calls between a pair of tags, either of which may be missing.
struct Block {
    calls: Vec<Call>,
    is_closed: bool,
}

impl Candidate<'_> {
    /// Also returns how many bytes were read.
    pub fn read(&self, text: &str, ending: Ending) -> (Outcome, usize) {
        let mut reader = Reader::new(text, ending);
        let calls = match self.opening {
            Opening::Tag(_) | Opening::Header(..) => self.marked(&mut reader),
            Opening::InCode => self.in_code(&mut reader),
            Opening::Bare(setting) => self.bare(&mut reader, *setting),
        };
        let bytes = text.len() - reader.rest.len();
        let outcome = match (calls, self.opening) {
            (Ok(calls), _) => Outcome::Calls(calls, text[..bytes].trim_end().len()),
            (Err(Stop::More), _) if ending == Ending::Cut && !self.is_half_a_call(text) => {
                Outcome::NoCall
            }
            (Err(Stop::More), _) => Outcome::More,
            (Err(Stop::Broken), Opening::Tag(start)) | (Err(_), Opening::Header(start, _)) => {
                return (self.broken(text, *start, bytes, ending), text.len());
            }
            (Err(_), _) => Outcome::NoCall,
        };
        // A search for the end of a call in tags may have gone further than the call.
        let is_searched =
            ["<parameter", "arg_key>", "DSML"].iter().any(|it| text[..bytes].contains(it));
        (outcome, if is_searched { text.len() } else { bytes })
    }

    /// The first call as far as it has been written, unless it may well turn out to be text.
    pub fn partial(&self, text: &str) -> Option<Call> {
        let is_tagged = !matches!(self.opening, Opening::Bare(_));
        if !self.is_half_a_call(text) || (!is_tagged && text.starts_with(['{', '['])) {
            return None;
        }
        let mut reader = Reader::new(text, Ending::Open);
        self.block(&mut reader, is_tagged).err().filter(|&stop| stop == Stop::More)?;
        self.named(vec![reader.partial_call?], false).ok()?.pop()
    }

    /// Whether what a limit has cut short was going to be a call, rather than text.
    fn is_half_a_call(&self, text: &str) -> bool {
        match self.opening {
            Opening::Tag(_) | Opening::Header(..) => true,
            Opening::Bare(Setting::AfterCall | Setting::StartsAnswer | Setting::StartsLine) => {
                let is_json = objects::starts_as_call(Reader::new(text, Ending::Cut), self.tools);
                match text.starts_with(['{', '[']) {
                    true => is_json == Ok(true) && text.contains("\"arguments\""),
                    false => self.is_native(text) && text.contains(['>', '{']),
                }
            }
            Opening::Bare(_) | Opening::InCode => false,
        }
    }

    fn is_native(&self, text: &str) -> bool {
        text.starts_with(self.syntax.calls.lead)
    }

    fn marked(&self, reader: &mut Reader) -> Read<Vec<Call>> {
        let block = self.block(reader, true)?;
        if !block.is_closed {
            self.check_rest(reader.clone())?;
        }
        // The client can tell the model that a tool does not exist, if that is all that is wrong.
        let is_well_formed =
            !reader.has_slipped && !block.calls.iter().any(|(name, _)| name.is_empty());
        self.named(block.calls, is_well_formed)
    }

    fn in_code(&self, reader: &mut Reader) -> Read<Vec<Call>> {
        let mut calls = Vec::new();
        while reader.peek()?.is_some() {
            if reader.sees("`")? {
                return Err(Stop::NoCall);
            }
            calls.extend(self.block(reader, true)?.calls);
        }
        self.named(calls, false)
    }

    fn bare(&self, reader: &mut Reader, setting: Setting) -> Read<Vec<Call>> {
        let is_fenced = skip_fence(reader)?;
        reader.peek()?;
        // An object by itself may well be data, or an illustration.
        let is_distinct = self.is_native(reader.rest) && !reader.rest.starts_with('{');
        let openings: Vec<_> = self.syntax.calls.openings().collect();
        let mut calls = Vec::new();
        loop {
            let is_tagged = reader.clone().skip_any(&openings)?;
            let block = self.block(reader, is_tagged)?;
            calls.extend(self.named(block.calls, false)?);
            let is_set_off = match setting {
                Setting::AfterCall | Setting::StartsAnswer => true,
                Setting::StartsLine | Setting::Reasoning => block.is_closed || is_distinct,
                Setting::InLine => block.is_closed,
            };
            let may_go_on =
                block.is_closed && !matches!(setting, Setting::InLine | Setting::Reasoning);
            if is_fenced {
                let is_closed = reader.skip(FENCE)?;
                if reader.peek()?.is_none() {
                    return Ok(calls);
                } else if is_closed {
                    return Err(Stop::NoCall);
                }
            } else if may_go_on {
                return Ok(calls);
            } else if reader.peek()?.is_none() || reader.clone().skip_any(&openings)? {
                return if is_set_off { Ok(calls) } else { Err(Stop::NoCall) };
            }
        }
    }

    /// Gives each call the name of its tool.
    fn named(&self, calls: Vec<Call>, allows_unknown: bool) -> Read<Vec<Call>> {
        let named = |(name, arguments): Call| match find_tool(self.tools, &name) {
            Some(tool) => Ok((tool.name.clone(), arguments)),
            None if allows_unknown => Ok((name, arguments)),
            None => Err(Stop::Broken),
        };
        calls.into_iter().map(named).collect()
    }

    /// Any family's notation is read inside the tags, since models mix them up.
    fn block(&self, reader: &mut Reader, is_tagged: bool) -> Read<Block> {
        let openings: Vec<_> = self.syntax.calls.openings().collect();
        match self.opening {
            Opening::Header(bytes, _) => reader.rest = &reader.rest[*bytes..],
            _ => while reader.skip_any(&openings)? {},
        }
        let is_fenced = is_tagged && skip_fence(reader)?;
        let notation = self.syntax.calls.notation;
        if notation == Notation::Addressed {
            reader.arguments_key = "args";
        }
        let mut is_closed = false;
        let calls = match (self.opening, reader.peek()?) {
            (Opening::Header(_, name), _) => vec![objects::arguments(reader, self.tools, name)?],
            (_, Some('{' | '[')) => {
                if !is_tagged && !objects::starts_as_call(reader.clone(), self.tools)? {
                    return Err(Stop::NoCall);
                }
                objects::json(reader, self.tools, is_tagged)?
            }
            _ if notation == Notation::Dsml && dsml::starts(reader)? => {
                let calls;
                (calls, is_closed) = dsml::block(reader, self.tools)?;
                calls
            }
            _ if reader.sees("<function")? => vec![xml::call(reader, self.tools, is_tagged)?],
            _ if is_tagged || reader.sees("call:")? => {
                let is_paired = is_tagged && notation == Notation::Pairs;
                let call = if is_paired { pairs::call(reader, self.tools)? } else { None };
                vec![call.map_or_else(|| objects::named(reader, self.tools, is_tagged), Ok)?]
            }
            _ => return Err(Stop::NoCall),
        };
        while !is_closed && reader.skip_any(&["</function>", "}", "]", ")", ";"])? {}
        if is_fenced {
            reader.skip(FENCE)?;
        }
        Ok(Block { calls, is_closed: is_closed || reader.skip_any(self.syntax.calls.closings)? })
    }

    /// A call that lacks its closing tag must not seem to go on in the text after it.
    fn check_rest(&self, mut reader: Reader) -> Read<()> {
        let Some(next) = reader.peek()? else { return Ok(()) };
        let calls = &self.syntax.calls;
        let opening = find_any(reader.rest, calls.openings()).map(|tag| tag.start);
        let rest = &reader.rest[..opening.unwrap_or(reader.rest.len())];
        let closing = find_any(rest, calls.closings.iter().copied()).map(|tag| tag.start);
        let is_another = "{[".contains(next) || rest.starts_with("call:");
        let rest = rest[..closing.unwrap_or(rest.len())].trim_end();
        let ends_as_call = rest.trim_end_matches("</function>").trim_end().ends_with(['}', ']']);
        match () {
            _ if ",:\"'".contains(next) => Err(Stop::Broken),
            _ if opening.or(closing).is_none() && reader.ending == Ending::Open => Err(Stop::More),
            _ if ends_as_call && !is_another => Err(Stop::Broken),
            _ => Ok(()),
        }
    }

    /// A broken call is text as a whole, so that an example in its arguments is never run.
    fn broken(&self, text: &str, start: usize, fault: usize, ending: Ending) -> Outcome {
        let (calls, reasoning) = (&self.syntax.calls, &self.syntax.reasoning);
        let fault = fault.max(start);
        let rest = &text[fault..];
        let closing = find_any(rest, calls.closings.iter().copied());
        let next = find_any(rest, calls.openings()).map(|tag| tag.start..tag.start);
        let next =
            next.filter(|next| calls.close.is_empty() || rest[..next.start].trim().is_empty());
        let end = closing.into_iter().chain(next).min_by_key(|tag| tag.start);
        let end = end.map(|tag| fault + tag.start..fault + tag.end);
        let before = &text[..end.as_ref().map_or(text.len(), |tag| tag.start)];
        let end = match before.find(reasoning.close).filter(|_| self.is_in_reasoning) {
            Some(at) => at..at,
            None if end.is_none() && ending == Ending::Open => return Outcome::More,
            None => end.unwrap_or_else(|| {
                let last = calls.closings.iter().find_map(|tag| text.trim_end().strip_suffix(tag));
                last.map_or(text.len(), str::len)..text.len()
            }),
        };
        let body = &text[start..end.start.max(start)];
        let start = start + body.len() - body.trim_start().len();
        Outcome::Broken(start..start + body.trim().len(), end.end)
    }
}

/// Skips the line that opens a block of code, if one comes next.
fn skip_fence(reader: &mut Reader) -> Read<bool> {
    let is_fenced = reader.skip(FENCE)?;
    if is_fenced {
        reader.until(|c| !c.is_ascii_alphanumeric() && c != '_')?;
    }
    Ok(is_fenced)
}

fn find_any<'a>(text: &str, tags: impl Iterator<Item = &'a str> + Clone) -> Option<Range<usize>> {
    text.match_indices('<').find_map(|(at, _)| {
        tags.clone().find(|tag| text[at..].starts_with(tag)).map(|tag| at..at + tag.len())
    })
}
