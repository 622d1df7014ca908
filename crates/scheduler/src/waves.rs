//! One layer, from its picks to the last wave of its experts.

use spillway_ops::{Result, Rows};
use spillway_store::{ExpertId, SlotId};

use crate::picks::Picks;
use crate::prefetch::Prefetcher;
use crate::split::{Miss, Terms};
use crate::tiers::Tiers;
use crate::{CpuWave, ExpertDevice, Fence, Queue, Wave};

/// With so many picks for each expert, copying all of a layer to a card early gains more than it wastes.
const PICKS_FOR_ALL: usize = 16;
/// While the disk is read, the CPU takes so many experts at a time, and reads start in between.
const EXPERTS_BETWEEN_READS: usize = 4;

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
    /// Those of a few tokens that the CPU has computed in this pass, with their layers.
    pub computed: Vec<(usize, ExpertId)>,
}

impl Waves {
    pub fn with_capacity(picks: usize, experts: usize) -> Self {
        let (next, missing) = (Vec::with_capacity(experts), Vec::with_capacity(experts));
        let (picks, computed) = (Picks::with_capacity(picks, experts), Vec::with_capacity(experts));
        Self { picks, next, missing, has_run: false, computed }
    }

    /// Runs the picks that the device does not run by itself.
    pub fn run<D: ExpertDevice>(
        &mut self,
        device: &mut D,
        (tiers, prefetcher): (&mut Tiers, &Prefetcher),
        layer: Layer,
    ) -> Result<()> {
        self.request(device, tiers, layer);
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
    fn request(
        &mut self,
        device: &mut impl ExpertDevice,
        tiers: &mut Tiers,
        layer @ Layer { number, experts, .. }: Layer,
    ) {
        let Self { picks, next, missing, has_run, .. } = self;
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
        let (terms, host) = (terms(device, tiers, layer), tiers.host.index());
        let misses = missing.iter().map(|&expert| Miss {
            expert,
            picks: picks.places(expert).len(),
            is_in_memory: host.slot_of(number, expert).is_some(),
        });
        if tiers.split.divide(terms, misses) {
            device.send_to_cpu(layer.x);
        }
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
            if self.next.is_empty() && tiers.is_cpus_turn(device, layer.is_few)? {
                self.run_on_cpu(device, tiers, layer)?;
                continue;
            }
            let copies = tiers.fill_wave(device, (layer.number, layer.is_few), &mut self.next)?;
            let has_run = self.run_next(device, layer, copies, tiers.is_done())?;
            tiers.end_wave(device, copies, has_run)?;
        }
        Ok(())
    }

    fn run_on_cpu(
        &mut self,
        device: &mut impl ExpertDevice,
        tiers: &mut Tiers,
        layer: Layer,
    ) -> Result<()> {
        let is_reading = tiers.host.is_reading();
        let most = if is_reading { EXPERTS_BETWEEN_READS } else { usize::MAX };
        // A bus that waits for the disk says nothing of the CPU.
        let races_bus = !layer.is_few && !is_reading;
        let copies = races_bus.then(|| device.fence(Queue::Copies)).transpose()?;
        let (terms, count) = (terms(device, tiers, layer), most.min(tiers.for_cpu.len()));
        let experts = &tiers.for_cpu[..count];
        let wave = CpuWave { layer: layer.number, x: layer.x, experts, picks: &self.picks };
        let picks = experts.iter().map(|expert| wave.picks(expert).len()).sum();
        tiers.split.add_cpu_time(terms, [count, picks], device.run_on_cpu(&wave)?);
        if let Some(copies) = copies
            && device.has_passed(Queue::Copies, copies, false)?
        {
            tiers.split.add_late_layer();
        }
        // The bus has had the most picked of a long chunk's.
        for lease in tiers.for_cpu.drain(..count).filter(|_| layer.is_few) {
            if self.computed.len() == self.computed.capacity() {
                self.computed.remove(0);
            }
            self.computed.push((layer.number, lease.expert()));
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

fn terms<D: ExpertDevice>(
    device: &D,
    tiers: &Tiers,
    Layer { number, x, is_few, .. }: Layer,
) -> Terms {
    Terms {
        share: tiers.cpu_share(device, number, x.count),
        is_few,
        picks: D::CPU_PICKS,
        expert_bytes: tiers.index().layout().padded_bytes(number),
        output_bytes: x.width * size_of::<f32>(),
    }
}
