//! The routers' picks, as they reach the host.
//!
//! A kernel writes them into host memory, a word for each, and the host watches that memory instead
//! of waiting for the device. So it has them while the device goes on.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use spillway_ops::{Error, Remedy, Result};
use spillway_store::ExpertId;

use crate::{Caches, ExpertDevice};

const NOT_YET: u32 = u32::MAX;
/// Looks at a mailbox between two questions to the driver, which take a microsecond or two.
const SPINS: usize = 1024;

/// Where one router's picks go in the [mail](ExpertDevice::mail).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mailbox {
    pub layer: usize,
    pub start: usize,
    pub picks: usize,
}

/// Each layer has room for a prediction and for a few tokens, since a resident one's picks are
/// received late. The layers of a long chunk take turns in the room after that.
#[derive(Clone, Copy)]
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

    pub(crate) fn for_prediction(self, layer: usize, picks: usize) -> Mailbox {
        Mailbox { layer, start: layer * (1 + self.few_tokens) * self.per_token, picks }
    }

    pub(crate) fn for_router(self, layer: usize, picks: usize) -> Mailbox {
        let own = self.for_prediction(layer, picks).start + self.per_token;
        let is_few = picks <= self.few_tokens * self.per_token;
        Mailbox { layer, start: if is_few { own } else { self.words(0) }, picks }
    }
}

impl Mailbox {
    fn words(self) -> Range<usize> {
        self.start..self.start + self.picks
    }

    pub(crate) fn empty(self, device: &impl ExpertDevice) {
        device.mail()[self.words()].iter().for_each(|word| word.store(NOT_YET, Relaxed));
    }

    /// Waits for the picks of a router that has been started, and calls `meanwhile` now and then
    /// until they come. The work before that router has then ended.
    pub(crate) fn receive<D: ExpertDevice>(
        self,
        device: &mut D,
        picks: &mut Vec<ExpertId>,
        meanwhile: impl FnMut(&mut D) -> Result<()>,
    ) -> Result<()> {
        self.receive_among(self.words(), device, picks, meanwhile)
    }

    /// The same, if all the routers of these `words` have been started, and will be awaited too.
    pub(crate) fn receive_among<D: ExpertDevice>(
        self,
        words: Range<usize>,
        device: &mut D,
        picks: &mut Vec<ExpertId>,
        mut meanwhile: impl FnMut(&mut D) -> Result<()>,
    ) -> Result<()> {
        picks.clear();
        while !self.collect(device, picks) {
            meanwhile(device)?;
            if !device.has_ended(self)? || self.collect(device, picks) {
                continue;
            }
            device.fetch_mail(words.clone())?;
            if !self.collect(device, picks) {
                let remedies = [Remedy::Advice("start again"), Remedy::Backend("cpu")];
                return Err(Error::device("the GPU lost a router's result.", remedies));
            }
        }
        Ok(())
    }

    /// Adds to `picks` the next ones that come within a moment, and says whether it has them all.
    fn collect(self, device: &impl ExpertDevice, picks: &mut Vec<ExpertId>) -> bool {
        let words = &device.mail()[self.words()];
        for _ in 0..SPINS {
            let next = words[picks.len()..].iter().map(|word| word.load(Relaxed));
            picks.extend(next.take_while(|&pick| pick != NOT_YET).map(|pick| pick as ExpertId));
            if picks.len() == words.len() {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }
}
