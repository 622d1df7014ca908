//! One answer, from logits to events.

use spillway_chat::{Part, Splitter};
use spillway_tokenizer::TextDecoder;

use crate::sampling::Sampler;
use crate::{
    Answer, Error, ErrorKind, Event, FinishReason, Model, Prompt, Result, Sampling, Stats, TokenId,
};

/// The state of an answer that is being written.
pub(crate) struct Writer {
    model: Model,
    sampler: Sampler,
    prompt_tokens: usize,
    limit_tokens: usize,
    tokens: Vec<TokenId>,
    decoder: TextDecoder,
    splitter: Option<Splitter>,
    text: String,
    reasoning: String,
}

impl Writer {
    pub fn new(
        model: &Model,
        prompt: &Prompt,
        sampling: &Sampling,
        context: usize,
    ) -> Result<Self> {
        sampling.check()?;
        model.tokenizer()?;
        let vocabulary = model.vocabulary_size();
        if let Some(token) = prompt.tokens.iter().find(|&&token| token as usize >= vocabulary) {
            let message =
                format!("token {token} is not in the vocabulary. Use ids below {vocabulary}.");
            return Err(Error::new(ErrorKind::Request, message));
        }
        let room = context.saturating_sub(prompt.tokens.len());
        Ok(Self {
            model: model.clone(),
            sampler: Sampler::new(sampling, vocabulary, &prompt.tokens),
            prompt_tokens: prompt.tokens.len(),
            limit_tokens: sampling.max_tokens.map_or(room, |limit| limit.min(room)),
            tokens: Vec::new(),
            decoder: TextDecoder::default(),
            splitter: prompt.in_reasoning.map(Splitter::new),
            text: String::new(),
            reasoning: String::new(),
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
        let token = self.sampler.draw(logits, self.prompt_tokens + self.tokens.len());
        if tokenizer.stop_tokens().contains(&token) {
            return Ok(Some(FinishReason::Stop));
        }
        self.tokens.push(token);
        on_event(Event::Token(token));
        let text = self.decoder.push(tokenizer.bytes(token)).to_owned();
        self.push(&text, on_event);
        Ok((self.tokens.len() == self.limit_tokens).then_some(FinishReason::Length))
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
        let rest = self.decoder.finish();
        self.push(rest, on_event);
        if let Some(part) = self.splitter.as_mut().and_then(Splitter::finish) {
            self.keep(part, on_event);
        }
        let Self { text, reasoning, tokens, .. } = self;
        Answer {
            text,
            reasoning,
            tokens,
            finish_reason: reason,
            stats,
            tool_calls: Vec::new(),
            stop_string: None,
            reasoning_tokens: 0,
            logprobs: Vec::new(),
        }
    }

    fn push(&mut self, text: &str, on_event: &mut dyn FnMut(Event)) {
        match &mut self.splitter {
            Some(splitter) => {
                splitter.push(text).into_iter().for_each(|part| self.keep(part, on_event))
            }
            None if text.is_empty() => {}
            None => self.keep(Part::Text(text.into()), on_event),
        }
    }

    fn keep(&mut self, part: Part, on_event: &mut dyn FnMut(Event)) {
        let (whole, text, event) = match &part {
            Part::Reasoning(text) => (&mut self.reasoning, text, Event::Reasoning(text)),
            Part::Text(text) => (&mut self.text, text, Event::Text(text)),
        };
        whole.push_str(text);
        on_event(event);
    }
}
