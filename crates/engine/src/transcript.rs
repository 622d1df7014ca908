//! What a caller sees of an answer: its parts, up to the first stop string.

use std::collections::VecDeque;
use std::ops::Range;

use spillway_chat::Part;

use crate::{Event, Logprobs, ToolCall};

#[derive(Default)]
pub(crate) struct Transcript {
    pub text: String,
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
    pub logprobs: Vec<Logprobs>,
    pub stop_string: Option<String>,
    stop: Vec<String>,
    /// The rest of the text could still turn out to be a stop string.
    sent_bytes: usize,
    first_call_id: u64,
    /// Tokens that may be text or not, with their bytes in all that the model wrote.
    unsorted: VecDeque<(Range<usize>, Logprobs)>,
    /// Tokens of text that has not been sent, with their offsets in it.
    unsent: VecDeque<(usize, Logprobs)>,
}

impl Transcript {
    pub fn new(stop: &[String], first_call_id: u64) -> Self {
        let stop = stop.iter().filter(|text| !text.is_empty()).cloned().collect();
        Self { stop, first_call_id, ..Self::default() }
    }

    /// Keeps a token's logprobs until it is known whether those bytes are text.
    pub fn note(&mut self, bytes: Range<usize>, logprobs: Logprobs) {
        // A token that completes no character belongs to the next one.
        self.unsorted.push_back((bytes.start..bytes.end.max(bytes.start + 1), logprobs));
    }

    pub fn push(&mut self, parts: Vec<Part>, on_event: &mut dyn FnMut(Event)) {
        for part in parts {
            match part {
                _ if self.stop_string.is_some() => return,
                Part::Reasoning(text) => {
                    self.reasoning.push_str(&text);
                    on_event(Event::Reasoning(&text));
                }
                Part::Text { offset, text } => self.push_text(offset, &text, on_event),
                Part::Call { name, arguments } => {
                    self.flush(on_event);
                    let call = ToolCall::new(self.next_call_id(), name, arguments);
                    on_event(Event::ToolCall(&call));
                    self.tool_calls.push(call);
                }
            }
        }
    }

    pub fn push_call_piece(
        &mut self,
        name: &str,
        arguments: &str,
        on_event: &mut dyn FnMut(Event),
    ) {
        if self.stop_string.is_none() {
            self.flush(on_event);
            on_event(Event::ToolCallPiece { id: &self.next_call_id(), name, arguments });
        }
    }

    fn next_call_id(&self) -> String {
        format!("call_{:016x}", self.first_call_id.wrapping_add(self.tool_calls.len() as u64))
    }

    /// Sends the text that did not become a stop string after all.
    pub fn flush(&mut self, on_event: &mut dyn FnMut(Event)) {
        self.send(self.text.len(), on_event);
    }

    fn push_text(&mut self, offset: usize, text: &str, on_event: &mut dyn FnMut(Event)) {
        while let Some((bytes, logprobs)) =
            self.unsorted.pop_front_if(|(bytes, _)| bytes.start < offset + text.len())
        {
            if bytes.end > offset {
                self.unsent
                    .push_back((self.text.len() + bytes.start.saturating_sub(offset), logprobs));
            }
        }
        self.text.push_str(text);
        let held = &self.text[self.sent_bytes..];
        let found = self.stop.iter().filter_map(|stop| Some((held.find(stop)?, stop)));
        // The one that ends first, so that the choice does not depend on the length of a token.
        let bytes = match found.min_by_key(|&(at, stop)| (at + stop.len(), at)) {
            Some((at, stop)) => {
                self.stop_string = Some(stop.clone());
                self.text.truncate(self.sent_bytes + at);
                at
            }
            None => {
                let begins_stop =
                    |&at: &usize| self.stop.iter().any(|stop| stop.starts_with(&held[at..]));
                held.char_indices().map(|(at, _)| at).find(begins_stop).unwrap_or(held.len())
            }
        };
        self.send(self.sent_bytes + bytes, on_event);
    }

    fn send(&mut self, end: usize, on_event: &mut dyn FnMut(Event)) {
        while let Some((_, logprobs)) = self.unsent.pop_front_if(|(offset, _)| *offset < end) {
            on_event(Event::Logprobs(&logprobs));
            self.logprobs.push(logprobs);
        }
        if end > self.sent_bytes {
            on_event(Event::Text(&self.text[self.sent_bytes..end]));
            self.sent_bytes = end;
        }
    }
}
