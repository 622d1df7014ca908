//! Telling an answer's reasoning, text and calls apart while it streams.
//!
//! The answer is looked at one character at a time, so the result does not depend on how it is cut
//! into pieces.

mod calls;
mod content;
mod dsml;
mod header;
mod markdown;
mod objects;
mod pairs;
mod parameters;
mod preview;
mod reader;
mod unquoted;
mod xml;

use std::sync::Arc;

use serde_json::Value;

use crate::Tool;
use crate::syntax::{Headers, Marker, Syntax};
use calls::{Candidate, Opening, Outcome, Setting};
use header::Section;
use markdown::Markdown;
use preview::Preview;
use reader::Ending;
pub(crate) use reader::is_plain_key;

/// A possible call is read from its start again at the end of each tag, and whenever it has grown
/// by an eighth. Past this many readings of each byte of the answer, the first kind is left out.
const EAGER_READINGS: usize = 24;
/// Past this many, nothing more is taken for a call. Only thousands of false starts get so far.
const MAX_READINGS: usize = 96;
const FREE_READING_BYTES: usize = 1 << 16;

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
    /// Before the answer's first word, or before a message's header.
    Start,
    Reasoning,
    Text,
}

/// Why the unread text is being held back.
enum Hold {
    /// It may be a call, which is read again once it has so many bytes.
    Call(Opening, usize),
    /// It starts with a marker in Markdown's code. That is text if the code closes, which has been
    /// looked for in so many bytes.
    Code(Markdown, usize),
}

/// What the last thing other than white space was.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Last {
    Marker,
    Call,
    Prose,
}

/// Drops the markers and the white space around them.
pub(crate) struct Parser {
    syntax: &'static Syntax,
    markers: Vec<(&'static str, Marker)>,
    /// With none, a call is text.
    tools: Arc<[Tool]>,
    place: Place,
    /// The text is JSON under a schema, so a marker in it is part of a string.
    is_verbatim: bool,
    /// A message is open that the model will end with a marker.
    awaits_marker: bool,
    /// The end of the answer so far. It starts at `offset`, and `read_bytes` of it are done with.
    buffer: String,
    offset: usize,
    read_bytes: usize,
    hold: Option<Hold>,
    preview: Preview,
    reread_bytes: usize,
    markdown: Markdown,
    /// White space that is dropped if a tag follows it, with its offsets.
    gap: Vec<(usize, char)>,
    last: Last,
    follows_space: bool,
    drops_newlines: bool,
    has_text: bool,
    parts: Vec<Part>,
}

impl Parser {
    pub fn new(syntax: &'static Syntax, place: Place, tools: Arc<[Tool]>) -> Self {
        Self {
            syntax,
            markers: syntax.markers().collect(),
            tools,
            place,
            is_verbatim: false,
            awaits_marker: false,
            buffer: String::new(),
            offset: 0,
            read_bytes: 0,
            hold: None,
            preview: Preview::default(),
            reread_bytes: 0,
            markdown: Markdown::default(),
            gap: Vec::new(),
            last: if place == Place::Text { Last::Prose } else { Last::Marker },
            follows_space: false,
            drops_newlines: place == Place::Reasoning,
            has_text: place == Place::Text,
            parts: Vec::new(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.place == Place::Reasoning && self.open_call().is_none()
    }

    /// The tool that the opening of a call has named, if any, and what has been read after it.
    pub fn open_call(&self) -> Option<(Option<&str>, &str)> {
        match &self.hold {
            Some(Hold::Call(Opening::Tag(bytes), _)) => Some((None, &self.unread()[*bytes..])),
            Some(Hold::Call(Opening::Header(bytes, name), _)) => {
                let tool = objects::find_tool(&self.tools, name);
                Some((Some(tool.map_or(name, |tool| &tool.name)), &self.unread()[*bytes..]))
            }
            _ => None,
        }
    }

    /// The name of the tool in a call that is open, and more of its arguments, if there is more.
    pub fn call_piece(&mut self) -> Option<(String, &str)> {
        let Some(Hold::Call(opening, _)) = &self.hold else { return None };
        let (syntax, is_in_reasoning) = (self.syntax, self.place == Place::Reasoning);
        let call = Candidate { syntax, tools: &self.tools, opening, is_in_reasoning };
        self.preview.next(&call, self.offset + self.read_bytes, &self.buffer[self.read_bytes..])
    }

    /// From now on the text is passed on as it is.
    pub fn keep_verbatim(&mut self) {
        (self.is_verbatim, self.tools) = (true, Arc::default());
    }

    /// Takes the next piece of the answer and returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        for character in text.chars() {
            self.buffer.push(character);
            while self.step(Ending::Open) {}
        }
        if self.read_bytes * 2 >= self.buffer.len() {
            self.buffer.drain(..self.read_bytes);
            self.offset += std::mem::take(&mut self.read_bytes);
        }
        std::mem::take(&mut self.parts)
    }

