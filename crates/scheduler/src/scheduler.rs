//! A pass, layer by layer: from a router's picks to the last wave of its experts.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use spillway_ops::{MatrixId, Norm, Result, Rows};
use spillway_store::{ExpertId, Files, Index, SlotId, Store};

use crate::picks::Picks;
use crate::prefetch::Prefetcher;
use crate::tiers::Tiers;
use crate::{Caches, ExpertDevice, Fence, Mailbox, Mailboxes, Wave};

/// With so many picks for each expert, copying all of a layer to a card early gains more than it wastes.
const PICKS_FOR_ALL: usize = 16;

pub struct Scheduler {
    tiers: Tiers,
    prefetcher: Prefetcher,
    per_token: Vec<usize>,
    mailboxes: Mailboxes,
    /// The layer that waits for its [`Self::mix`], and whether it is resident.
    routed: Option<(Mailbox, bool)>,
    /// The layer before it, and its input, while its waves have yet to overtake the work since.
    overdue: Option<(Mailbox, Rows)>,
    /// Resident layers whose picks have yet to be recorded.
    unrecorded: Vec<Mailbox>,
    /// Whether the host is reading all of the present layer, for a GPU that shares its memory.
    is_reading_all: bool,
    is_settled: bool,
    picks: Picks,
    /// The experts that run next, and those that the card lacks.
    wave: Vec<(ExpertId, SlotId)>,
    missing: Vec<ExpertId>,
}

impl Scheduler {
    /// For passes of up to `tokens`. `host_slots` is the size of a card's second cache; for a GPU
    /// that shares the host's memory, it is the most slots that there will be.
    ///
    /// # Safety
    /// The device that this is used with must be idle, and be dropped, before this is.
    pub unsafe fn new(
        caches: &Caches,
        mailboxes: Mailboxes,
        files: &Arc<Files>,
        tokens: usize,
        host_slots: usize,
    ) -> Result<Self> {
        let (layers, layer_experts) = (caches.layout.layers(), caches.layout.layer_experts());
        Ok(Self {
            tiers: Tiers::new(caches, files, host_slots)?,
            prefetcher: Prefetcher::new(layers),
            per_token: caches.per_token.clone(),
            mailboxes,
            routed: None,
            overdue: None,
            unrecorded: Vec::with_capacity(layers),
            is_reading_all: false,
            is_settled: true,
            picks: Picks::with_capacity(tokens * caches.most_per_token, layer_experts),
            wave: Vec::with_capacity(layer_experts),
            missing: Vec::with_capacity(layer_experts),
        })
    }

    /// That of the slots that kernels read.
    pub fn index(&self) -> &Index {
        self.tiers.index()
    }

    /// For its record of picks, which lacks those of resident layers until the next settling.
    pub fn index_mut(&mut self) -> &mut Index {
        self.tiers.index_mut()
    }

    pub fn host(&self) -> &Store {
        &self.tiers.host
    }

    pub fn disk_wait(&self) -> Duration {
        self.tiers.host.waited()
    }

    /// Sets the number of slots that kernels read, after [settling](Self::settle).
    pub fn resize(&mut self, slots: usize) {
        assert!(self.is_settled);
        match &mut self.tiers.card {
            Some(card) => card.index.resize(slots),
            None => self.tiers.host.resize(slots),
        }
    }

    /// Waits for the device only if the last pass has not been settled: its routers may still write
    /// where this one's will, and its prefetches be on their way.
    pub fn begin_pass(&mut self, device: &mut impl ExpertDevice, tokens: usize) -> Result<()> {
        // Nobody wants the results of a pass that was dropped.
        _ = self.catch_up(device);
        if !self.is_settled {
            self.settle(device)?;
        }
        (self.routed, self.is_reading_all) = (None, false);
        self.prefetcher.trial.begin_pass(self.tiers.fetched(), tokens);
        Ok(())
    }

    pub fn end_pass(&mut self, device: &mut impl ExpertDevice) -> Result<()> {
        self.catch_up(device)?;
        self.prefetcher.trial.end_pass(self.tiers.fetched());
        Ok(())
    }

    /// Waits for the device, and records the picks that are left.
    pub fn settle(&mut self, device: &mut impl ExpertDevice) -> Result<()> {
        self.catch_up(device)?;
        device.finish()?;
        self.record_resident(device)?;
        self.tiers.settle();
        self.prefetcher.settle();
        self.is_settled = true;
        Ok(())
    }

    /// Records what resident layers picked. Their work must have been started.
    pub fn record_resident(&mut self, device: &mut impl ExpertDevice) -> Result<()> {
        for mailbox @ Mailbox { layer, .. } in self.unrecorded.drain(..) {
            let all = 0..self.mailboxes.words(0);
            mailbox.receive_among(all, device, &mut self.picks.experts, |_| Ok(()))?;
            self.tiers.index_mut().record(layer, &self.picks.experts, self.per_token[layer]);
        }
        Ok(())
    }

