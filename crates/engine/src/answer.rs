//! An answer, and the events that it is made of.

use crate::{Message, Role, Stats, TokenId, ToolCall};

/// What a call reports as it goes. Answering with `Break` stops it within a token or a layer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// So much has been read of the prompt's tokens that were not cached.
    #[non_exhaustive]
    Prefill {
        /// Tokens read, counting a part of a chunk by its layers.
        done_tokens: usize,
        /// Tokens to read in all.
        total_tokens: usize,
    },
    /// The answer's next token. Its text follows once it is whole characters.
    Token(TokenId),
    /// More of what the model thinks before it answers.
    Reasoning(&'a str),
    /// More of the answer.
    Text(&'a str),
    /// More of a long call that is still being written, to be shown and not to be run. The pieces
    /// are the start of the next [`Self::ToolCall`], unless the call is cut short or turns out broken.
    #[non_exhaustive]
    ToolCallPiece {
        /// The id that the call will have.
        id: &'a str,
        /// The tool's name.
        name: &'a str,
        /// The next piece of the arguments, as compact JSON.
        arguments: &'a str,
    },
    /// A call, once it is whole.
    ToolCall(&'a ToolCall),
    /// One for each token of the answer's text, before that text, if
    /// [`crate::Sampling::logprobs`] asks.
    Logprobs(&'a Logprobs),
}

/// How likely the model itself found a token: before any bias, penalty, temperature or constraint.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token that was drawn.
    pub token: TokenId,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// The likeliest tokens and theirs, highest first.
    pub alternatives: Vec<(TokenId, f32)>,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended it, or it reached a stop string.
    Stop,
    /// It reached [`crate::Sampling::max_tokens`] or the end of the context.
    Length,
    /// The caller stopped it.
    Cancelled,
    /// The model ended it, and waits for the results of its calls.
    ToolCalls,
}

/// A finished answer.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// The answer, without the reasoning.
    pub text: String,
    /// What the model thought first. It is empty for a raw prompt, whose output is all text.
    pub reasoning: String,
    /// The tokens of both, without the stop token.
    pub tokens: Vec<TokenId>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// What it cost.
    pub stats: Stats,
    /// The calls that it made.
    pub tool_calls: Vec<ToolCall>,
    /// The one of [`crate::Sampling::stop`] that ended it.
    pub stop_string: Option<String>,
    /// How many of its tokens were reasoning.
    pub reasoning_tokens: usize,
    /// One for each token of the text, if [`crate::Sampling::logprobs`] asks.
    pub logprobs: Vec<Logprobs>,
}

impl Answer {
    /// The answer as the conversation's next message.
    pub fn message(&self) -> Message {
        let mut message = Message::new(Role::Assistant, &self.text);
        message.reasoning = Some(self.reasoning.clone()).filter(|text| !text.is_empty());
        message.tool_calls = self.tool_calls.clone();
        message
    }
}
