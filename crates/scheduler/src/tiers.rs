//! Where experts are: in a card's slots, in host memory, or on the disk.
//!
//! The host's cache is asked only for what the card lacks, so an expert that stays on the card ages
//! out of it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use spillway_ops::{CpuShare, Result};
use spillway_store::{ExpertId, Files, Index, Lease, SlotId, Store};

use crate::card::Card;
use crate::split::Split;
use crate::{Caches, ExpertDevice, Fence, Queue};

pub struct Tiers {
    pub host: Store,
    /// Absent if the device reads the host's slots in place.
    pub card: Option<Card>,
    pub split: Split,
    /// What the host has ready of the CPU's share.
    pub for_cpu: Vec<Lease>,
    /// Host slots that the device may be reading: until a fence, or from the present wave on.
    held: VecDeque<(Fence, Lease)>,
    unfenced: Vec<Lease>,
    /// One whose expert has yet to find a slot on the card.
    unplaced: Option<Lease>,
    /// The fence of held slots that the work so far comes after.
    followed: Fence,
    /// The time that the device has passed while the disk was read.
    pub passed_time: Duration,
}

impl Tiers {
    /// `host_slots` is the size of a card's second cache, or else the most slots.
    pub fn new(caches: &Caches, files: &Arc<Files>, host_slots: usize) -> Result<Self> {
        let (layout, fewest) = (&caches.layout, caches.fewest_host_slots);
        let slots = host_slots + if caches.is_on_card() { fewest } else { 0 };
        let mut host = Store::new(files, layout.clone(), fewest, slots)?;
        if caches.is_on_card() {
            host.resize(slots)?;
        }
        let card = caches.is_on_card().then(|| Card::new(caches, host.index()));
        Ok(Self {
            host,
            card,
            split: Split::new(layout.layer_experts()),
            for_cpu: Vec::with_capacity(layout.layer_experts()),
            held: VecDeque::with_capacity(2 * layout.layer_experts()),
            unfenced: Vec::with_capacity(layout.layer_experts()),
            unplaced: None,
            followed: Fence::default(),
            passed_time: Duration::ZERO,
        })
    }

    /// That of the slots that kernels read.
    pub fn index(&self) -> &Index {
        self.card.as_ref().map_or(self.host.index(), |card| &card.index)
    }

    pub fn index_mut(&mut self) -> &mut Index {
        self.card.as_mut().map_or(self.host.index_mut(), |card| &mut card.index)
    }

    /// The experts that have been brought to those slots so far.
    pub fn fetched(&self) -> u64 {
        self.card.as_ref().map_or(self.host.reads(), |card| card.copies)
    }

    /// Whether every expert of a layer is where kernels can read it.
    pub fn has_all(&self, layer: usize) -> bool {
        self.index().absent(layer).next().is_none()
            && (self.card.is_some() || !self.host.is_reading())
    }

    /// A card with room for all is better off with every miss that it is sent.
    pub fn cpu_share(&self, device: &impl ExpertDevice, layer: usize, tokens: usize) -> CpuShare {
        match (&self.card, device.cpu_share(layer, tokens)) {
            (Some(card), share) if share != CpuShare::Auto || !card.index.has_room_for_all() => {
                share
            }
            _ => CpuShare::None,
        }
    }

    /// Says that the work so far has ended, but for that on these experts.
    pub fn restart(&mut self, running: &[(ExpertId, SlotId)]) {
        self.release_up_to(self.followed);
        if let Some(card) = &mut self.card {
            card.restart();
            running.iter().for_each(|&(_, slot)| card.keep(slot));
        }
    }

    /// Says that both queues are idle.
    pub fn settle(&mut self) {
        self.held.clear();
        self.unfenced.clear();
        self.unplaced = None;
        self.for_cpu.clear();
        self.split.settle();
        self.restart(&[]);
    }

    /// Whether every expert that the host was asked for has been in a wave.
    pub fn is_done(&self) -> bool {
        self.host.remaining() == 0 && self.unplaced.is_none() && self.for_cpu.is_empty()
    }

    /// Whether the CPU has work, and no expert is ready for the device.
    pub fn is_cpus_turn(&mut self, device: &mut impl ExpertDevice, is_few: bool) -> Result<bool> {
        self.unplaced = self.next_lease(device, true, is_few)?;
        Ok(self.unplaced.is_none() && !self.for_cpu.is_empty())
    }

    /// Adds to `wave` the experts that the host has ready, waiting for the disk only if it is
    /// empty. Gives the copies that its work must follow. [`Self::end_wave`] comes after that work.
    pub fn fill_wave<D: ExpertDevice>(
        &mut self,
        device: &mut D,
        (layer, is_few): (usize, bool),
        wave: &mut Vec<(ExpertId, SlotId)>,
    ) -> Result<Fence> {
        if let Some(card) = &mut self.card {
            card.begin_wave(device)?;
            wave.iter().for_each(|&(_, slot)| card.keep(slot));
        }
        // Half of a small cache stays for the wave that comes next.
        let most = wave.len() + D::WAVE_EXPERTS.min(self.index().capacity().div_ceil(2));
        while wave.len() < most
            && let Some(lease) = self.next_lease(device, wave.is_empty(), is_few)?
        {
            let expert = lease.expert();
            let Some(slot) = self.place(device, layer, lease)? else { break };
            wave.push((expert, slot));
        }
        self.card.as_mut().map_or(Ok(Fence::default()), |card| card.end_copies(device))
    }

