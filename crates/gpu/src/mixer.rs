//! Drives a mixture: tells the store what the router picked, and runs experts as they arrive.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use spillway_ops::{Manifest, MixtureId, Result, Rows};
use spillway_store::{ExpertId, Files, Lease, Store};
use wgpu::Buffer;

use crate::backend::Launcher;
use crate::banks::{self, Banks};
use crate::footprint::{ControlLayout, Footprint};
use crate::kernels::experts::{JOB_WORDS, Job, Jobs, Shape};
use crate::kernels::{matmul, matvec};
use crate::shaders::Decoder;
use crate::stream::{Serial, Stream};

/// Misses that are copied before the device is given work, when they land faster than that.
const WAVE_MISSES: usize = 16;

struct Layer {
    shape: Shape,
    /// Where the layer's jobs start in the control buffer, in words.
    table: usize,
    /// Where each expert was when it was last leased. It may have been evicted since, unless
    /// every expert has a slot.
    places: Vec<Option<Job>>,
    /// The banks that the layer lies in, once all its places are on the device and cannot change.
    resident_in: Vec<u32>,
}

/// A `route` that waits for its `mix`.
#[derive(Clone, Copy)]
struct Routed {
    layer: usize,
    tokens: usize,
    resident: bool,
}

pub struct Mixer {
    /// Imported slots that submitted work reads, so that no read may land in them yet.
    held: VecDeque<(Serial, Lease)>,
    // Before `store`, whose memory the banks may be.
    banks: Banks,
    pub store: Store,
    layers: Vec<Layer>,
    control: Option<(Buffer, ControlLayout)>,
    routed: Option<Routed>,
    /// The layer and the number of picks of each run in the device's log.
    logged: Vec<(usize, usize)>,
    /// The picked experts of the layer that was last reported.
    picks: Vec<ExpertId>,
    /// That layer's picks sorted by expert, and where each expert's run of them starts.
    sorted_picks: Vec<u32>,
    starts: Vec<u32>,
    wave: Vec<Lease>,
    jobs: Vec<Job>,
}

impl Mixer {
    pub fn new(
        manifest: &Manifest,
        footprint: &Footprint,
        files: Arc<Files>,
        maximum_slots: usize,
    ) -> Result<Self> {
        let banks = Banks::new(footprint);
        let (mut layers, mut table) = (Vec::new(), 0);
        for mixture in &manifest.mixtures {
            let (shape, experts) = (Shape::new(mixture, banks.imported), mixture.experts.len());
            layers.push(Layer {
                shape,
                table,
                places: vec![None; experts],
                resident_in: Vec::new(),
            });
            table += experts * JOB_WORDS;
        }
        Ok(Self {
            held: VecDeque::new(),
            banks,
            store: Store::new(files, footprint.layout.clone(), maximum_slots, footprint.landing)?,
            layers,
            control: None,
            routed: None,
            logged: Vec::new(),
            picks: Vec::new(),
            sorted_picks: Vec::new(),
            starts: Vec::new(),
            wave: Vec::new(),
            jobs: Vec::new(),
        })
    }

    pub fn decoders(&self) -> impl Iterator<Item = Decoder> {
        self.layers.iter().flat_map(|layer| layer.shape.decoders)
    }

    /// Waits for the device, and frees what a reservation of `slots` does not keep.
    pub fn release(&mut self, stream: &mut Stream, slots: usize) -> Result<()> {
        self.report_picks(stream)?;
        stream.finish()?;
        self.held.clear();
        (self.control, self.routed) = (None, None);
        (self.picks, self.sorted_picks, self.jobs) = Default::default();
        let (banks, evicted) = (self.banks.list.len(), !self.evicts_nothing());
        self.banks.trim(&mut self.store, slots);
        for layer in &mut self.layers {
            layer.resident_in.clear();
            if evicted || self.banks.list.len() < banks {
                layer.places.fill(None);
            }
        }
        Ok(())
    }

    /// Gives the new control buffer.
    pub fn reserve(
        &mut self,
        stream: &Stream,
        layout: ControlLayout,
        slots: usize,
    ) -> Result<Buffer> {
        self.banks.extend(&stream.context, &mut self.store, slots)?;
        let buffer = stream.context.allocate(4 * layout.end)?;
        self.control = Some((buffer.clone(), layout));
        Ok(buffer)
    }

