//! An answer whose tokens are given, for benchmarks.

use std::ops::ControlFlow;

use crate::drafts::Drawer;
use crate::{Event, Sampling, TokenId};

pub struct Script<'a> {
    pub tokens: &'a [TokenId],
    /// The position of the first.
    pub start: usize,
    /// Whether guesses are right.
    pub is_foreseen: bool,
    pub drawn: usize,
    pub on_event: &'a mut dyn FnMut(Event) -> ControlFlow<()>,
}

impl Drawer for Script<'_> {
    fn guess(&mut self, _: &mut [f32], position: usize) -> TokenId {
        self.tokens
            .get(position - self.start)
            .filter(|_| self.is_foreseen)
            .map_or(0, |&token| token)
    }

    /// None, but a benchmark should pay for those of a usual draw.
    fn needed_logits(&self) -> usize {
        Sampling::default().top_k
    }

    fn draw(&mut self, _: &mut [f32]) -> Option<TokenId> {
        let token = *self.tokens.get(self.drawn)?;
        (self.on_event)(Event::Token(token)).is_continue().then(|| self.drawn += 1).and(Some(token))
    }

    fn remaining(&self) -> usize {
        self.tokens.len() - self.drawn
    }
}