    /// Returns what was held back. A call that was cut short is dropped.
    pub fn finish(&mut self, is_whole: bool) -> Vec<Part> {
        while self.step(if is_whole { Ending::Whole } else { Ending::Cut }) {}
        if self.last != Last::Call {
            self.release_gap();
        }
        std::mem::take(&mut self.parts)
    }

    fn unread(&self) -> &str {
        &self.buffer[self.read_bytes..]
    }

    /// Says whether there may be more to read, as do the readers that it calls.
    fn step(&mut self, ending: Ending) -> bool {
        let Some(first) = self.unread().chars().next() else { return false };
        match self.hold.take() {
            Some(Hold::Call(opening, due_bytes)) => self.read_call(opening, due_bytes, ending),
            Some(Hold::Code(markdown, bytes)) => self.read_code(markdown, bytes, ending),
            None if self.place == Place::Start && self.syntax.channels.is_some() => {
                self.read_header(ending)
            }
            None if first == '<' && !self.is_verbatim => self.read_marker(ending),
            None => self.read_prose(),
        }
    }

    fn read_header(&mut self, ending: Ending) -> bool {
        let header = match &self.syntax.channels {
            Some(channels) if channels.headers == Headers::Tokens => {
                content::read(self.unread(), ending, &self.tools, self.syntax, channels)
            }
            _ => header::read(self.unread(), ending, &self.tools),
        };
        let Ok((bytes, section)) = header else { return self.wait(ending) };
        self.awaits_marker = section != Section::Final;
        match section {
            Section::Reasoning => self.enter(Place::Reasoning, bytes),
            Section::Call(name) if self.may_call() => {
                self.enter(Place::Text, 0);
                self.hold = Some(Hold::Call(Opening::Header(bytes, name), 0));
            }
            _ => self.enter(Place::Text, bytes),
        }
        true
    }

    /// Waits for more. If a limit has cut the answer short, what was awaited is dropped.
    fn wait(&mut self, ending: Ending) -> bool {
        if ending != Ending::Open {
            (self.read_bytes, self.hold, self.last) = (self.buffer.len(), None, Last::Call);
        }
        false
    }

    fn may_call(&self) -> bool {
        let allowed_bytes = (self.offset + self.buffer.len()) * MAX_READINGS + FREE_READING_BYTES;
        !self.tools.is_empty() && self.reread_bytes < allowed_bytes
    }

    fn read_marker(&mut self, ending: Ending) -> bool {
        let unread = self.unread();
        let markers = self.markers.iter().filter(|(spelling, marker)| {
            is_control(spelling) || !(marker.is_of_call() && self.tools.is_empty())
        });
        let may_grow =
            |spelling: &str| spelling.len() > unread.len() && spelling.starts_with(unread);
        match markers.clone().find(|(spelling, _)| may_grow(spelling)) {
            Some(_) if ending == Ending::Open => return false,
            Some((_, Marker::Call)) if ending == Ending::Cut && unread.len() > 1 => {
                return self.wait(ending);
            }
            _ => {}
        }
        let found = markers.filter(|(spelling, _)| unread.starts_with(spelling));
        let Some(&(spelling, marker)) = found.max_by_key(|(spelling, _)| spelling.len()) else {
            return self.read_prose();
        };
        let ends_reasoning =
            self.place == Place::Reasoning && spelling == self.syntax.reasoning.close;
        let is_in_code =
            self.markdown.is_in_code() && (self.markdown.is_in_span() || !self.awaits_marker);
        // The rest is decided without waiting where the steering has to act at once.
        if ends_reasoning && !self.markdown.is_in_span() {
            self.obey(marker, spelling.len());
        } else if marker == Marker::Call && self.may_call() {
            let opening = if is_in_code { Opening::InCode } else { Opening::Tag(spelling.len()) };
            self.hold = Some(Hold::Call(opening, 0));
        } else if is_in_code && !ends_reasoning {
            self.hold = Some(Hold::Code(self.markdown, 0));
        } else {
            return self.read_mention(spelling, marker, ending);
        }
        true
    }

