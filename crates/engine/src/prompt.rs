//! The tokens that an answer follows.

use spillway_chat::Turn;

use crate::vision::{Load, Shown, Vision};
use crate::{Error, Image, Result, TokenId};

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
    /// These end the answer too, besides the model's own.
    pub(crate) stop_tokens: Vec<TokenId>,
    pub(crate) images: Vec<Shown>,
    pub(crate) load: Load,
}

impl Prompt {
    /// Tokens to be continued as they are.
    pub fn from_tokens(tokens: Vec<TokenId>) -> Self {
        let (stop_tokens, images, load) = Default::default();
        Self {
            system_tokens: 0,
            stable_tokens: tokens.len(),
            tokens,
            turn: None,
            stop_tokens,
            images,
            load,
        }
    }

    /// All the prompt's tokens. Those of an image are 2³¹ or more, and depend on its content.
    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    /// Puts each of `images` where the template wrote a placeholder for it.
    pub(crate) fn with_images(
        mut self,
        images: &[Image],
        vision: Result<&Vision, &Error>,
    ) -> Result<Self> {
        if !images.is_empty() {
            let Vision { placer, tower, .. } = vision.map_err(Error::clone)?;
            let marks = [&mut self.system_tokens, &mut self.stable_tokens];
            self.images = placer.place(tower, images, &mut self.tokens, marks)?;
            self.load = Load::of(tower, &self.images);
        }
        Ok(self)
    }

    /// The tokens that are not an image's.
    pub(crate) fn text_tokens(&self) -> impl Iterator<Item = &TokenId> {
        let starts = [0].into_iter().chain(self.images.iter().map(|shown| shown.positions.end));
        let ends = self.images.iter().map(|shown| shown.positions.start).chain([self.tokens.len()]);
        starts.zip(ends).flat_map(|(start, end)| &self.tokens[start..end])
    }

    /// Whether its answer may need the memory of [`crate::Model::constraint_bytes`].
    pub(crate) fn is_constrained(&self) -> bool {
        self.turn.as_ref().is_some_and(Turn::is_constrained)
    }
}