    pub fn route(
        &mut self,
        launcher: &mut Launcher,
        mixture: MixtureId,
        logits: Rows,
    ) -> Result<()> {
        self.routed = None;
        let (layer, tokens, layout) = (mixture.0, logits.count, self.control().1);
        let picks = tokens * self.layers[layer].shape.per_token;
        if layout.log + self.logged_picks() + picks > layout.weights {
            self.report_picks(launcher.stream)?;
        }
        let resident = tokens <= matvec::MOST_TOKENS && self.publish(launcher.stream, layer);
        let Layer { shape, table, .. } = &self.layers[layer];
        let log = layout.log + self.logged_picks();
        launcher.route(shape, logits, layout, log, resident.then_some(*table));
        self.logged.push((layer, picks));
        if !resident {
            self.report_picks(launcher.stream)?;
            self.sort_picks(self.layers[layer].places.len());
            self.complete(layer);
        }
        self.routed = Some(Routed { layer, tokens, resident });
        launcher.stream.check()
    }

    pub fn mix(
        &mut self,
        launcher: &mut Launcher,
        residual: Rows,
        x: Rows,
        scale: f32,
    ) -> Result<()> {
        let Routed { layer, tokens, resident } = self.routed.take().expect("`route` comes first");
        assert_eq!(x.count, tokens);
        let layout = self.control().1;
        if resident {
            let Layer { shape, resident_in, .. } = &self.layers[layer];
            for &bank in resident_in {
                let jobs = Jobs { start: layout.jobs, count: tokens * shape.per_token, bank };
                launcher.run_experts(shape, x, layout, jobs, &self.banks.list[bank as usize].group);
            }
        } else {
            self.stream_experts(launcher, layer, x).inspect_err(|_| self.wave.clear())?;
        }
        launcher.combine(&self.layers[layer].shape, residual, layout, scale);
        launcher.stream.check()
    }

    /// Waits for the device's log of picks, and makes the store's current layer the last of them.
    pub fn report_picks(&mut self, stream: &mut Stream) -> Result<()> {
        if self.logged.is_empty() {
            return Ok(());
        }
        let (buffer, layout) = self.control();
        self.sorted_picks.resize(self.logged_picks(), 0);
        stream.download(&buffer, 4 * layout.log, cast_slice_mut(&mut self.sorted_picks))?;
        self.held.clear();
        let mut log = self.sorted_picks.iter().map(|&expert| expert as ExpertId);
        for (layer, picks) in self.logged.drain(..) {
            self.picks.clear();
            self.picks.extend(log.by_ref().take(picks));
            self.store.request(layer, &self.picks, self.layers[layer].shape.per_token);
        }
        Ok(())
    }

    fn control(&self) -> (Buffer, ControlLayout) {
        self.control.clone().expect("memory is reserved before a pass")
    }

    fn logged_picks(&self) -> usize {
        self.logged.iter().map(|&(_, picks)| picks).sum()
    }

    fn evicts_nothing(&self) -> bool {
        self.store.slots() >= self.store.layout().experts()
    }

    /// Where every expert has a slot, reads the rest of a layer that is mostly here. That ends the
    /// layer's waits for good.
    fn complete(&mut self, layer: usize) {
        let places = &self.layers[layer].places;
        if !self.evicts_nothing() || !places.contains(&None) {
            return;
        }
        let experts = 0..places.len() as ExpertId;
        let absent = experts.clone().filter(|&expert| {
            let unpicked = self.starts[usize::from(expert)] == self.starts[usize::from(expert) + 1];
            unpicked && self.store.slot_of(layer, expert).is_none()
        });
        if absent.count() <= places.len() / 4 {
            self.store.request_also(experts);
        }
    }

    /// Puts a layer's places on the device if they are all known and final, and says so.
    fn publish(&mut self, stream: &mut Stream, layer: usize) -> bool {
        let (control, is_final) = (self.control().0, self.evicts_nothing());
        let Layer { table, places, resident_in, .. } = &mut self.layers[layer];
        if resident_in.is_empty() && is_final && !places.contains(&None) {
            self.jobs.clear();
            self.jobs.extend(places.iter().flatten());
            stream.upload(&control, 4 * *table, cast_slice(&self.jobs));
            resident_in.extend(self.jobs.iter().map(|job| job.bank));
            resident_in.sort_unstable();
            resident_in.dedup();
        }
        !resident_in.is_empty()
    }