    /// Obeys a marker that opens no call, unless the prose only speaks of it.
    fn read_mention(&mut self, spelling: &str, marker: Marker, ending: Ending) -> bool {
        let ends_reasoning =
            self.place == Place::Reasoning && spelling == self.syntax.reasoning.close;
        let is_certain = !ends_reasoning
            && (is_control(spelling)
                || (self.place == Place::Start && marker == Marker::Reasoning));
        let next = self.unread()[spelling.len()..].chars().next();
        if !is_certain && next.is_none() && ending == Ending::Open {
            return false;
        }
        let ends_line = next.is_none_or(|next| next == '\n' || next == '\r');
        let is_meant = match marker {
            _ if is_certain => true,
            _ if ends_reasoning => next != Some('`'),
            _ if self.last != Last::Prose => next != Some(' '),
            _ if self.markdown.starts_line() => ends_line || next == Some('<'),
            Marker::Reasoning => {
                !self.follows_space && next.is_some_and(|next| "\n<".contains(next))
            }
            _ => false,
        };
        if is_meant {
            self.obey(marker, spelling.len());
        } else {
            self.prose(spelling.len());
        }
        true
    }

    fn obey(&mut self, marker: Marker, bytes: usize) {
        match marker {
            Marker::Reasoning if self.place != Place::Reasoning => {
                self.enter(Place::Reasoning, bytes)
            }
            Marker::ReasoningEnd if self.place == Place::Reasoning => {
                self.enter(Place::Text, bytes)
            }
            Marker::Header => self.enter(Place::Start, 0),
            _ => {
                self.read_bytes += bytes;
                self.last = if self.last == Last::Call { Last::Call } else { Last::Marker };
                if !self.has_text && self.place != Place::Reasoning {
                    self.gap.clear();
                    self.drops_newlines = true;
                }
            }
        }
    }

    fn enter(&mut self, place: Place, marker_bytes: usize) {
        let is_padded = !self.syntax.reasoning.padding.is_empty();
        let is_content = match self.place {
            Place::Reasoning => !is_padded,
            Place::Start | Place::Text => self.has_text && self.last != Last::Call,
        };
        if is_content {
            self.release_gap();
        }
        self.gap.clear();
        self.read_bytes += marker_bytes;
        (self.place, self.markdown, self.last) = (place, Markdown::default(), Last::Marker);
        self.drops_newlines = is_padded && (place == Place::Reasoning || !self.has_text);
    }

    fn read_code(&mut self, mut markdown: Markdown, mut bytes: usize, ending: Ending) -> bool {
        let close = self.syntax.reasoning.close;
        let mut is_closed = None;
        for character in self.unread()[bytes..].chars() {
            // A run of backticks counts once it is over.
            if character != '`' && !markdown.is_in_code() {
                is_closed = Some(true);
                break;
            }
            markdown.push(character);
            bytes += character.len_utf8();
            if (character == '\n' && !markdown.is_in_code())
                || (self.place == Place::Reasoning && self.unread()[..bytes].ends_with(close))
            {
                is_closed = Some(false);
                break;
            }
        }
        match (is_closed, ending) {
            (None, Ending::Open) => {
                self.hold = Some(Hold::Code(markdown, bytes));
                return false;
            }
            (Some(false), _) => self.markdown.leave_code(),
            (None, Ending::Whole) if markdown.is_in_code() => self.markdown.leave_code(),
            _ => self.prose(bytes),
        }
        true
    }

