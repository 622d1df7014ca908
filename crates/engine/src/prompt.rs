//! The tokens that an answer follows.

use crate::{ChatOptions, Error, ErrorKind, Message, Model, Result, TokenId};

/// The tokens that an answer follows.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) tokens: Vec<TokenId>,
    /// The prefix that every conversation with this system prompt and these tools shares.
    pub(crate) system_tokens: usize,
    /// The longest prefix that the next prompt of this conversation is sure to repeat.
    pub(crate) stable_tokens: usize,
    pub(crate) in_reasoning: Option<bool>,
}

impl Prompt {
    /// Tokens to be continued as they are.
    pub fn from_tokens(tokens: Vec<TokenId>) -> Self {
        Self { system_tokens: 0, stable_tokens: tokens.len(), tokens, in_reasoning: None }
    }

    /// All the prompt's tokens.
    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    /// Whether its answer may need the memory of [`Model::constraint_bytes`].
    pub(crate) fn is_constrained(&self) -> bool {
        false
    }
}

impl Model {
    /// Text to be continued as it is, after the start token if the model has one.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        Ok(Prompt::from_tokens([self.tokenizer()?.prefix(), &self.tokenize(text)?].concat()))
    }

    /// A conversation, through the model's own template. A control token that a message spells
    /// stays text.
    pub fn chat_prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt> {
        let mut variables = spillway_chat::Options::default();
        if let Some(reasoning) = options.reasoning {
            variables = variables.with("enable_thinking", reasoning);
        }
        let spillway_chat::Prompt { tokens, history_tokens, in_reasoning } = self
            .template()?
            .encode(self.tokenizer()?, messages, &variables)
            .map_err(|cause| Error::new(ErrorKind::Request, cause))?;
        let in_reasoning = Some(in_reasoning);
        Ok(Prompt { tokens, system_tokens: 0, stable_tokens: history_tokens, in_reasoning })
    }

    /// What the next prompt will start with if a user's message follows `messages`, which end
    /// with the answer.
    pub fn history_prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt> {
        let mut prompt = self.chat_prompt(messages, options)?;
        prompt.tokens.truncate(prompt.stable_tokens);
        Ok(prompt)
    }
}
