//! The tokens that an answer follows.

use spillway_chat::Turn;

use crate::{ChatOptions, Error, ErrorKind, Message, Model, Result, TokenId};

/// Text averages a quarter of this, so what is longer cannot fit and is not worth encoding.
const MAX_BYTES_PER_TOKEN: usize = 16;
/// Up to here any text is encoded, so that the refusal can count its tokens.
const MIN_LIMIT_BYTES: usize = 1 << 20;

/// The tokens that an answer follows.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) tokens: Vec<TokenId>,
    /// The prefix that every conversation with this system prompt and these tools shares.
    pub(crate) system_tokens: usize,
    /// The longest prefix that the next prompt of this conversation is sure to repeat.
    pub(crate) stable_tokens: usize,
    /// Absent for a raw prompt.
    pub(crate) turn: Option<Turn>,
}

impl Prompt {
    /// Tokens to be continued as they are.
    pub fn from_tokens(tokens: Vec<TokenId>) -> Self {
        Self { system_tokens: 0, stable_tokens: tokens.len(), tokens, turn: None }
    }

    /// All the prompt's tokens.
    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    /// Whether its answer may need the memory of [`Model::constraint_bytes`].
    pub(crate) fn is_constrained(&self) -> bool {
        self.turn.as_ref().is_some_and(Turn::is_constrained)
    }
}

impl Model {
    /// Text to be continued as it is, after the start token if the model has one.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        let limit_bytes = self.limit_bytes();
        if text.len() > limit_bytes {
            return Err(refusal(spillway_chat::Error::TooLong { limit_bytes }));
        }
        Ok(Prompt::from_tokens([self.tokenizer()?.prefix(), &self.tokenize(text)?].concat()))
    }

    /// A conversation, through the model's own template. A control token that a message spells
    /// stays text. A schema that cannot be enforced is refused here.
    pub fn chat_prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt> {
        let (template, tokenizer) = (self.template()?, self.tokenizer()?);
        let spillway_chat::Prompt { tokens, system_tokens, stable_tokens, turn } =
            template.prompt(tokenizer, messages, options, self.limit_bytes()).map_err(refusal)?;
        turn.check(self.grammars(), tokenizer).map_err(refusal)?;
        Ok(Prompt { tokens, system_tokens, stable_tokens, turn: Some(turn) })
    }

    /// What the next prompt will start with if a user's message follows `messages`, which end
    /// with the answer.
    pub fn history_prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt> {
        let history =
            self.template()?.history(self.tokenizer()?, messages, options, self.limit_bytes());
        let (tokens, system_tokens) = history.map_err(refusal)?;
        Ok(Prompt { system_tokens, ..Prompt::from_tokens(tokens) })
    }

    fn limit_bytes(&self) -> usize {
        self.maximum_context().saturating_mul(MAX_BYTES_PER_TOKEN).max(MIN_LIMIT_BYTES)
    }
}

pub(crate) fn refusal(cause: spillway_chat::Error) -> Error {
    match cause {
        spillway_chat::Error::TooLong { .. } => Error::new(ErrorKind::Context, cause),
        _ => Error::new(ErrorKind::Request, cause),
    }
}
