//! Fetching experts that a layer is only expected to pick, while the bus or the disk would be idle.
//! No prefetch changes a result.
//!
//! A long chunk needs nearly all of a layer. For a decoded token, the next layer's router runs
//! early: a layer changes the residual stream only a little, so that names most of its picks.
//!
//! What the CPU has computed for a few tokens goes up afterwards, in the time that the bus has left.
//! That is how a card's cache still learns.
//!
//! Copies queue behind every one that has been asked for, and at most two batches are under way, so
//! the layer's own wait for no more than that.

use std::time::{Duration, Instant};

use spillway_ops::{MatrixId, Norm, PrefetchTrial, Result, Rows};
use spillway_store::{ExpertId, Index, SlotId};

use crate::tiers::Tiers;
use crate::{ExpertDevice, Fence, Mailbox, Prediction, Queue, mail};

/// For a decoded token, each is a batch of its own. Two about fill the time between layers.
const DECODE_COPIES: usize = 2;
/// For a long chunk. Two batches keep the bus busy while the host sorts the picks.
const BATCH_EXPERTS: usize = 12;
/// A longer time between two layers is a pause, and says nothing of the next.
const LONGEST_LAYER: Duration = Duration::from_millis(2);

pub struct Prefetcher {
    /// Whether predictions pay.
    pub trial: PrefetchTrial,
    /// Each layer's norm and router, as of the last pass.
    routers: Vec<Option<(Option<Norm>, MatrixId)>>,
    /// The present layer, and the rows that its norm takes.
    residual: Option<(usize, Rows)>,
    /// The prediction that has been launched, and the last that came.
    awaited: Option<Mailbox>,
    likely: Vec<ExpertId>,
    /// The present layer's copies, each with the place after its batch.
    copies: Vec<(ExpertId, Fence)>,
    /// The places after the last two batches, the older first.
    batches: [Fence; 2],
    /// Whether the present layer's copies have begun their wave.
    has_wave: bool,
    last_admission: Instant,
}

impl Prefetcher {
    pub fn new(layers: usize) -> Self {
        Self {
            trial: PrefetchTrial::default(),
            routers: vec![None; layers],
            residual: None,
            awaited: None,
            likely: Vec::new(),
            copies: Vec::new(),
            batches: Default::default(),
            has_wave: false,
            last_admission: Instant::now(),
        }
    }

    pub fn expect(&mut self, layer: usize, x: Rows, norm: Option<Norm>, router: MatrixId) {
        (self.routers[layer], self.residual) = (Some((norm, router)), Some((layer, x)));
        self.trial.add_layer();
    }

    /// Forgets the pass.
    pub fn settle(&mut self) {
        (self.residual, self.awaited) = (None, None);
    }

    /// At a layer whose experts take `input`, queues a prediction for the
    /// next. Gives the layer's own, if it has one.
    pub fn predict(
        &mut self,
        device: &mut impl ExpertDevice,
        (layer, input): (usize, Rows),
        next: Option<Mailbox>,
    ) -> Option<Mailbox> {
        let own = self.awaited.take().filter(|mailbox| mailbox.layer == layer);
        if let Some((mailbox, (expected, residual))) = next.zip(self.residual)
            && let Some((norm, router)) = self.routers[layer + 1]
            && expected == layer
            && self.trial.is_on()
        {
            // Without a norm, the rows that were named may have been a temporary.
            let x = if norm.is_some() { residual } else { input };
            mail::empty(device, mailbox);
            let is_queued = x.count == 1 && device.predict(Prediction { x, norm, router, mailbox });
            self.awaited = is_queued.then_some(mailbox);
        }
        own
    }

    /// Fetches the first few of a prediction: to a card those that only the host has, and
    /// otherwise from the disk.
    pub fn fetch_likely(
        &mut self,
        device: &mut impl ExpertDevice,
        tiers: &mut Tiers,
        mailbox @ Mailbox { layer, .. }: Mailbox,
    ) -> Result<()> {
        mail::receive(device, (mailbox, None), &mut self.likely, |_| Ok(()))?;
        let Some(card) = &tiers.card else {
            tiers.host.prefetch_likeliest(layer, &self.likely, 1);
            tiers.host.poll();
            return Ok(());
        };
        let [card, host] = [&card.index, tiers.host.index()];
        self.likely
            .retain(|&it| card.slot_of(layer, it).is_none() && host.slot_of(layer, it).is_some());
        self.likely.truncate(DECODE_COPIES);
        if !self.likely.is_empty() {
            self.begin_copies(device, tiers, layer)?;
            tiers.host.begin(layer);
            tiers.host.request_also(self.likely.iter().copied());
        }
        (0..self.likely.len()).try_for_each(|_| self.copy(device, tiers, layer, 1).map(drop))
    }

