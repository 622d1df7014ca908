//! The one stream of events that every dialect is translated from.

use std::fmt::{Display, Write};

use jiff::Timestamp;
use spillway_engine::{Answer, FinishReason, Logprobs, Model, ToolCall};

use crate::failure::Failure;

pub const EVENTS: &str = "text/event-stream; charset=utf-8";

#[derive(Clone, Debug)]
pub enum Piece {
    /// The request has left the queue.
    Started {
        cached_tokens: usize,
    },
    Prefill {
        done_tokens: usize,
        total_tokens: usize,
    },
    Reasoning(String),
    Text(String, Vec<Logprobs>),
    /// More of a call that is still being written. Its `Call` comes next, if it comes at all.
    Arguments(Arguments),
    Call(ToolCall),
}

/// A stretch of the JSON of a call's arguments.
#[derive(Clone, Debug)]
pub struct Arguments {
    pub id: String,
    pub name: String,
    pub json: String,
}

impl Arguments {
    /// What follows the part of a call that has been sent.
    pub fn rest(call: &ToolCall, sent_bytes: usize) -> Self {
        let json = call.arguments.to_string().split_off(sent_bytes);
        Self { id: call.id.clone(), name: call.name.clone(), json }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Stop,
    StopString(String),
    Length,
    Calls,
}

/// A finished answer.
pub struct Outcome {
    pub reasoning: String,
    pub text: String,
    pub logprobs: Vec<Logprobs>,
    pub calls: Vec<ToolCall>,
    pub ending: Ending,
    /// With the cached ones.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// With those of the reasoning.
    pub output_tokens: usize,
    pub reasoning_tokens: usize,
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
}

impl Outcome {
    /// None if it was cancelled, since half an answer must not pass for a whole one.
    pub fn new(answer: Answer) -> Option<Self> {
        let Answer { reasoning, text, logprobs, tool_calls, stats, reasoning_tokens, .. } = answer;
        let ending = match answer.finish_reason {
            FinishReason::Stop => answer.stop_string.map_or(Ending::Stop, Ending::StopString),
            FinishReason::Length => Ending::Length,
            FinishReason::ToolCalls => Ending::Calls,
            _ => return None,
        };
        Some(Self {
            reasoning,
            text,
            logprobs,
            calls: tool_calls,
            ending,
            prompt_tokens: stats.prompt_tokens,
            cached_tokens: stats.cached_tokens,
            output_tokens: stats.generated_tokens,
            reasoning_tokens,
            prefill_tokens_per_second: stats.prefill_tokens_per_second,
            decode_tokens_per_second: stats.decode_tokens_per_second,
        })
    }

    /// Whether a user's message comes next.
    pub fn ends_the_turn(&self) -> bool {
        self.ending == Ending::Stop && self.calls.is_empty()
    }

    /// The answer as if it had all been streamed at once.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        let reasoning =
            (!self.reasoning.is_empty()).then(|| Piece::Reasoning(self.reasoning.clone()));
        let text = (!self.text.is_empty() || !self.logprobs.is_empty())
            .then(|| Piece::Text(self.text.clone(), self.logprobs.clone()));
        reasoning.into_iter().chain(text).chain(self.calls.iter().cloned().map(Piece::Call))
    }
}

/// What a reply knows from the start.
pub struct Heading {
    pub model: Model,
    pub model_name: String,
    pub id: String,
    pub created: Timestamp,
}

impl Heading {
    pub fn new(model: &Model, model_name: &str) -> Self {
        // An id gives access to a stored response, so it must not follow from earlier ones.
        let mut random = [0; 16];
        getrandom::fill(&mut random).expect("the system has random numbers");
        let (id, created) = (format!("{:032x}", u128::from_le_bytes(random)), Timestamp::now());
        Self { model: model.clone(), model_name: model_name.into(), id, created }
    }
}

/// One answer in one dialect. A stream is `open`, any of `piece` and `keep_alive`, and then `finish`
/// or `fail`; each adds its bytes to `out`. An unstreamed answer is only `whole`.
pub trait Reply: Send {
    fn stream_type(&self) -> &'static str {
        EVENTS
    }
    /// Whether [`Piece::Arguments`] reach the client.
    fn streams_arguments(&self) -> bool {
        false
    }
    /// The request has a place in the queue.
    fn accept(&mut self) {}
    fn open(&mut self, out: &mut String, prompt_tokens: usize);
    fn piece(&mut self, out: &mut String, piece: Piece);
    /// Whether the pieces so far are all that the client wants, so that the answer can be stopped.
    fn has_enough(&self) -> bool {
        false
    }
    /// Something that the dialect's clients count as a sign of life, and that changes nothing.
    fn keep_alive(&mut self, out: &mut String);
    fn finish(&mut self, out: &mut String, outcome: &Outcome);
    fn fail(&mut self, out: &mut String, failure: &Failure);
    fn whole(&mut self, outcome: &Outcome) -> String;
    /// A whole stream that refuses the request, for a failure that Codex would not act on as a status.
    fn refusal(&mut self, _failure: &Failure) -> Option<String> {
        None
    }
}

pub fn write_data(out: &mut String, data: impl Display) {
    let _ = write!(out, "data: {data}\n\n");
}

pub fn write_event(out: &mut String, name: &str, data: impl Display) {
    let _ = writeln!(out, "event: {name}");
    write_data(out, data);
}

/// `object`, which has fields, with one more that is JSON already. Long values are kept as text,
/// because a tree of them would be many times larger.
pub fn with_field(object: &impl Display, key: &str, json: impl Display) -> String {
    let mut text = object.to_string();
    text.pop();
    let _ = write!(text, ",\"{key}\":{json}}}");
    text
}
