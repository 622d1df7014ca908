//! Telling an answer's reasoning, text and calls apart while it streams.

use std::sync::Arc;

use serde_json::Value;

use crate::Tool;
use crate::syntax::{Section, Syntax};

/// A header that runs on beyond this is the answer's text.
const MAX_HEADER_BYTES: usize = 512;

/// A stretch of an answer. Its text is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Reasoning(String),
    /// `offset` counts the bytes that the model wrote before it, of any part.
    Text {
        offset: usize,
        text: String,
    },
    Call {
        name: String,
        arguments: Value,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// Only here does reasoning open. Later, its tag is something that the answer mentions.
    Start,
    Reasoning,
    Text,
}

/// A call that is being read. The held text begins with it.
#[derive(Clone, Copy)]
struct OpenCall {
    body_offset: usize,
    /// No byte is looked at twice, however long the call.
    scanned_bytes: usize,
    is_quoted: bool,
}

/// Drops the tags and the white space around them. The result does not depend on how the answer
/// is cut into pieces.
pub(crate) struct Parser {
    syntax: &'static Syntax,
    /// With none, a call is text.
    tools: Arc<[Tool]>,
    place: Place,
    call: Option<OpenCall>,
    /// Text that could still turn out to be a tag, and its offset.
    held: String,
    offset: usize,
    /// White space that is dropped if a tag follows it, and its offset.
    gap: (String, usize),
    follows_tag: bool,
    follows_call: bool,
    parts: Vec<Part>,
}