    /// `has_run` is whether any work has followed the wave's `copies`.
    pub fn end_wave(
        &mut self,
        device: &mut impl ExpertDevice,
        copies: Fence,
        has_run: bool,
    ) -> Result<()> {
        let fence = if self.card.is_some() { copies } else { device.fence(Queue::Work)? };
        self.hold_until(fence);
        if has_run {
            self.followed = fence;
        }
        Ok(())
    }

    /// Brings an expert that the host has to where kernels read it, if there is room for now.
    pub fn place(
        &mut self,
        device: &mut impl ExpertDevice,
        layer: usize,
        lease: Lease,
    ) -> Result<Option<SlotId>> {
        let (bytes, is_timed) = (lease.bytes().len(), self.split.wants_copy_timed());
        if is_timed {
            await_copies(device)?;
        }
        let start = Instant::now();
        let placed = match &mut self.card {
            // SAFETY: unless nothing was queued, the lease is held below until a later fence has
            // been passed or the queues are idle. The store never shrinks beside a card, and
            // `Scheduler::new` was promised that it outlives the device.
            Some(card) => unsafe { card.upload(device, &self.host, layer, &lease) },
            None => Ok(Some(lease.slot())),
        };
        match placed {
            Ok(None) => self.unplaced = Some(lease),
            _ => self.unfenced.push(lease),
        }
        if let Ok(Some(_)) = placed {
            let time = is_timed.then(|| await_copies(device).map(|()| start.elapsed()));
            self.split.add_copy(bytes, time.transpose()?);
        }
        placed
    }

    /// Reads experts into a card's second cache, and pins them now so that no pass has to.
    pub fn read_to_host(
        &mut self,
        device: &mut impl ExpertDevice,
        layer: usize,
        experts: &[ExpertId],
    ) -> Result<()> {
        let Self { host, card: Some(card), .. } = self else { return Ok(()) };
        host.begin(layer);
        host.request_also(experts.iter().copied());
        while let Some(lease) = host.wait()? {
            // SAFETY: as in `place`, the store never shrinks, and outlives the device.
            unsafe { card.pin(device, host, lease.slot()) };
        }
        Ok(())
    }

    /// Frees the host's slots of experts that only passed through on their way to a card, unless it
    /// has room for all. The device must be idle.
    pub fn forget_copied(&mut self, layer: usize, experts: &[ExpertId]) {
        if self.card.is_some() && !self.host.index().has_room_for_all() && !self.host.is_reading() {
            let index = self.host.index_mut();
            for &expert in experts {
                index.slot_of(layer, expert).into_iter().for_each(|slot| index.clear(slot));
            }
        }
    }

    /// Gives up on the expert that found no room.
    pub fn drop_unplaced(&mut self) {
        self.unplaced = None;
    }

    /// Holds the slots that have been placed until the device has passed a fence.
    pub fn hold_until(&mut self, fence: Fence) {
        self.held.extend(self.unfenced.drain(..).map(|lease| (fence, lease)));
    }

    /// Frees the host slots that the device is done with, and starts reads into them.
    pub fn keep_reading(&mut self, device: &mut impl ExpertDevice) -> Result<()> {
        while let Some(&(oldest, _)) = self.held.front()
            && device.has_passed(self.holder(), oldest, false)?
        {
            self.release_up_to(oldest);
        }
        self.host.poll();
        Ok(())
    }

    /// An expert for the device that is in host memory, or with `wait` the next to arrive there.
    /// Those for the CPU are put aside, and nothing is waited for while there are any.
    fn next_lease(
        &mut self,
        device: &mut impl ExpertDevice,
        wait: bool,
        is_few: bool,
    ) -> Result<Option<Lease>> {
        if let Some(lease) = self.unplaced.take() {
            return Ok(Some(lease));
        }
        self.host.poll();
        let mut arrived = None;
        loop {
            while let Some(lease) =
                arrived.take().map_or_else(|| self.host.take(), |it| Ok(Some(it)))?
            {
                if !self.split.is_cpus(lease.expert()) {
                    return Ok(Some(lease));
                }
                self.for_cpu.push(lease);
            }
            if !wait || self.host.remaining() == 0 || !self.for_cpu.is_empty() {
                return Ok(None);
            }
            self.keep_reading(device)?;
            let start = Instant::now();
            if is_few && device.pass_time() {
                self.passed_time += start.elapsed();
                continue;
            }
            arrived = self.host.wait()?;
            if arrived.is_some() {
                continue;
            }
            let &(oldest, _) = self.held.front().expect("only leases keep the store from reading");
            device.has_passed(self.holder(), oldest, true)?;
            self.release_up_to(oldest);
        }
    }

    /// The queue that reads the host's slots.
    fn holder(&self) -> Queue {
        if self.card.is_some() { Queue::Copies } else { Queue::Work }
    }

    fn release_up_to(&mut self, passed: Fence) {
        while self.held.pop_front_if(|(fence, _)| *fence <= passed).is_some() {}
    }
}

fn await_copies(device: &mut impl ExpertDevice) -> Result<()> {
    let fence = device.fence(Queue::Copies)?;
    device.has_passed(Queue::Copies, fence, true).map(drop)
}
