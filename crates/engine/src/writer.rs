//! One answer, from logits to events.

use std::ops::ControlFlow;

use spillway_chat::Reply;

use crate::drafts::Drawer;
use crate::sampler::{ALL_LOGITS, Sampler};
use crate::transcript::Transcript;
use crate::{
    Answer, Error, ErrorKind, Event, FinishReason, Model, Prompt, Result, Sampling, Stats, TokenId,
};

/// The state of an answer that is being written.
pub(crate) struct Writer {
    model: Model,
    sampler: Sampler,
    prompt_tokens: usize,
    limit_tokens: usize,
    stop_tokens: Vec<TokenId>,
    tokens: Vec<TokenId>,
    reply: Reply,
    transcript: Transcript,
    alternatives: Option<usize>,
    /// The model's own logits, if logprobs are wanted.
    raw_logits: Vec<f32>,
}

impl Writer {
    pub fn new(
        model: &Model,
        prompt: &Prompt,
        sampling: &Sampling,
        context: usize,
    ) -> Result<Self> {
        sampling.check()?;
        let vocabulary = model.vocabulary_size();
        let biased = sampling.logit_bias.iter().map(|(token, _)| token);
        if let Some(token) =
            prompt.text_tokens().chain(biased).find(|&&token| token as usize >= vocabulary)
        {
            let message =
                format!("token {token} is not in the vocabulary. Use ids below {vocabulary}.");
            return Err(Error::new(ErrorKind::Request, message));
        }
        let room = context.saturating_sub(prompt.tokens.len());
        let sampler = Sampler::new(sampling, vocabulary, &prompt.tokens);
        Ok(Self {
            model: model.clone(),
            prompt_tokens: prompt.tokens.len(),
            limit_tokens: sampling.max_tokens.map_or(room, |limit| limit.min(room)),
            stop_tokens: prompt.stop_tokens.clone(),
            tokens: Vec::new(),
            reply: Reply::new(prompt.turn.as_ref(), model.grammars(), model.tokenizer()?)?,
            // Each turn of a conversation has another prompt, so its calls have other ids.
            transcript: Transcript::new(&sampling.stop, sampler.fingerprint(&prompt.tokens)),
            sampler,
            alternatives: sampling.logprobs,
            raw_logits: Vec::new(),
        })
    }

    /// Draws the next token from the logits after the prompt and [`Self::tokens`], and reports it.
    /// With `None` the answer goes on, and its last token is to be read next.
    pub fn step(
        &mut self,
        logits: &mut [f32],
        on_event: &mut dyn FnMut(Event),
    ) -> Result<Option<FinishReason>> {
        if self.tokens.len() == self.limit_tokens {
            return Ok(Some(FinishReason::Length));
        }
        let tokenizer = self.model.tokenizer()?;
        if self.alternatives.is_some() {
            logits.clone_into(&mut self.raw_logits);
        }
        self.model.suppress(logits);
        let position = self.prompt_tokens + self.tokens.len();
        let sample = &mut |logits: &mut [f32]| self.sampler.draw(logits, position);
        let drawn = self.reply.draw(tokenizer, logits, sample)?;
        let Some(token) = drawn.filter(|token| !self.stop_tokens.contains(token)) else {
            return Ok(Some(self.stop(on_event)));
        };
        if token as usize >= logits.len() {
            let message = "the model's tokenizer has more tokens than its weights. Use another conversion of the model.";
            return Err(Error::new(ErrorKind::Model, message));
        }
        self.tokens.push(token);
        on_event(Event::Token(token));
        let start = self.reply.offset();
        let parts = self.reply.push(tokenizer, token)?;
        if let Some(count) = self.alternatives {
            let logprobs = self.sampler.logprobs(&self.raw_logits, token, count);
            self.transcript.note(start..self.reply.offset(), logprobs);
        }
        self.transcript.push(parts, on_event);
        if let Some((name, arguments)) = self.reply.call_piece() {
            self.transcript.push_call_piece(&name, arguments, on_event);
        }
        if self.reply.is_done() || self.transcript.stop_string.is_some() {
            return Ok(Some(self.stop(on_event)));
        }
        Ok((self.tokens.len() == self.limit_tokens).then_some(FinishReason::Length))
    }

    /// How many of the highest logits the next step needs. The others may be minus infinity.
    pub fn needed_logits(&self) -> usize {
        let lowered = self.reply.most_ruled_out().saturating_add(self.model.suppressed_tokens());
        let needed = self.sampler.deciding_logits().saturating_add(lowered);
        if self.alternatives.is_some() { ALL_LOGITS } else { needed }
    }

    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    /// Reports what was held back.
    pub fn finish(
        mut self,
        reason: FinishReason,
        stats: Stats,
        on_event: &mut dyn FnMut(Event),
    ) -> Answer {
        self.transcript.push(self.reply.finish(false), on_event);
        self.transcript.flush(on_event);
        let Transcript { text, reasoning, tool_calls, logprobs, stop_string, .. } = self.transcript;
        // The white space before a possible call is held back, and a stop string may be in it.
        let is_stopped = reason == FinishReason::Length && stop_string.is_some();
        Answer {
            text,
            reasoning,
            tokens: self.tokens,
            finish_reason: if is_stopped { FinishReason::Stop } else { reason },
            stats,
            tool_calls,
            stop_string,
            reasoning_tokens: self.reply.reasoning_tokens(),
            logprobs,
        }
    }

    /// Some syntaxes close a call only by ending the answer.
    fn stop(&mut self, on_event: &mut dyn FnMut(Event)) -> FinishReason {
        self.transcript.push(self.reply.finish(true), on_event);
        if self.transcript.tool_calls.is_empty() {
            FinishReason::Stop
        } else {
            FinishReason::ToolCalls
        }
    }
}

/// A writer that takes steps for as long as its answer goes on.
pub(crate) struct Writing<'a> {
    pub writer: &'a mut Writer,
    pub outcome: &'a mut Option<Result<FinishReason>>,
    /// It may cancel the answer.
    pub on_event: &'a mut dyn FnMut(Event) -> ControlFlow<()>,
}

impl Writing<'_> {
    /// The token to read next, if the answer goes on.
    pub fn unread(&self) -> Option<TokenId> {
        self.writer.tokens.last().copied().filter(|_| self.outcome.is_none())
    }
}

impl Drawer for Writing<'_> {
    /// The draw has the same random number as the real one will, so they agree more often than chance.
    fn guess(&mut self, logits: &mut [f32], position: usize) -> TokenId {
        self.writer.sampler.peek(logits, position)
    }

    fn needed_logits(&self) -> usize {
        self.writer.needed_logits()
    }

    fn draw(&mut self, logits: &mut [f32]) -> Option<TokenId> {
        let mut is_cancelled = false;
        let step = self
            .writer
            .step(logits, &mut |event| is_cancelled |= (self.on_event)(event).is_break());
        *self.outcome = step.transpose().or(is_cancelled.then_some(Ok(FinishReason::Cancelled)));
        self.unread()
    }

    fn remaining(&self) -> usize {
        self.writer.limit_tokens - self.writer.tokens.len()
    }
}