    fn read_call(&mut self, opening: Opening, due_bytes: usize, mut ending: Ending) -> bool {
        let (unread, is_in_reasoning) = (self.unread(), self.place == Place::Reasoning);
        let eager_bytes = (self.offset + self.buffer.len()) * EAGER_READINGS + FREE_READING_BYTES;
        let is_marked = matches!(opening, Opening::Tag(_) | Opening::Header(..));
        // The end of the reasoning is also the end of what is only perhaps a call in it.
        let is_over =
            is_in_reasoning && !is_marked && unread.ends_with(self.syntax.reasoning.close);
        if is_over {
            ending = Ending::Cut;
        } else if ending == Ending::Open
            && unread.len() < due_bytes
            && !(unread.ends_with('>') && self.reread_bytes < eager_bytes)
        {
            self.hold = Some(Hold::Call(opening, due_bytes));
            return false;
        }
        let candidate = Candidate {
            syntax: self.syntax,
            tools: &self.tools,
            opening: &opening,
            is_in_reasoning,
        };
        let ((outcome, bytes), length) = (candidate.read(unread, ending), unread.len());
        self.reread_bytes += bytes;
        match outcome {
            Outcome::More => {
                self.hold = Some(Hold::Call(opening, length + length / 8));
                return self.wait(ending);
            }
            Outcome::Calls(calls, bytes) => {
                self.gap.clear();
                self.read_bytes += bytes;
                (self.last, self.markdown) = (Last::Call, Markdown::default());
                self.drops_newlines = !self.has_text;
                let part =
                    |(name, arguments)| Part::Call { name, arguments: Value::Object(arguments) };
                self.parts.extend(calls.into_iter().map(part));
            }
            Outcome::Broken(body, bytes) => {
                let start = self.read_bytes;
                self.read_bytes += body.start;
                self.prose_without_controls(start + body.end);
                (self.read_bytes, self.markdown) = (start + bytes, Markdown::default());
            }
            Outcome::NoCall => match opening {
                Opening::InCode => self.hold = Some(Hold::Code(self.markdown, 0)),
                Opening::Tag(bytes) => {
                    let spelling = self.unread()[..bytes].to_owned();
                    self.read_mention(&spelling, Marker::Call, ending);
                }
                Opening::Bare(_) | Opening::Header(..) => self.prose(1),
            },
        }
        if self.syntax.channels.is_some() && is_marked {
            self.enter(Place::Start, 0);
        }
        true
    }

    /// Passes on one character, unless it may begin a call that lacks its tag.
    fn read_prose(&mut self) -> bool {
        let Some(first) = self.unread().chars().next() else { return false };
        let setting = match self.place {
            Place::Reasoning if self.markdown.starts_line() => Setting::Reasoning,
            Place::Reasoning => Setting::InLine,
            _ if self.last == Last::Call => Setting::AfterCall,
            _ if !self.has_text => Setting::StartsAnswer,
            _ if self.markdown.starts_line() => Setting::StartsLine,
            _ => Setting::InLine,
        };
        let may_begin = match first {
            '`' => setting == Setting::StartsAnswer,
            '{' => true,
            _ => self.syntax.calls.lead.starts_with(first),
        };
        if may_begin
            && self.syntax.channels.is_none()
            && !self.markdown.is_in_code()
            && self.may_call()
        {
            self.hold = Some(Hold::Call(Opening::Bare(setting), 0));
        } else {
            self.prose(first.len_utf8());
        }
        true
    }

    fn prose_without_controls(&mut self, end: usize) {
        while let Some(first) = self.buffer[self.read_bytes.min(end)..end].chars().next() {
            let controls =
                self.markers.iter().map(|(each, _)| each).filter(|each| is_control(each));
            match controls
                .filter(|each| self.unread().starts_with(*each))
                .map(|each| each.len())
                .max()
            {
                Some(bytes) => self.read_bytes += bytes,
                None => self.prose(first.len_utf8()),
            }
        }
    }

    /// Passes on so many bytes as reasoning or text, all but the white space at their end.
    fn prose(&mut self, bytes: usize) {
        let end = self.read_bytes + bytes;
        while let Some(character) = self.buffer[self.read_bytes..end].chars().next() {
            let offset = self.offset + self.read_bytes;
            self.read_bytes += character.len_utf8();
            self.markdown.push(character);
            self.follows_space = character == ' ';
            self.drops_newlines &= character == '\n';
            let is_gap = match self.place {
                Place::Reasoning => character == '\n',
                Place::Text if self.has_text && self.tools.is_empty() => false,
                Place::Start | Place::Text => character.is_whitespace(),
            };
            if is_gap {
                self.gap.extend((!self.drops_newlines).then_some((offset, character)));
                continue;
            }
            if self.place != Place::Reasoning {
                (self.place, self.has_text) = (Place::Text, true);
            }
            self.release_gap();
            self.release(offset, character);
            self.last = Last::Prose;
        }
    }

    fn release_gap(&mut self) {
        for (offset, character) in std::mem::take(&mut self.gap) {
            self.release(offset, character);
        }
    }

    fn release(&mut self, at: usize, character: char) {
        match (self.place == Place::Reasoning, self.parts.last_mut()) {
            (true, Some(Part::Reasoning(text))) => text.push(character),
            (true, _) => self.parts.push(Part::Reasoning(character.into())),
            (false, Some(Part::Text { offset, text })) if *offset + text.len() == at => {
                text.push(character)
            }
            (false, _) => self.parts.push(Part::Text { offset: at, text: character.into() }),
        }
    }
}

/// Control tokens have a bar in every family. Other markers look like the tags of any document.
fn is_control(spelling: &str) -> bool {
    spelling.contains('|') || spelling.ends_with("｜>")
}