    /// Runs the experts in waves: each is whatever is ready, and starts before the next is awaited.
    fn stream_experts(&mut self, launcher: &mut Launcher, layer: usize, x: Rows) -> Result<()> {
        let (control, layout) = self.control();
        if x.count > matvec::MOST_TOKENS {
            launcher.stream.upload(
                &control,
                4 * layout.sorted_picks,
                cast_slice(&self.sorted_picks),
            );
        }
        let mut next_job = layout.jobs;
        loop {
            self.store.poll();
            self.gather(launcher.stream, layer)?;
            self.make_jobs(layer, x.count);
            launcher.stream.upload(&control, 4 * next_job, cast_slice(&self.jobs));
            for same_bank in self.jobs.chunk_by(|a, b| a.bank == b.bank) {
                let jobs =
                    Jobs { start: next_job, count: same_bank.len(), bank: same_bank[0].bank };
                let group = &self.banks.list[jobs.bank as usize].group;
                launcher.run_experts(&self.layers[layer].shape, x, layout, jobs, group);
                next_job += same_bank.len() * JOB_WORDS;
            }
            let done = self.store.remaining() == 0;
            // A copy into a slot queues behind the work that reads it; a read from the disk does not.
            if self.banks.imported {
                let serial = launcher.stream.submit();
                self.held.extend(self.wave.drain(..).map(|lease| (serial, lease)));
            } else if !done {
                launcher.stream.submit();
            }
            self.wave.clear();
            if done {
                return Ok(());
            }
            self.wait_for_expert(launcher.stream, layer)?;
        }
    }

    /// Adds the experts that are ready to the wave.
    fn gather(&mut self, stream: &mut Stream, layer: usize) -> Result<()> {
        let mut misses = 0;
        while misses < WAVE_MISSES
            && let Some(lease) = self.store.take()?
        {
            if self.admit(stream, layer, lease) {
                misses += 1;
                self.store.poll();
            }
        }
        Ok(())
    }

    /// Adds one more expert to the wave, freeing slots for it if all are held.
    fn wait_for_expert(&mut self, stream: &mut Stream, layer: usize) -> Result<()> {
        loop {
            stream.check()?;
            self.held.retain(|&(serial, _)| !stream.has_ended(serial));
            if let Some(lease) = self.store.wait()? {
                self.admit(stream, layer, lease);
                return Ok(());
            }
            stream.wait(self.held.front().expect("only leases keep the store from reading").0);
        }
    }

    /// Notes where an expert is, and copies it there if it was staged. Says whether it was.
    fn admit(&mut self, stream: &mut Stream, layer: usize, mut lease: Lease) -> bool {
        let (bank, start) = self.banks.locate(lease.slot());
        let Layer { shape, places, .. } = &mut self.layers[layer];
        let offsets =
            if self.banks.imported { lease.offsets() } else { banks::pack(&shape.expert).0 };
        let staged = lease.parts().filter(|_| !self.banks.imported);
        let copied = staged.is_some();
        for (part, offset) in staged.into_iter().flatten().zip(offsets) {
            stream.upload(&self.banks.list[bank].buffer, start + offset, part);
        }
        if copied {
            lease.release_parts();
        }
        let planes = offsets.map(|offset| (start + offset) as u32);
        places[usize::from(lease.expert())] =
            Some(Job { planes, bank: bank as u32, ..Job::zeroed() });
        self.wave.push(lease);
        copied
    }

    /// A counting sort.
    fn sort_picks(&mut self, experts: usize) {
        self.starts.clear();
        self.starts.resize(experts + 1, 0);
        self.picks.iter().for_each(|&expert| self.starts[usize::from(expert)] += 1);
        (0..experts).for_each(|expert| self.starts[expert + 1] += self.starts[expert]);
        self.sorted_picks.resize(self.picks.len(), 0);
        for (pick, &expert) in self.picks.iter().enumerate().rev() {
            let start = &mut self.starts[usize::from(expert)];
            *start -= 1;
            self.sorted_picks[*start as usize] = pick as u32;
        }
    }

    /// The wave's jobs, bank by bank: one for each pick of a few tokens, else one for each tile.
    fn make_jobs(&mut self, layer: usize, tokens: usize) {
        self.jobs.clear();
        self.wave.sort_unstable_by_key(|lease| lease.slot().0);
        for expert in self.wave.iter().map(|lease| usize::from(lease.expert())) {
            let place = self.layers[layer].places[expert].expect("it was admitted");
            let (start, end) = (self.starts[expert], self.starts[expert + 1]);
            if tokens <= matvec::MOST_TOKENS {
                for &first in &self.sorted_picks[start as usize..end as usize] {
                    self.jobs.push(Job { first, count: 1, ..place });
                }
            } else {
                for first in (start..end).step_by(matmul::TILE) {
                    let count = (end - first).min(matmul::TILE as u32);
                    self.jobs.push(Job { first, count, ..place });
                }
            }
        }
    }
}