    /// Says that `layer` is routed next, by `router` after any `norm`, from rows much like `x`.
    pub fn expect(&mut self, layer: usize, x: Rows, norm: Option<Norm>, router: MatrixId) {
        self.prefetcher.expect(layer, x, norm, router);
        self.is_reading_all = self.tiers.card.is_none()
            && self.may_prefetch()
            && self.tiers.host.prefetch_all_for(layer, x.count * self.per_token[layer]);
    }

    /// Comes before the launch of a layer's router. Gives its mailbox, and whether the layer is
    /// resident: then the device runs all its experts by itself, from the [`Self::index`] of now.
    pub fn route<D: ExpertDevice>(
        &mut self,
        device: &D,
        layer: usize,
        tokens: usize,
    ) -> (Mailbox, bool) {
        let mailbox = self.mailboxes.for_router(layer, tokens * self.per_token[layer]);
        mailbox.empty(device);
        self.is_settled = false;
        // Overdue waves may yet evict some of its experts.
        let is_resident =
            tokens <= D::FEW_TOKENS && self.overdue.is_none() && self.tiers.has_all(layer);
        *self.routed.insert((mailbox, is_resident))
    }

    /// Takes `x` through every picked expert that the device does not run by itself. If the device
    /// [holds its work](ExpertDevice::hold_work), that is left to [`Self::catch_up`].
    pub fn mix<D: ExpertDevice>(&mut self, device: &mut D, x: Rows) -> Result<()> {
        let (mailbox, is_resident) = self.routed.take().expect("`route` comes first");
        assert_eq!(mailbox.picks, x.count * self.per_token[mailbox.layer]);
        self.is_settled = false;
        if is_resident {
            self.unrecorded.push(mailbox);
            return Ok(());
        }
        let layer = mailbox.layer;
        let next =
            self.per_token.get(layer + 1).map(|&it| self.mailboxes.for_prediction(layer + 1, it));
        let prediction = self.prefetcher.predict(device, (layer, x), next);
        self.catch_up(device)?;
        device.start(x.count)?;
        let fetches_all = self.prefetch(device, mailbox, prediction, x)?;
        // With room for all, the next layer may be resident, and that is better still.
        let may_hold = x.count <= D::FEW_TOKENS && !fetches_all && !self.index().has_room_for_all();
        if may_hold && device.hold_work() {
            self.overdue = Some((mailbox, x));
            return Ok(());
        }
        self.run_layer(device, mailbox, x, fetches_all)
    }

    /// Runs the waves that are overdue, if any are. Only launches may come between a
    /// [`Self::mix`] and this: no transfer, and no wait.
    pub fn catch_up(&mut self, device: &mut impl ExpertDevice) -> Result<()> {
        let Some((mailbox, x)) = self.overdue.take() else { return Ok(()) };
        device.overtake(|device| self.run_layer(device, mailbox, x, false))
    }

    /// Waits for a layer's picks, and runs them in waves.
    fn run_layer<D: ExpertDevice>(
        &mut self,
        device: &mut D,
        mailbox @ Mailbox { layer, .. }: Mailbox,
        x: Rows,
        fetches_all: bool,
    ) -> Result<()> {
        let Self { prefetcher, tiers, picks, .. } = self;
        let meanwhile = |device: &mut D| {
            if fetches_all { prefetcher.go_on(device, tiers, layer) } else { Ok(()) }
        };
        mailbox.receive(device, &mut picks.experts, meanwhile)?;
        let is_few = x.count <= D::FEW_TOKENS;
        self.request(layer);
        if is_few && D::RUNS_HITS {
            self.wave.retain(|hit| self.prefetcher.fence_of(hit).is_some());
        }
        let prefetches = self.wave.iter().filter_map(|hit| self.prefetcher.fence_of(hit)).max();
        // A long chunk's hits run while its first misses are copied. A few tokens' go with those.
        let mut has_run = false;
        if !is_few || self.tiers.is_done() {
            has_run = self.run_wave(device, (layer, x), prefetches.unwrap_or_default(), true)?;
        }
        if let Some(card) = &mut self.tiers.card {
            card.index.record(layer, &self.picks.experts, self.per_token[layer]);
        }
        self.run_misses(device, (layer, x), has_run)
    }

