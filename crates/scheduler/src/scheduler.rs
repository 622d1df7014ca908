//! A pass, layer by layer.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use spillway_ops::{MatrixId, Norm, Result, Rows, Shares};
use spillway_store::{ExpertId, Files, Index, Store};

use crate::prefetch::Prefetcher;
use crate::tiers::Tiers;
use crate::waves::{Layer, Waves};
use crate::{Caches, ExpertDevice, Mailbox, mail};

/// A layer whose router has been queued.
#[derive(Clone, Copy)]
pub struct Routed {
    pub mailbox: Mailbox,
    /// Whether the device runs all its experts by itself, from the [`Scheduler::index`] of then.
    pub is_resident: bool,
}

pub struct Scheduler {
    caches: Caches,
    tiers: Tiers,
    prefetcher: Prefetcher,
    waves: Waves,
    routed: Option<Routed>,
    /// The layer before it, while its waves have yet to overtake the work since; and how they went.
    overdue: Option<Layer>,
    outcome: Result<()>,
    /// Resident layers whose picks have yet to be recorded.
    unrecorded: Vec<Mailbox>,
    /// Whether all of the present layer is being prefetched.
    fetches_all: bool,
    is_settled: bool,
}

impl Scheduler {
    /// `host_slots` is the size of a card's second cache.
    ///
    /// # Safety
    /// The device that this is used with must be idle, and be dropped, before this is.
    pub unsafe fn new(
        caches: &Caches,
        files: &Arc<Files>,
        ceiling: Shares,
        host_slots: usize,
    ) -> Result<Self> {
        let (layout, picks) = (&caches.layout, ceiling.tokens * caches.most_per_token);
        Ok(Self {
            caches: caches.clone(),
            tiers: Tiers::new(
                caches,
                files,
                if caches.is_on_card() { host_slots } else { ceiling.slots },
            )?,
            prefetcher: Prefetcher::new(layout.layers()),
            waves: Waves::with_capacity(picks, layout.layer_experts()),
            routed: None,
            overdue: None,
            outcome: Ok(()),
            unrecorded: Vec::with_capacity(layout.layers()),
            fetches_all: false,
            is_settled: true,
        })
    }

    /// That of the slots that kernels read.
    pub fn index(&self) -> &Index {
        self.tiers.index()
    }

    pub(crate) fn index_mut(&mut self) -> &mut Index {
        self.tiers.index_mut()
    }

    pub fn host(&self) -> &Store {
        &self.tiers.host
    }

    pub(crate) fn disk_wait(&self) -> Duration {
        self.tiers.host.waited() + self.tiers.passed_time
    }

    /// Sets the number of slots that kernels read, after [settling](Self::settle).
    pub fn resize(&mut self, slots: usize) -> Result<()> {
        assert!(self.is_settled);
        match &mut self.tiers.card {
            Some(card) => card.index.resize(slots),
            None => self.tiers.host.resize(slots)?,
        }
        Ok(())
    }

    /// Waits for the device only if the last pass has not been settled: its routers may still write
    /// where this one's will, and its prefetches be on their way.
    pub fn begin_pass(&mut self, device: &mut impl ExpertDevice, tokens: usize) -> Result<()> {
        if !self.is_settled {
            self.settle(device)?;
        }
        (self.routed, self.outcome, self.fetches_all) = (None, Ok(()), false);
        self.prefetcher.trial.begin_pass(self.tiers.fetched(), tokens);
        Ok(())
    }

    /// Says that `layer` is routed next, by `router` after any `norm`, from rows much like `x`.
    pub fn expect(&mut self, layer: usize, x: Rows, norm: Option<Norm>, router: MatrixId) {
        self.prefetcher.expect(layer, x, norm, router);
        // Only a long chunk needs all, and so no layer before it is resident or overdue.
        self.fetches_all = self.tiers.card.is_none()
            && self.tiers.host.prefetch_all_for(layer, x.count * self.caches.per_token[layer]);
    }

    /// Has the host read those of a layer's coming picks that no cache has.
    pub(crate) fn foresee(&mut self, layer: usize, experts: &[ExpertId]) {
        let Tiers { card, host, .. } = &mut self.tiers;
        let is_on_card =
            |expert| card.as_ref().is_some_and(|it| it.index.slot_of(layer, expert).is_some());
        host.foresee(layer, experts.iter().copied().filter(|&expert| !is_on_card(expert)));
    }

    /// Comes before the launch of a layer's router.
    pub fn route(&mut self, device: &impl ExpertDevice, layer: usize, tokens: usize) -> Routed {
        let mailbox = self.caches.mailbox(layer, tokens);
        mail::empty(device, mailbox);
        self.is_settled = false;
        // Overdue waves may yet evict some of its experts.
        let is_resident =
            tokens <= self.caches.few_tokens && self.overdue.is_none() && self.tiers.has_all(layer);
        *self.routed.insert(Routed { mailbox, is_resident })
    }

    /// The layer that waits for its [`Self::mix`].
    pub fn routed(&self) -> Routed {
        self.routed.expect("`route` comes first")
    }

    /// Whether the CPU is likely to compute some of that layer for a few tokens.
    pub fn expects_cpu(&self, device: &impl ExpertDevice, tokens: usize) -> bool {
        let Routed { mailbox, is_resident } = self.routed();
        let share = self.tiers.cpu_share(device, mailbox.layer, tokens);
        !is_resident && self.tiers.split.expects_cpu(share)
    }

