//! Copies of experts that a layer is only expected to pick, while the bus would be idle.
//!
//! They queue behind every copy that has been asked for, and at most two batches are under way, so
//! the layer's own wait for no more than that. Until the layer's picks are known, no work waits for
//! a guess, and so none may use its slot.

use std::sync::Arc;

use spillway_ops::Result;
use spillway_store::{ExpertId, Lease};

use super::Tiers;
use crate::driver::{Card, Event, Stream};
use crate::kernels::experts::Shape;

/// For a decoded token, each is a batch of its own. Two about fill the time between layers.
const DECODE_GUESSES: usize = 2;
/// For a long chunk. Two batches keep the bus busy while the host sorts the picks.
const BATCH_EXPERTS: usize = 12;

pub struct Guesses {
    /// The present layer's, each with the number of its batch.
    copied: Vec<(ExpertId, usize)>,
    batches: usize,
    /// The ends of the last even and the last odd batch.
    landed: [Event; 2],
    /// Host slots that they may be reading.
    pub(super) held: Vec<Lease>,
}

impl Guesses {
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        let landed = [Event::new(card)?, Event::new(card)?];
        Ok(Self { copied: Vec::new(), batches: 0, landed, held: Vec::new() })
    }

    /// Forgets which experts the present layer guessed.
    pub fn clear(&mut self) {
        self.copied.clear();
    }

    pub fn contains(&self, expert: ExpertId) -> bool {
        self.copied.iter().any(|guess| guess.0 == expert)
    }

    /// Holds what `compute` is given next back until any guesses among `experts` are on the card.
    pub fn await_among(&self, compute: &Stream, experts: &[ExpertId]) -> Result<()> {
        let last = self.copied.iter().rfind(|guess| experts.contains(&guess.0));
        last.map_or(Ok(()), |&(_, batch)| compute.follow(&self.landed[batch % 2]))
    }
}

impl Tiers {
    /// Copies the first few of `likely` that the host has and the card lacks. Of the card's work
    /// on earlier layers, only that on the last [`Self::begin`]'s may still be running.
    pub fn guess(&mut self, layer: usize, shape: &Shape, likely: &[ExpertId]) -> Result<()> {
        let (card, host) = (&self.card, &self.host);
        let mut wanted = likely.iter().copied().filter(|&expert| {
            card.slot_of(layer, expert).is_none() && host.slot_of(layer, expert).is_some()
        });
        let wanted = [(); DECODE_GUESSES].map(|()| wanted.next());
        if wanted[0].is_none() {
            return Ok(());
        }
        self.begin_guesses(layer, shape)?;
        self.host.request_also(wanted.into_iter().flatten());
        (0..DECODE_GUESSES).try_for_each(|_| self.copy_guesses(layer, shape, 1).map(drop))
    }

    /// Starts on all that the card lacks of a layer, on the terms of [`Self::guess`].
    pub fn guess_all(&mut self, layer: usize, shape: &Shape) -> Result<()> {
        self.begin_guesses(layer, shape)?;
        let absent = |&expert: &ExpertId| self.card.slot_of(layer, expert).is_none();
        self.host.request_also((0..shape.experts as ExpertId).filter(absent));
        self.guess_more(layer, shape)
    }

    /// Adds a batch to [`Self::guess_all`]'s if the one before the last has landed. Half of the
    /// slots stay for the waves.
    pub fn guess_more(&mut self, layer: usize, shape: &Shape) -> Result<()> {
        let room = (self.card.slots() / 2).saturating_sub(self.guesses.copied.len());
        if room == 0 || !self.guesses.landed[self.guesses.batches % 2].has_passed()? {
            return Ok(());
        }
        if !self.copy_guesses(layer, shape, room.min(BATCH_EXPERTS))? && self.copies.is_idle()? {
            // The next reads may need the room.
            self.release_host_slots();
        }
        Ok(())
    }

    fn begin_guesses(&mut self, layer: usize, shape: &Shape) -> Result<()> {
        self.wave += 1;
        self.keep(layer, 0..shape.experts as ExpertId);
        self.host.begin(layer);
        self.copies.follow(&self.computed)
    }

    /// Whether there was one to copy.
    fn copy_guesses(&mut self, layer: usize, shape: &Shape, most: usize) -> Result<bool> {
        self.host.poll();
        let before = self.guesses.copied.len();
        // A read that fails is reported if its expert is picked, and read again.
        while self.guesses.copied.len() < before + most
            && let Ok(Some(lease)) = self.host.take()
            && let Some(slot) = self.claim(layer, &lease)
        {
            self.guesses.copied.push((lease.expert(), self.guesses.batches));
            let started = self.start_copy(&lease, slot, &shape.offsets);
            self.guesses.held.push(lease);
            started?;
        }
        if self.guesses.copied.len() == before {
            return Ok(false);
        }
        self.copies.mark(&self.guesses.landed[self.guesses.batches % 2])?;
        self.guesses.batches += 1;
        Ok(true)
    }
}