    /// Brings experts to the slots that kernels read, between passes.
    pub fn preload(
        &mut self,
        device: &mut impl ExpertDevice,
        layer: usize,
        experts: &[ExpertId],
    ) -> Result<()> {
        self.settle(device)?;
        self.is_settled = false;
        self.picks.experts.clear();
        self.picks.sort(self.index().layout().experts_in(layer));
        self.wave.clear();
        let Tiers { host, card, .. } = &mut self.tiers;
        let is_absent = |&it: &ExpertId| {
            card.as_ref().is_none_or(|card| card.index.slot_of(layer, it).is_none())
        };
        host.begin(layer);
        host.request_also(experts.iter().copied().filter(is_absent));
        self.run_misses(device, (layer, Rows::NONE), false)?;
        self.settle(device)
    }

    /// Nobody knows which slots a resident layer is using, so none may be evicted behind one.
    fn may_prefetch(&self) -> bool {
        self.unrecorded.is_empty()
    }

    fn needs_all(&self, layer: usize, picks: usize) -> bool {
        picks >= PICKS_FOR_ALL * self.index().layout().experts_in(layer)
    }

    /// Starts to fetch what a layer is likely to pick. Says whether that is all of it.
    fn prefetch<D: ExpertDevice>(
        &mut self,
        device: &mut D,
        Mailbox { layer, picks, .. }: Mailbox,
        prediction: Option<Mailbox>,
        x: Rows,
    ) -> Result<bool> {
        self.prefetcher.begin_layer();
        let may_prefetch = self.may_prefetch();
        self.record_resident(device)?;

        let is_long = x.count > D::FEW_TOKENS && self.needs_all(layer, picks);
        let copies_all = may_prefetch && is_long && self.tiers.card.is_some();
        let Self { prefetcher, tiers, .. } = self;
        if copies_all {
            prefetcher.fetch_all(device, tiers, layer)?;
        } else if let Some(prediction) = prediction.filter(|_| may_prefetch) {
            prefetcher.fetch_likely(device, tiers, prediction)?;
        }
        Ok(std::mem::take(&mut self.is_reading_all) || copies_all)
    }

    /// Makes a wave of a card's hits, and asks the host for the other picks.
    fn request(&mut self, layer: usize) {
        let Self { tiers, picks, wave, missing, .. } = self;
        let experts = tiers.index().layout().experts_in(layer);
        picks.sort(experts);
        // A whole layer decodes without the host, so one that is mostly there is completed.
        let unpicked = || tiers.index().absent(layer).filter(|&it| !picks.has(it)).count();
        let completes = tiers.index().has_room_for_all() && 4 * unpicked() <= experts;

        wave.clear();
        missing.clear();
        let on_card = tiers.card.iter().flat_map(|card| card.index.slots_of(layer).zip(0..));
        for (slot, expert) in on_card.filter(|&(_, expert)| picks.has(expert)) {
            match slot {
                Some(slot) => wave.push((expert, slot)),
                None => missing.push(expert),
            }
        }
        tiers.restart(wave);
        match &tiers.card {
            None => tiers.host.request(layer, &picks.experts, self.per_token[layer]),
            Some(_) if missing.is_empty() => tiers.host.begin(layer),
            Some(_) => tiers.host.request(layer, missing, missing.len()),
        }
        if completes {
            missing.clear();
            missing.extend(tiers.index().absent(layer));
            tiers.host.request_also(missing.iter().copied());
        }
        // So that later prompts do not wait for the disk.
        let is_long = self.needs_all(layer, self.picks.experts.len());
        if is_long && self.tiers.card.is_some() && self.host().index().has_room_for_all() {
            self.tiers.host.prefetch(layer, 0..experts as ExpertId);
        }
    }

    /// Runs what the host was asked for, in waves of whatever is ready.
    fn run_misses<D: ExpertDevice>(
        &mut self,
        device: &mut D,
        (layer, x): (usize, Rows),
        mut has_run: bool,
    ) -> Result<()> {
        let is_few = (1..=D::FEW_TOKENS).contains(&x.count);
        while !self.tiers.is_done() {
            let copies =
                self.tiers.fill_wave(device, (layer, &self.picks, is_few), &mut self.wave)?;
            let runs = self.run_wave(device, (layer, x), copies, !has_run)?;
            self.tiers.end_wave(device, copies, runs)?;
            has_run |= runs;
        }
        Ok(())
    }

    /// Empties the wave, and says whether it had any work.
    fn run_wave(
        &mut self,
        device: &mut impl ExpertDevice,
        (layer, x): (usize, Rows),
        after: Fence,
        is_first: bool,
    ) -> Result<bool> {
        let Self { wave: experts, picks, .. } = self;
        experts.retain(|&(expert, _)| picks.has(expert));
        experts.sort_unstable_by_key(|&(_, slot)| slot.0);
        let (has_work, is_last) = (!experts.is_empty(), self.tiers.is_done());
        if has_work {
            device.run(&Wave { layer, x, after, is_first, is_last, experts, picks })?;
        }
        experts.clear();
        Ok(has_work)
    }
}