impl Parser {
    pub fn new(syntax: &'static Syntax, place: Place, tools: Arc<[Tool]>) -> Self {
        Self {
            syntax,
            tools,
            place,
            call: None,
            held: String::new(),
            offset: 0,
            gap: Default::default(),
            follows_tag: place == Place::Reasoning,
            follows_call: false,
            parts: Vec::new(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.place == Place::Reasoning && self.call.is_none()
    }

    /// What has been read of a call after its opening tag.
    pub fn open_call(&self) -> Option<&str> {
        self.call.map(|call| &self.held[call.body_offset..])
    }

    /// From now on a call is text.
    pub fn forbid_calls(&mut self) {
        self.tools = Arc::default();
    }

    /// Takes the next piece of the answer and returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.held.push_str(text);
        while match (self.call, self.place) {
            (Some(call), _) => self.read_call(call),
            (None, Place::Start) if self.syntax.channels.is_some() => self.read_header(),
            (None, Place::Start) => self.read_start(),
            (None, _) => self.read_prose(),
        } {}
        std::mem::take(&mut self.parts)
    }

    /// Returns what was held back. A call that was cut short is dropped.
    pub fn finish(&mut self, is_whole: bool) -> Vec<Part> {
        let is_header = self.place == Place::Start && self.syntax.channels.is_some();
        let begins_call = self.held.len() > 1
            && !self.tools.is_empty()
            && self.syntax.calls.openings().any(|open| open.starts_with(&self.held));
        match self.call.take() {
            Some(call) if is_whole => self.end_call(call, self.held.len(), 0),
            Some(_) => self.follows_call = true,
            None if (is_header || begins_call) && !is_whole => self.follows_call = true,
            None if is_header && self.held == self.syntax.reasoning.bridge => {}
            None => self.prose(self.held.len()),
        }
        if !self.follows_call {
            self.release_gap();
        }
        self.held.clear();
        std::mem::take(&mut self.parts)
    }

    // Each reader says whether there may be more to read.

    fn read_start(&mut self) -> bool {
        let open = self.syntax.reasoning.open;
        match self.held.trim_start() {
            rest if rest.starts_with(open) => {
                self.pass_tag(self.held.len() - rest.len() + open.len(), Place::Reasoning)
            }
            rest if open.starts_with(rest) => return false,
            _ => self.place = Place::Text,
        }
        true
    }

    fn read_header(&mut self) -> bool {
        let Some(channels) = &self.syntax.channels else { return false };
        let end = self.held.find(channels.header_end).map(|at| at + channels.header_end.len());
        match end
            .filter(|&end| end <= MAX_HEADER_BYTES)
            .map(|end| (end, (channels.section)(&self.held[..end])))
        {
            Some((end, Section::Reasoning)) => self.pass_tag(end, Place::Reasoning),
            Some((end, Section::Call)) if !self.tools.is_empty() => {
                self.call = Some(OpenCall { body_offset: 0, scanned_bytes: end, is_quoted: false });
            }
            Some((end, _)) => self.pass_tag(end, Place::Text),
            None if self.held.len() > MAX_HEADER_BYTES => self.place = Place::Text,
            None => return false,
        }
        true
    }

    fn read_prose(&mut self) -> bool {
        let Syntax { reasoning, calls, channels } = self.syntax;
        let close =
            (self.place == Place::Reasoning || channels.is_some()).then_some(reasoning.close);
        let openings = calls.openings().filter(|_| !self.tools.is_empty() && channels.is_none());
        let found = self.held.char_indices().find_map(|(at, _)| {
            let rest = &self.held[at..];
            let tag = close
                .into_iter()
                .chain(openings.clone())
                .find(|tag| rest.starts_with(tag) || tag.starts_with(rest))?;
            Some((at, tag))
        });
        self.prose(found.map_or(self.held.len(), |(at, _)| at));
        match found {
            Some((_, tag)) if self.held.len() < tag.len() => return false,
            Some((_, tag)) if Some(tag) != close => {
                self.call =
                    Some(OpenCall { body_offset: tag.len(), scanned_bytes: 0, is_quoted: false });
            }
            Some((_, tag)) => self
                .pass_tag(tag.len(), if channels.is_some() { Place::Start } else { Place::Text }),
            None => return false,
        }
        true
    }

    fn read_call(&mut self, mut call: OpenCall) -> bool {
        let calls = &self.syntax.calls;
        if call.scanned_bytes == 0 {
            match self.held[call.body_offset..].trim_start() {
                body if body.starts_with(calls.lead) => call.scanned_bytes = call.body_offset,
                body if calls.lead.starts_with(body) => return false,
                _ => {
                    self.call = None;
                    self.prose(call.body_offset);
                    return true;
                }
            }
        }
        let close = calls.close.as_bytes();
        loop {
            let rest = &self.held.as_bytes()[call.scanned_bytes..];
            let quote = calls.quotes[usize::from(call.is_quoted)].as_bytes();
            let may_close = !call.is_quoted && !close.is_empty();
            call.scanned_bytes += match rest {
                _ if may_close && rest.starts_with(close) => {
                    self.call = None;
                    self.end_call(call, call.scanned_bytes, close.len());
                    return true;
                }
                _ if rest.starts_with(quote) => {
                    call.is_quoted = !call.is_quoted;
                    quote.len()
                }
                [b'\\', _, ..] if quote == b"\"" => 2,
                _ if rest == b"\\"
                    || quote.starts_with(rest)
                    || (may_close && close.starts_with(rest)) =>
                {
                    self.call = Some(call);
                    return false;
                }
                _ => 1,
            };
        }
    }

    fn end_call(&mut self, call: OpenCall, body_end: usize, close_bytes: usize) {
        let calls = (self.syntax.calls.parse)(&self.held[call.body_offset..body_end], &self.tools);
        let calls = calls
            .filter(|calls| !calls.is_empty() && calls.iter().all(|(name, _)| !name.is_empty()));
        let (offset, text) = self.take(body_end + close_bytes);
        self.follows_call = calls.is_some();
        match calls {
            Some(calls) => {
                self.gap.0.clear();
                let part =
                    |(name, arguments)| Part::Call { name, arguments: Value::Object(arguments) };
                self.parts.extend(calls.into_iter().map(part));
            }
            None => {
                self.release_gap();
                self.follows_tag = false;
                self.parts.push(Part::Text { offset, text });
            }
        }
    }

    fn pass_tag(&mut self, tag_end: usize, next: Place) {
        if self.place == Place::Text || self.syntax.reasoning.padding.is_empty() {
            self.release_gap();
        }
        self.gap.0.clear();
        self.take(tag_end);
        self.place = next;
        self.follows_tag = !self.syntax.reasoning.padding.is_empty();
    }

    /// Passes on so many bytes as reasoning or text, all but the white space at their end.
    fn prose(&mut self, bytes: usize) {
        let (offset, text) = self.take(bytes);
        let rest = if self.follows_tag { text.trim_start_matches('\n') } else { &text };
        let offset = offset + text.len() - rest.len();
        self.follows_tag &= rest.is_empty();
        let solid = match self.place {
            Place::Reasoning => rest.trim_end_matches('\n'),
            _ if self.tools.is_empty() => rest,
            _ => rest.trim_end(),
        };
        if !solid.is_empty() {
            self.release_gap();
            self.release(offset, solid.into());
            self.follows_call = false;
        }
        if self.gap.0.is_empty() {
            self.gap.1 = offset + solid.len();
        }
        self.gap.0.push_str(&rest[solid.len()..]);
    }

    fn release_gap(&mut self) {
        let (text, offset) = std::mem::take(&mut self.gap);
        if !text.is_empty() {
            self.release(offset, text);
        }
    }

    fn release(&mut self, offset: usize, text: String) {
        self.parts.push(match self.place {
            Place::Reasoning => Part::Reasoning(text),
            Place::Start | Place::Text => Part::Text { offset, text },
        });
    }

    fn take(&mut self, bytes: usize) -> (usize, String) {
        self.offset += bytes;
        (self.offset - bytes, self.held.drain(..bytes).collect())
    }
}
