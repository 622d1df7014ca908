//! One answer to a chat prompt: which tokens may come next, and what they mean.

use std::sync::Arc;

use spillway_tokenizer::{TextDecoder, TokenId, Tokenizer};

use crate::parser::Parser;
use crate::steering::Steering;
use crate::{Error, Grammars, Part, Turn};

/// A budget waits for the end of a character, which is at most so many tokens away.
const MAX_OVERRUN_TOKENS: usize = 3;

/// An answer that is being written. Each token comes from [`Self::draw`] and goes to [`Self::push`].
pub struct Reply {
    decoder: TextDecoder,
    /// A raw prompt has neither, and its answer is all text.
    chat: Option<(Parser, Steering)>,
    offset: usize,
    reasoning_tokens: usize,
    single_call: bool,
    has_called: bool,
}

impl Reply {
    pub fn new(
        turn: Option<&Turn>,
        grammars: &Arc<Grammars>,
        tokenizer: &Tokenizer,
    ) -> Result<Self, Error> {
        let chat = turn.map(|turn| {
            let parser = Parser::new(turn.syntax, turn.place, turn.tools.clone());
            let mut steering = Steering::new(turn, grammars.clone(), tokenizer, &parser)?;
            steering.advance(tokenizer, &parser, |budget| budget == 0)?;
            Ok::<_, Error>((parser, steering))
        });
        Ok(Self {
            decoder: TextDecoder::default(),
            chat: chat.transpose()?,
            offset: 0,
            reasoning_tokens: 0,
            single_call: turn.is_some_and(|turn| turn.single_call),
            has_called: false,
        })
    }

    /// The next token, or `None` if the model ends the answer. Unless the token is fixed, `sample`
    /// picks it from the logits, in which those that are ruled out are minus infinity.
    pub fn draw(
        &mut self,
        tokenizer: &Tokenizer,
        logits: &mut [f32],
        sample: &mut dyn FnMut(&mut [f32]) -> TokenId,
    ) -> Result<Option<TokenId>, Error> {
        match &mut self.chat {
            Some((_, steering)) => steering.draw(tokenizer, logits, sample),
            None => {
                Ok(Some(sample(logits)).filter(|token| !tokenizer.stop_tokens().contains(token)))
            }
        }
    }

    /// The most tokens that the next draw rules out: two that open a call, or any under a grammar.
    pub fn most_ruled_out(&self) -> usize {
        let has_grammar = self.chat.as_ref().is_some_and(|(_, steering)| steering.has_grammar());
        if has_grammar { usize::MAX } else { 2 }
    }

    /// Reads that token, and returns the parts that are now certain.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: TokenId) -> Result<Vec<Part>, Error> {
        let text = self.decoder.push(tokenizer.bytes(token)).to_owned();
        let Some((parser, steering)) = &mut self.chat else { return Ok(self.raw(text)) };
        self.offset += text.len();
        if steering.is_in_schema(tokenizer) {
            parser.keep_verbatim();
        }
        let was_reasoning = parser.is_reasoning();
        let parts = parser.push(&text);
        self.reasoning_tokens += usize::from(was_reasoning || parser.is_reasoning());
        let overrun = if self.decoder.is_inside_character() { MAX_OVERRUN_TOKENS } else { 0 };
        steering.advance(tokenizer, parser, |budget| {
            self.reasoning_tokens >= budget.saturating_add(overrun)
        })?;
        Ok(self.limit_calls(parts))
    }

    /// The tool's name and the next piece of the arguments' JSON, while a long call is being
    /// written. If a [`Part::Call`] comes of it, its JSON starts with these pieces, unless the model
    /// went back on them, as by giving a parameter twice.
    pub fn call_piece(&mut self) -> Option<(String, &str)> {
        let is_late = self.single_call && self.has_called;
        self.chat.as_mut().filter(|_| !is_late)?.0.call_piece()
    }

    /// Whether the answer is whole without a stop token.
    pub fn is_done(&self) -> bool {
        (self.single_call && self.has_called)
            || self.chat.as_ref().is_some_and(|(_, steering)| steering.is_done())
    }

    /// Returns what was held back. Unless the answer is whole, a call that is open is dropped.
    pub fn finish(&mut self, is_whole: bool) -> Vec<Part> {
        let text = self.decoder.finish();
        let Some((parser, _)) = &mut self.chat else { return self.raw(text.into()) };
        let parts = [parser.push(text), parser.finish(is_whole)].concat();
        self.limit_calls(parts)
    }

    /// The bytes of the whole characters so far, as [`Part::Text`] counts them.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The tokens of the reasoning so far, with its tags.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    fn raw(&mut self, text: String) -> Vec<Part> {
        let offset = self.offset;
        self.offset += text.len();
        if text.is_empty() { Vec::new() } else { vec![Part::Text { offset, text }] }
    }

    fn limit_calls(&mut self, mut parts: Vec<Part>) -> Vec<Part> {
        parts.retain(|part| {
            let is_late = self.single_call && self.has_called;
            self.has_called |= matches!(part, Part::Call { .. });
            !is_late
        });
        parts
    }
}