    /// Takes `x` through every picked expert that the device does not run by itself. If the device
    /// [holds its work](ExpertDevice::hold_work), that is left to [`Self::catch_up`].
    pub fn mix(&mut self, device: &mut impl ExpertDevice, x: Rows) -> Result<()> {
        let Routed { mailbox, is_resident } = self.routed();
        let (layer, next) = (self.layer(mailbox.layer, x), mailbox.layer + 1);
        assert_eq!(mailbox.picks, x.count * layer.per_token);
        (self.routed, self.is_settled) = (None, false);
        if is_resident {
            self.unrecorded.push(mailbox);
            return self.report();
        }
        let next = (next < self.caches.layout.layers()).then(|| self.caches.mailbox(next, 0));
        let prefers_cpu = |next: &Mailbox| {
            self.tiers.split.prefers_cpu(self.tiers.cpu_share(device, next.layer, x.count))
        };
        let next = next.filter(|next| !prefers_cpu(next));
        let prediction = self.prefetcher.predict(device, (layer.number, x), next);
        self.catch_up(device);
        self.report()?;
        device.start(x.count)?;
        self.prefetch(device, layer, prediction)?;
        // With room for all, the next layer may be resident, and that is better still.
        let may_hold = layer.is_few && !self.index().has_room_for_all();
        if may_hold && device.hold_work() {
            self.overdue = Some(layer);
            return Ok(());
        }
        self.run(device, layer)
    }

    pub fn end_pass(&mut self, device: &mut impl ExpertDevice) -> Result<()> {
        self.catch_up(device);
        self.prefetcher.trial.end_pass(self.tiers.fetched());
        self.report()?;
        if self.waves.computed.is_empty() || !self.unrecorded.is_empty() {
            return Ok(());
        }
        let Self { caches, prefetcher, tiers, waves, .. } = self;
        prefetcher.begin_layer();
        prefetcher.admit(device, tiers, caches.layout.layers(), &mut waves.computed)
    }

    /// Runs any waves that are overdue. Only launches may come between a [`Self::mix`] and this: no
    /// transfer, and no wait. A failure is [reported](Self::report) later in the pass.
    pub(crate) fn catch_up(&mut self, device: &mut impl ExpertDevice) {
        if let Some(layer) = self.overdue.take() {
            self.outcome = device.overtake(|device| self.run(device, layer));
        }
    }

    pub(crate) fn report(&mut self) -> Result<()> {
        std::mem::replace(&mut self.outcome, Ok(()))
    }

    /// Waits for the device, and records the picks that are left.
    pub fn settle(&mut self, device: &mut impl ExpertDevice) -> Result<()> {
        self.catch_up(device);
        device.finish()?;
        self.record_resident(device)?;
        self.tiers.settle();
        self.prefetcher.settle();
        self.waves.computed.clear();
        self.is_settled = true;
        Ok(())
    }

    /// Records what resident layers picked. Their work must have been started.
    pub(crate) fn record_resident(&mut self, device: &mut impl ExpertDevice) -> Result<()> {
        let (all, picks) = (0..self.caches.mail_words(0), &mut self.waves.picks.experts);
        for mailbox @ Mailbox { layer, .. } in self.unrecorded.drain(..) {
            mail::receive(device, (mailbox, Some(all.clone())), picks, |_| Ok(()))?;
            self.tiers.index_mut().record(layer, picks, self.caches.per_token[layer]);
        }
        Ok(())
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
        let layer = Layer { is_few: false, ..self.layer(layer, Rows::NONE) };
        self.waves.preload(device, &mut self.tiers, layer, experts)?;
        self.settle(device)?;
        self.tiers.forget_copied(layer.number, experts);
        Ok(())
    }

    pub(crate) fn second_index(&mut self) -> Option<&mut Index> {
        self.tiers.card.as_ref().map(|_| self.tiers.host.index_mut())
    }

    /// Brings experts to a card's second cache, between passes.
    pub(crate) fn preload_second(
        &mut self,
        device: &mut impl ExpertDevice,
        layer: usize,
        experts: &[ExpertId],
    ) -> Result<()> {
        self.settle(device)?;
        self.tiers.read_to_host(device, layer, experts)
    }

    fn layer(&self, number: usize, x: Rows) -> Layer {
        let (experts, per_token) =
            (self.caches.layout.experts_in(number), self.caches.per_token[number]);
        Layer { number, experts, per_token, x, is_few: x.count <= self.caches.few_tokens }
    }

    /// Starts to fetch what a layer is likely to pick.
    fn prefetch(
        &mut self,
        device: &mut impl ExpertDevice,
        layer: Layer,
        prediction: Option<Mailbox>,
    ) -> Result<()> {
        self.prefetcher.begin_layer();
        // Nobody knows which slots a resident layer is using, so none may be evicted behind one.
        if !self.unrecorded.is_empty() {
            return self.record_resident(device);
        }
        let Self { prefetcher, tiers, waves, .. } = self;
        if layer.needs_all() && tiers.card.is_some() {
            self.fetches_all = true;
            return prefetcher.fetch_all(device, tiers, layer.number);
        }
        if let Some(prediction) = prediction {
            prefetcher.fetch_likely(device, tiers, prediction)?;
        }
        prefetcher.admit(device, tiers, layer.number, &mut waves.computed)
    }

    /// Waits for a layer's picks, and runs them.
    fn run<D: ExpertDevice>(&mut self, device: &mut D, layer: Layer) -> Result<()> {
        let Self { caches, prefetcher, tiers, waves, .. } = self;
        let fetches_all = std::mem::take(&mut self.fetches_all);
        let meanwhile = |device: &mut D| {
            if fetches_all { prefetcher.go_on(device, tiers, layer.number) } else { Ok(()) }
        };
        let mailbox = caches.mailbox(layer.number, layer.x.count);
        mail::receive(device, (mailbox, None), &mut waves.picks.experts, meanwhile)?;
        waves.run(device, (tiers, prefetcher), layer)
    }
}
