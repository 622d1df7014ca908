//! What a cache holds, what it evicts next, and the record of what was picked.

use std::path::Path;

use crate::eviction::Ranking;
use crate::trace::Recorder;
use crate::{ExpertId, Layout, Result, SlotId, Slots};

/// Experts asked for so far. One that several tokens of a pass picked counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub hits: u64,
    pub misses: u64,
}

/// Which expert is in which slot. It holds no weights, and no call of it waits for anything.
pub struct Index {
    layout: Layout,
    slots: Slots,
    ranking: Ranking,
    /// For each expert of the last [`Self::record`]'s layer.
    picked: Vec<bool>,
    counters: Counters,
    recorder: Option<Recorder>,
}

impl Index {
    /// An upper bound on the memory of an index, with its layout and its slots' table.
    pub fn bytes(layout: &Layout) -> usize {
        const BYTES_PER_EXPERT: usize = 320;
        layout.experts() * BYTES_PER_EXPERT
    }

    /// An index with no slots in use yet.
    pub fn new(layout: Layout, slots: Slots) -> Self {
        Self {
            ranking: Ranking::new(layout.experts(), 0),
            picked: vec![false; layout.layer_experts()],
            counters: Counters::default(),
            recorder: None,
            layout,
            slots,
        }
    }

    /// One that will never have a slot, and only keeps another's [totals](Self::take_over).
    pub fn without_slots(layout: Layout) -> Self {
        let slots = Slots::new(&layout, 0, |_| 0);
        Self::new(layout, slots)
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn slots(&self) -> &Slots {
        &self.slots
    }

    /// How many slots are in use.
    pub fn capacity(&self) -> usize {
        self.ranking.slots()
    }

    pub fn has_room_for_all(&self) -> bool {
        self.capacity() == self.layout.experts()
    }

    /// Uses the first `capacity` slots, up to one for each expert, and forgets what the others held.
    pub fn resize(&mut self, capacity: usize) {
        self.ranking.resize(capacity.min(self.layout.experts()));
    }

    /// The slot that holds an expert, or that it is on its way into.
    pub fn slot_of(&self, layer: usize, expert: ExpertId) -> Option<SlotId> {
        self.ranking.slot_of(self.layout.key(layer, expert)).map(SlotId)
    }

    /// The same for each expert of a layer.
    pub fn slots_of(&self, layer: usize) -> impl Iterator<Item = Option<SlotId>> + Clone {
        self.layout.keys(layer).map(|key| self.ranking.slot_of(key).map(SlotId))
    }

    /// The experts of a layer that have no slot.
    pub fn absent(&self, layer: usize) -> impl Iterator<Item = ExpertId> + Clone {
        self.slots_of(layer).zip(0..).filter_map(|(slot, expert)| slot.is_none().then_some(expert))
    }

    /// The slots of a layer's class that hold nothing, in the order in which they will be filled.
    pub(crate) fn empty_slots(&self, layer: usize) -> impl Iterator<Item = SlotId> {
        let (own, classes) = (self.slots.class_of_layer(layer), self.slots.classes());
        self.ranking.empty_slots().filter(move |&slot| classes[slot] == own).map(SlotId)
    }

    /// Ranks, counts and traces a layer's picks: `per_token` experts for each token, in router order.
    pub fn record(&mut self, layer: usize, picks: &[ExpertId], per_token: usize) {
        let visit = self.layout.order.visit(layer);
        self.ranking.record((self.layout.keys(layer), visit), picks, per_token);
        if let Some(recorder) = &mut self.recorder {
            recorder.record(layer, picks, per_token);
        }
        self.picked.fill(false);
        for &expert in picks {
            if !std::mem::replace(&mut self.picked[usize::from(expert)], true) {
                match self.slot_of(layer, expert) {
                    Some(_) => self.counters.hits += 1,
                    None => self.counters.misses += 1,
                }
            }
        }
    }

    /// The layer that a pass comes to after the last one [recorded](Self::record).
    pub fn following_layer(&self) -> Option<usize> {
        self.layout.order.following()
    }

    /// Gives an expert that has no slot the coldest `usable` one of its class, or failing that of a
    /// larger class. The caller must fill it, or [clear](Self::clear) it.
    pub fn claim(
        &mut self,
        layer: usize,
        expert: ExpertId,
        usable: impl Fn(SlotId) -> bool,
    ) -> Option<SlotId> {
        let (own, classes) = (self.slots.class_of_layer(layer), self.slots.classes());
        let larger = || self.ranking.victim(|slot| classes[slot] < own && usable(SlotId(slot)));
        let fitting = self.ranking.victim(|slot| classes[slot] == own && usable(SlotId(slot)));
        let slot = fitting.or_else(larger)?;
        self.ranking.assign(slot, self.layout.key(layer, expert));
        Some(SlotId(slot))
    }

    pub fn clear(&mut self, slot: SlotId) {
        self.ranking.clear(slot.0);
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// How much each expert has been used of late, layer after layer, and whether it has a slot.
    pub fn heat(&self) -> impl Iterator<Item = (u16, bool)> {
        let is_cached = |key| self.ranking.slot_of(key).is_some();
        self.ranking.heat().enumerate().map(move |(key, heat)| (heat, is_cached(key)))
    }

    /// That of one expert.
    pub fn heat_of(&self, layer: usize, expert: ExpertId) -> u16 {
        self.ranking.heat_of(self.layout.key(layer, expert))
    }

    /// Favours the experts that were hot in an earlier [`Self::heat`].
    pub fn recall(&mut self, heat: impl Iterator<Item = u16>) {
        self.ranking.recall(heat);
    }

    /// The layer and number of the hottest experts that have no slot, as many as there are empty
    /// slots of their classes, hottest first.
    pub fn missing_favourites(&self) -> Vec<(usize, ExpertId)> {
        let missing = self.ranking.missing_favourites().into_iter();
        self.fitting(missing.map(|key| self.layout.expert(key)))
    }

    /// The first of `experts` that have no slot, as many as there are empty slots of their classes.
    pub fn fitting(
        &self,
        experts: impl IntoIterator<Item = (usize, ExpertId)>,
    ) -> Vec<(usize, ExpertId)> {
        let mut room = vec![0_usize; self.layout.layers()];
        for slot in (0..self.capacity()).filter(|&slot| self.ranking.is_empty(slot)) {
            room[usize::from(self.slots.classes()[slot])] += 1;
        }
        let missing = experts.into_iter().filter(|&(layer, it)| self.slot_of(layer, it).is_none());
        let fits = |&(layer, _): &(usize, ExpertId)| {
            let room = &mut room[usize::from(self.slots.class_of_layer(layer))];
            room.checked_sub(1).map(|less| *room = less).is_some()
        };
        missing.filter(fits).collect()
    }

    /// Goes on from an index of the same model that is about to be dropped: with its totals, its
    /// trace and its favourite experts.
    pub fn take_over(&mut self, old: &mut Self) {
        (self.counters, self.recorder) = (old.counters, old.recorder.take());
        self.recall(old.ranking.heat());
    }

    /// Writes the picks from now on to a new file.
    pub fn start_trace(&mut self, path: &Path) -> Result<()> {
        let slot_bytes = Slots::for_reads(&self.layout, 0).mean_bytes();
        self.recorder = Some(Recorder::create(path, &self.layout, slot_bytes)?);
        Ok(())
    }

    /// Closes the trace, and reports any write that failed.
    pub fn finish_trace(&mut self) -> Result<()> {
        self.recorder.take().map_or(Ok(()), Recorder::finish)
    }
}
