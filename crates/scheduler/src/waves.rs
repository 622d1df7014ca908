//! One layer, from its picks to the last wave of its experts.

use spillway_ops::{Result, Rows};
use spillway_store::{ExpertId, SlotId};

use crate::picks::Picks;
use crate::prefetch::Prefetcher;
use crate::tiers::Tiers;
use crate::{ExpertDevice, Fence, Wave};

/// With so many picks for each expert, copying all of a layer to a card early gains more than it wastes.
const PICKS_FOR_ALL: usize = 16;

/// A layer, and the tokens that go through its experts.
#[derive(Clone, Copy)]
pub struct Layer {
    pub number: usize,
    pub experts: usize,
    pub per_token: usize,
    pub x: Rows,
    pub is_few: bool,
}

impl Layer {
    pub fn needs_all(self) -> bool {
        !self.is_few && self.x.count * self.per_token >= PICKS_FOR_ALL * self.experts
    }
}

pub struct Waves {
    pub picks: Picks,
    /// The experts that run next, and those that are asked of the host.
    next: Vec<(ExpertId, SlotId)>,
    missing: Vec<ExpertId>,
    has_run: bool,
}

impl Waves {
    pub fn with_capacity(picks: usize, experts: usize) -> Self {
        let (next, missing) = (Vec::with_capacity(experts), Vec::with_capacity(experts));
        Self { picks: Picks::with_capacity(picks, experts), next, missing, has_run: false }
    }

    /// Runs the picks that the device does not run by itself.
    pub fn run<D: ExpertDevice>(
        &mut self,
        device: &mut D,
        (tiers, prefetcher): (&mut Tiers, &Prefetcher),
        layer: Layer,
    ) -> Result<()> {
        self.request(tiers, layer);
        if layer.is_few && D::RUNS_HITS {
            self.next.retain(|hit| prefetcher.fence_of(hit).is_some());
        }
        // A long chunk's hits run while its first misses are copied. A few tokens' go with those.
        if !layer.is_few || tiers.is_done() {
            let prefetches = self.next.iter().filter_map(|hit| prefetcher.fence_of(hit)).max();
            self.run_next(device, layer, prefetches.unwrap_or_default(), tiers.is_done())?;
        }
        if let Some(card) = &mut tiers.card {
            card.index.record(layer.number, &self.picks.experts, layer.per_token);
        }
        self.run_misses(device, tiers, layer)
    }

    /// Brings experts that nobody picked to the slots that kernels read.
    pub fn preload(
        &mut self,
        device: &mut impl ExpertDevice,
        tiers: &mut Tiers,
        layer: Layer,
        experts: &[ExpertId],
    ) -> Result<()> {
        self.picks.experts.clear();
        self.picks.sort(layer.experts);
        self.next.clear();
        let card = tiers.card.as_ref().map(|card| &card.index);
        let is_absent =
            |&it: &ExpertId| card.is_none_or(|card| card.slot_of(layer.number, it).is_none());
        tiers.host.begin(layer.number);
        tiers.host.request_also(experts.iter().copied().filter(is_absent));
        self.run_misses(device, tiers, layer)
    }

    /// Makes a wave of a card's hits, and asks the host for the other picks.
    fn request(&mut self, tiers: &mut Tiers, layer @ Layer { number, experts, .. }: Layer) {
        let Self { picks, next, missing, has_run } = self;
        picks.sort(experts);
        // A whole layer decodes without the host, so one that is mostly there is completed.
        let unpicked = || tiers.index().absent(number).filter(|&it| !picks.has(it)).count();
        let completes = tiers.index().has_room_for_all() && 4 * unpicked() <= experts;

        *has_run = false;
        next.clear();
        missing.clear();
        let on_card = tiers.card.iter().flat_map(|card| card.index.slots_of(number).zip(0..));
        for (slot, expert) in on_card.filter(|&(_, expert)| picks.has(expert)) {
            match slot {
                Some(slot) => next.push((expert, slot)),
                None => missing.push(expert),
            }
        }
        tiers.restart(next);
        match &tiers.card {
            None => tiers.host.request(number, &picks.experts, layer.per_token),
            Some(_) if missing.is_empty() => tiers.host.begin(number),
            Some(_) => tiers.host.request(number, missing, missing.len()),
        }
        if completes {
            missing.clear();
            missing.extend(tiers.index().absent(number));
            tiers.host.request_also(missing.iter().copied());
        }
        // So that later prompts do not wait for the disk.
        if layer.needs_all() && tiers.card.is_some() && tiers.host.index().has_room_for_all() {
            tiers.host.prefetch(number, 0..experts as ExpertId);
        }
    }

    /// Runs what the host was asked for, in waves of whatever is ready.
    fn run_misses(
        &mut self,
        device: &mut impl ExpertDevice,
        tiers: &mut Tiers,
        layer: Layer,
    ) -> Result<()> {
        while !tiers.is_done() {
            let copies = tiers.fill_wave(
                device,
                (layer.number, &self.picks, layer.is_few),
                &mut self.next,
            )?;
            let has_run = self.run_next(device, layer, copies, tiers.is_done())?;
            tiers.end_wave(device, copies, has_run)?;
        }
        Ok(())
    }

    /// Empties the next wave, and says whether it had any work.
    fn run_next(
        &mut self,
        device: &mut impl ExpertDevice,
        Layer { number: layer, x, .. }: Layer,
        after: Fence,
        is_last: bool,
    ) -> Result<bool> {
        let Self { next: experts, picks, has_run, .. } = self;
        experts.retain(|&(expert, _)| picks.has(expert));
        experts.sort_unstable_by_key(|&(_, slot)| slot.0);
        let has_work = !experts.is_empty();
        if has_work {
            let is_first = !std::mem::replace(has_run, true);
            device.run(&Wave { layer, x, after, is_first, is_last, experts, picks })?;
        }
        experts.clear();
        Ok(has_work)
    }
}
