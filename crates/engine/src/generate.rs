//! The loop that turns a prompt into an answer.

use std::ops::ControlFlow;

use spillway_chat::{Part, Splitter};
use spillway_tokenizer::TextDecoder;

use crate::sampling::Sampler;
use crate::{Prompt, Result, Sampling, Session, Stats, TokenId};

/// What a call reports as it goes. Answering with `Break` stops it within a token or a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended it.
    Stop,
    /// It reached [`Sampling::max_tokens`] or the end of the context.
    Length,
    /// The caller stopped it.
    Cancelled,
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
}

/// Sorts an answer's text into its two parts, and passes them on.
struct Transcript<F> {
    on_event: F,
    splitter: Option<Splitter>,
    text: String,
    reasoning: String,
    cancelled: bool,
}

impl<F: FnMut(Event) -> ControlFlow<()>> Transcript<F> {
    fn push(&mut self, text: &str) {
        match &mut self.splitter {
            Some(splitter) => splitter.push(text).into_iter().for_each(|part| self.keep(part)),
            None if text.is_empty() => {}
            None => self.keep(Part::Text(text.into())),
        }
    }

    fn keep(&mut self, part: Part) {
        let (whole, text, event) = match &part {
            Part::Reasoning(text) => (&mut self.reasoning, text, Event::Reasoning(text)),
            Part::Text(text) => (&mut self.text, text, Event::Text(text)),
        };
        whole.push_str(text);
        self.report(event);
    }

    fn report(&mut self, event: Event) {
        self.cancelled |= (self.on_event)(event).is_break();
    }
}

impl Session {
    /// Answers a prompt, reusing whatever it shares with the last one and its answer.
    pub fn generate(
        &mut self,
        prompt: &Prompt,
        sampling: &Sampling,
        mut on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Answer> {
        sampling.check()?;
        let model = self.model().clone();
        let tokenizer = model.tokenizer()?;
        let prefill = self.prefill(prompt, &mut on_event)?;
        let room = self.sequence.arena.context - prompt.tokens.len();
        let limit = sampling.max_tokens.map_or(room, |limit| limit.min(room));

        let mut sampler = Sampler::new(sampling, model.vocabulary_size(), &prompt.tokens);
        let (mut decoder, mut tokens) = (TextDecoder::default(), Vec::with_capacity(limit));
        let mut transcript = Transcript {
            on_event,
            splitter: prompt.turn.map(|turn| Splitter::new(turn.in_reasoning)),
            text: String::new(),
            reasoning: String::new(),
            cancelled: prefill.flow.is_break(),
        };
        let finish_reason = loop {
            if transcript.cancelled {
                break FinishReason::Cancelled;
            }
            if tokens.len() == limit {
                break FinishReason::Length;
            }
            if let Some(&last) = tokens.last() {
                self.decode(last)?;
            }
            let token = sampler.draw(&mut self.logits, self.sequence.len());
            if tokenizer.stop_tokens().contains(&token) {
                break FinishReason::Stop;
            }
            tokens.push(token);
            transcript.report(Event::Token(token));
            transcript.push(decoder.push(tokenizer.bytes(token)));
        };
        transcript.push(decoder.finish());
        if let Some(part) = transcript.splitter.as_mut().and_then(Splitter::finish) {
            transcript.keep(part);
        }
        let (Transcript { text, reasoning, .. }, stats) =
            (transcript, self.stats(&prefill, tokens.len()));
        Ok(Answer { text, reasoning, tokens, finish_reason, stats })
    }
}
