//! Guessing the next layer's experts for a decoded token.
//!
//! A layer changes the residual stream only a little, so the next layer's router, run now, names
//! most of its picks. It runs after this layer's hits, when the card would wait for the host anyway.

use std::sync::Arc;

use spillway_ops::{Lookahead, MatrixId, Norm, Result, Rows};
use spillway_store::{ExpertId, Layout};

use crate::driver::{Card, Stream};
use crate::kernels::Launcher;
use crate::picks::Picks;

pub struct Foresight {
    /// Whether guessing pays.
    pub lookahead: Lookahead,
    /// Each layer's norm and router, as of the last pass.
    routers: Vec<Option<(Option<Norm>, MatrixId)>>,
    /// The present layer, and the rows that its norm takes.
    stream: Option<(usize, Rows)>,
    guesses: Picks,
    /// The layer whose guess has been launched.
    awaited: Option<usize>,
}

impl Foresight {
    pub fn new(card: &Arc<Card>, layout: &Layout, per_token: usize) -> Result<Self> {
        Ok(Self {
            lookahead: Lookahead::default(),
            routers: vec![None; layout.layers()],
            stream: None,
            guesses: Picks::new(card, layout, 1, per_token)?,
            awaited: None,
        })
    }

    pub fn hear(&mut self, layer: usize, x: Rows, norm: Option<Norm>, router: MatrixId) {
        self.routers[layer] = Some((norm, router));
        self.stream = Some((layer, x));
    }

    pub fn has_heard(&self) -> bool {
        self.stream.is_some()
    }

    /// Forgets the pass. The card must be idle.
    pub fn abandon(&mut self) {
        (self.stream, self.awaited) = (None, None);
    }

    /// Whether [`Self::collect`] has a guess for `layer`. It says so only once.
    pub fn take_awaited(&mut self, layer: usize) -> bool {
        self.awaited.take() == Some(layer)
    }

    /// Launches a guess of so many `picks` for the layer after `layer`, whose experts take `input`.
    pub fn launch(&mut self, launcher: &mut Launcher, layer: usize, input: Rows, picks: usize) {
        let (Some(&Some((norm, router))), Some((heard, stream))) =
            (self.routers.get(layer + 1), self.stream)
        else {
            return;
        };
        // Without a norm, the rows that were named may have been a temporary.
        let x = if norm.is_some() { stream } else { input };
        if self.lookahead.is_on() && heard == layer && x.count == 1 {
            let mailbox = self.guesses.expect(layer + 1, picks);
            self.awaited = launcher.guess(x, norm, router, picks, mailbox).then_some(layer + 1);
        }
    }

    /// Waits for a guess, likeliest expert first.
    pub fn collect(&mut self, stream: &Stream, layer: usize, picks: usize) -> Result<&[ExpertId]> {
        self.guesses.collect(stream, layer, picks, || Ok(()))?;
        Ok(&self.guesses.experts)
    }
}
