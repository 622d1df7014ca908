//! The router's picks, as they reach the host.
//!
//! The kernel writes them straight into host memory, and the host watches that memory instead of
//! waiting for the card. So it has them while the card goes on with the experts that it holds.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use spillway_ops::{Error, Result};
use spillway_store::{ExpertId, Layout};

use crate::driver::{Address, Card, Pinned, Stream};
use crate::kernels::FEW_TOKENS;

const NOT_YET: u32 = u32::MAX;
/// Looks at the mailbox between two questions to the driver, which take a microsecond or two.
const SPINS: usize = 1024;

pub struct Picks {
    /// A part for each layer, since a decode may collect them late; then one for long chunks.
    mailbox: Pinned,
    layers: usize,
    layer_words: usize,
    /// What was collected last: each token's experts, in router order.
    pub experts: Vec<ExpertId>,
}

impl Picks {
    /// With those of the guesses, their order, and the mixer's tables of slots.
    pub fn bytes(layout: &Layout, tokens: usize, per_token: usize) -> usize {
        let layer_bytes = 2 * 4 * FEW_TOKENS * per_token + 8 * layout.layer_experts();
        (layout.layers() + 1) * layer_bytes + tokens * per_token * (4 + 2 + 4)
    }

    pub fn new(card: &Arc<Card>, layout: &Layout, tokens: usize, per_token: usize) -> Result<Self> {
        let (layers, layer_words) = (layout.layers(), FEW_TOKENS * per_token);
        Ok(Self {
            mailbox: Pinned::new(card, layers * layer_words + tokens * per_token)?,
            layers,
            layer_words,
            experts: Vec::with_capacity(tokens * per_token),
        })
    }

    fn words(&self, layer: usize, picks: usize) -> Range<usize> {
        let start = self.layer_words * if picks <= self.layer_words { layer } else { self.layers };
        start..start + picks
    }

    /// Empties the place for a layer's picks, and gives its address.
    pub fn expect(&self, layer: usize, picks: usize) -> Address {
        let words = self.words(layer, picks);
        self.mailbox.shared()[words.clone()].iter().for_each(|word| word.store(NOT_YET, Relaxed));
        self.mailbox.at(words.start)
    }

    /// Waits for the picks of a router that has been submitted to `stream`, and calls `meanwhile`
    /// now and then until they come.
    pub fn collect(
        &mut self,
        stream: &Stream,
        layer: usize,
        picks: usize,
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        self.experts.clear();
        for word in &self.mailbox.shared()[self.words(layer, picks)] {
            let arrived = || word.load(Relaxed) != NOT_YET;
            for spin in (1..).take_while(|_: &usize| !arrived()) {
                std::hint::spin_loop();
                if spin % SPINS > 0 {
                    continue;
                }
                meanwhile()?;
                if stream.is_idle()? && !arrived() {
                    let message = "the card lost a router's result. Start again, or use --backend gpu or cpu.";
                    return Err(Error::Device(message.into()));
                }
            }
            self.experts.push(word.load(Relaxed) as ExpertId);
        }
        Ok(())
    }
}
