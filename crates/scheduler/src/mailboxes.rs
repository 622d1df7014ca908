//! Where routers leave their picks for the host, a word for each.

use std::ops::Range;

use crate::Caches;

/// One router's picks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mailbox {
    pub layer: usize,
    pub picks: usize,
    pub is_prediction: bool,
}

/// Each layer has room for a prediction and for a few tokens, since a resident one's picks are
/// received late. The layers of a long chunk take turns in the room after that.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mailboxes {
    layers: usize,
    per_token: usize,
    few_tokens: usize,
}

impl Mailboxes {
    pub fn new(caches: &Caches, few_tokens: usize) -> Self {
        Self { layers: caches.layout.layers(), per_token: caches.most_per_token, few_tokens }
    }

    /// With a chunk of so many tokens.
    pub fn words(self, tokens: usize) -> usize {
        (self.layers * (1 + self.few_tokens) + tokens) * self.per_token
    }

    pub fn place(self, Mailbox { layer, picks, is_prediction }: Mailbox) -> Range<usize> {
        let start = if picks > self.few_tokens * self.per_token {
            self.words(0)
        } else {
            (layer * (1 + self.few_tokens) + usize::from(!is_prediction)) * self.per_token
        };
        start..start + picks
    }
}