    /// Starts on all that a card lacks of a layer.
    pub fn fetch_all(
        &mut self,
        device: &mut impl ExpertDevice,
        tiers: &mut Tiers,
        layer: usize,
    ) -> Result<()> {
        self.begin_copies(device, tiers, layer)?;
        tiers.host.begin(layer);
        if let Some(card) = &tiers.card {
            tiers.host.request_also(card.index.absent(layer));
        }
        self.go_on(device, tiers, layer)
    }

    /// Keeps the fetch of a whole layer going. A card gets a batch if the one before the last has
    /// landed, until half of its slots are taken.
    pub fn go_on(
        &mut self,
        device: &mut impl ExpertDevice,
        tiers: &mut Tiers,
        layer: usize,
    ) -> Result<()> {
        let room = (tiers.index().capacity() / 2).saturating_sub(self.copies.len());
        let has_copied = tiers.card.is_some()
            && room > 0
            && device.has_passed(Queue::Copies, self.batches[0], false)?
            && self.copy(device, tiers, layer, room.min(BATCH_EXPERTS))?;
        if has_copied { Ok(()) } else { tiers.keep_reading(device) }
    }

    /// Copies the hottest of the experts that the CPU has `computed`, while the bus would start on
    /// each within half a layer's time. `layer` is about to run, or is past the last. Only earlier
    /// layers' experts go up, so none is needed before the pass has been settled.
    pub fn admit(
        &mut self,
        device: &mut impl ExpertDevice,
        tiers: &mut Tiers,
        layer: usize,
        computed: &mut Vec<(usize, ExpertId)>,
    ) -> Result<()> {
        let (now, copies) = (Instant::now(), tiers.fetched());
        let interval = now - std::mem::replace(&mut self.last_admission, now);
        while tiers.split.is_bus_free(now + interval.min(LONGEST_LAYER) / 2)
            && let Some((of, expert)) = take_hottest(tiers.index(), computed)
        {
            if of >= layer || tiers.host.index().slot_of(of, expert).is_none() {
                continue;
            }
            self.begin_copies(device, tiers, layer)?;
            tiers.host.begin(of);
            tiers.host.request_also([expert]);
            if let Ok(Some(lease)) = tiers.host.take() {
                tiers.place(device, of, lease)?;
                tiers.drop_unplaced();
            }
        }
        if tiers.fetched() > copies {
            tiers.hold_until(device.fence(Queue::Copies)?);
        }
        Ok(())
    }

    /// Forgets the last layer's copies.
    pub fn begin_layer(&mut self) {
        self.copies.clear();
        self.has_wave = false;
    }

    /// The place after an expert's copy, if it was prefetched for the present layer.
    pub fn fence_of(&self, &(expert, _): &(ExpertId, SlotId)) -> Option<Fence> {
        self.copies.iter().find(|copy| copy.0 == expert).map(|copy| copy.1)
    }

    /// Queues a batch of what the host has ready, and says whether there was any.
    fn copy(
        &mut self,
        device: &mut impl ExpertDevice,
        tiers: &mut Tiers,
        layer: usize,
        most: usize,
    ) -> Result<bool> {
        tiers.host.poll();
        let first = self.copies.len();
        // A read that fails is reported if its expert is picked, and read again.
        while self.copies.len() < first + most
            && let Ok(Some(lease)) = tiers.host.take()
            && let expert = lease.expert()
            && tiers.place(device, layer, lease)?.is_some()
        {
            self.copies.push((expert, Fence::default()));
        }
        tiers.drop_unplaced();
        if self.copies.len() == first {
            return Ok(false);
        }
        let fence = device.fence(Queue::Copies)?;
        self.copies[first..].iter_mut().for_each(|copy| copy.1 = fence);
        self.batches = [self.batches[1], fence];
        tiers.hold_until(fence);
        Ok(true)
    }

    /// Makes the prefetches a wave, which spares the layer's own experts: its hits may be running.
    fn begin_copies(
        &mut self,
        device: &mut impl ExpertDevice,
        tiers: &mut Tiers,
        layer: usize,
    ) -> Result<()> {
        let card = tiers.card.as_mut().expect("only a card is copied to");
        if !std::mem::replace(&mut self.has_wave, true) {
            card.begin_wave(device)?;
            if layer < self.routers.len() {
                card.keep_layer(layer);
            }
        }
        Ok(())
    }
}

fn take_hottest(index: &Index, experts: &mut Vec<(usize, ExpertId)>) -> Option<(usize, ExpertId)> {
    let hottest = (0..experts.len()).max_by_key(|&at| index.heat_of(experts[at].0, experts[at].1));
    hottest.map(|at| experts.remove(at))
}
