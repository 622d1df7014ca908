//! Drives a mixture: tells the store what the router picked, and runs experts as they arrive.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use spillway_ops::{Manifest, MixtureId, Result, Rows};
use spillway_store::{ExpertId, Files, Lease, Store};
use wgpu::Buffer;

use crate::backend::Launcher;
use crate::banks::Banks;
use crate::clock::Clock;
use crate::context::Context;
use crate::decoders::{CODEBOOK_WORDS, Product, codebooks};
use crate::footprint::{ControlLayout, Footprint};
use crate::kernels::experts::{JOB_WORDS, Job, Jobs, Route, Shape};
use crate::kernels::product::FEW_TOKENS;
use crate::picks::Picks;
use crate::stream::{Serial, Stream};

/// With this many picks for each expert a pass needs nearly all of them, so all are read ahead.
const PICKS_FOR_ALL: usize = 32;
/// How often reads ahead are kept going while the host waits for the device.
const READ_AHEAD_INTERVAL: Duration = Duration::from_millis(1);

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
    /// Host memory that submitted work reads, so that no read may land in it yet.
    held: VecDeque<(Serial, Lease)>,
    // Before `store`, whose memory the banks may be.
    banks: Banks,
    pub store: Store,
    pub clock: Clock,
    reads_ahead: bool,
    layers: Vec<Layer>,
    control: Option<(Buffer, ControlLayout)>,
    routed: Option<Routed>,
    /// The layer and the number of picks of each run in the device's log.
    logged: Vec<(usize, usize)>,
    /// The picks of the layer that was last reported.
    picks: Picks,
    /// The experts that are run together next.
    wave: Vec<Lease>,
    jobs: Vec<Job>,
}

impl Mixer {
    pub fn new(
        context: &Context,
        manifest: &Manifest,
        footprint: &Footprint,
        files: Arc<Files>,
        maximum_slots: usize,
    ) -> Result<Self> {
        let store = Store::new(files, footprint.layout.clone(), maximum_slots, footprint.landing)?;
        let banks = Banks::new(context, footprint, &store);
        let (mut layers, mut table) = (Vec::new(), CODEBOOK_WORDS);
        for mixture in &manifest.mixtures {
            let (shape, experts) = (Shape::new(mixture, footprint), mixture.experts.len());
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
            store,
            clock: Clock::default(),
            reads_ahead: false,
            layers,
            control: None,
            routed: None,
            logged: Vec::new(),
            picks: Picks::default(),
            wave: Vec::new(),
            jobs: Vec::new(),
        })
    }

    pub fn products(&self) -> impl Iterator<Item = Product> {
        self.layers.iter().flat_map(|layer| layer.shape.products)
    }

    /// Waits for the device, and frees what a reservation of `slots` does not keep.
    pub fn release(&mut self, stream: &mut Stream, slots: usize) -> Result<()> {
        self.report_picks(stream)?;
        stream.finish()?;
        self.held.clear();
        (self.control, self.routed) = (None, None);
        (self.picks, self.jobs) = Default::default();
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
        stream: &mut Stream,
        layout: ControlLayout,
        slots: usize,
    ) -> Result<Buffer> {
        self.banks.extend(&stream.context, &mut self.store, slots)?;
        let buffer = stream.context.allocate(4 * layout.end)?;
        stream.upload(&buffer, 0, cast_slice(&codebooks()));
        self.control = Some((buffer.clone(), layout));
        Ok(buffer)
    }

    /// Starts reading a long chunk's experts, if reads land in the slots. A staged read could not
    /// leave its buffer until the device had finished the token mixer.
    pub fn anticipate(&mut self, mixture: MixtureId, tokens: usize) {
        let Shape { experts, per_token, .. } = self.layers[mixture.0].shape;
        self.reads_ahead = self.banks.imported && tokens * per_token >= PICKS_FOR_ALL * experts;
        if self.reads_ahead {
            self.store.anticipate(mixture.0, 0..experts as ExpertId);
        }
    }

    /// The caller makes the launch, before anything else here.
    pub fn plan_route(
        &mut self,
        launcher: &mut Launcher,
        mixture: MixtureId,
        logits: Rows,
    ) -> Result<Route> {
        self.routed = None;
        let (layer, tokens, layout) = (mixture.0, logits.count, self.control().1);
        let picks = tokens * self.layers[layer].shape.per_token;
        if layout.log + self.logged_picks() + picks > layout.weights {
            self.report_picks(launcher.stream)?;
        }
        let resident = tokens <= FEW_TOKENS && self.publish(launcher.stream, layer);
        let Layer { shape, table, .. } = &self.layers[layer];
        let log = layout.log + self.logged_picks();
        let route = launcher.plan_route(shape, logits, layout, log, resident.then_some(*table));
        launcher.stream.check()?;
        self.logged.push((layer, picks));
        self.routed = Some(Routed { layer, tokens, resident });
        Ok(route)
    }

    /// Waits for the picks of the layer that was routed last, and starts reading its missing experts.
    fn await_picks(&mut self, stream: &mut Stream, layer: usize) -> Result<()> {
        if std::mem::take(&mut self.reads_ahead) {
            let serial = stream.submit();
            while !stream.ends_within(serial, READ_AHEAD_INTERVAL) {
                self.release_ended(stream);
                self.store.poll();
            }
        }
        self.report_picks(stream)?;
        self.clock.note_picks(layer);
        self.picks.sort(self.layers[layer].places.len());
        self.complete(layer);
        Ok(())
    }

    pub fn mix(
        &mut self,
        launcher: &mut Launcher,
        residual: Rows,
        x: Rows,
        scale: f32,
    ) -> Result<()> {
        launcher.stream.check()?;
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
            self.await_picks(launcher.stream, layer)?;
            self.stream_experts(launcher, layer, x)
                .inspect_err(|_| self.end_wave(launcher.stream))?;
        }
        launcher.combine(&self.layers[layer].shape, residual, layout, scale);
        launcher.stream.check()
    }

    pub fn preload(
        &mut self,
        stream: &mut Stream,
        layer: usize,
        experts: &[ExpertId],
    ) -> Result<()> {
        self.report_picks(stream)?;
        self.store.begin(layer);
        self.store.request_also(experts.iter().copied());
        while self.store.remaining() > 0 {
            self.wait_for_expert(stream, layer, false)?;
            self.end_wave(stream);
        }
        Ok(())
    }

    /// Waits for the device's log of picks, and makes the store's current layer the last of them.
    pub fn report_picks(&mut self, stream: &mut Stream) -> Result<()> {
        if self.logged.is_empty() {
            return Ok(());
        }
        let (buffer, layout) = self.control();
        // The sorted picks are stale by now, and have the room.
        let words = self.logged_picks();
        let Picks { experts, sorted: log, .. } = &mut self.picks;
        log.resize(words, 0);
        stream.download(&buffer, 4 * layout.log, cast_slice_mut(log))?;
        self.held.clear();
        let mut log = log.iter().map(|&expert| expert as ExpertId);
        for (layer, picks) in self.logged.drain(..) {
            experts.clear();
            experts.extend(log.by_ref().take(picks));
            self.store.request(layer, experts, self.layers[layer].shape.per_token);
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
            self.picks.of(expert).is_empty() && self.store.slot_of(layer, expert).is_none()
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
        let tiled = x.count > FEW_TOKENS;
        if tiled {
            let sorted = cast_slice(&self.picks.sorted);
            launcher.stream.upload(&control, 4 * layout.sorted_picks, sorted);
        }
        launcher.ready_for_experts(&self.layers[layer].shape, x);
        let mut next_job = layout.jobs;
        loop {
            self.store.poll();
            while let Some(lease) = self.store.take()? {
                self.admit(launcher.stream, layer, lease);
            }
            let Layer { shape, places, .. } = &self.layers[layer];
            self.jobs.clear();
            self.wave.sort_unstable_by_key(|lease| lease.slot().0);
            for expert in self.wave.iter().map(Lease::expert) {
                let place = places[usize::from(expert)].expect("it was admitted");
                self.picks.push_jobs(&mut self.jobs, expert, place, tiled);
            }
            launcher.stream.upload(&control, 4 * next_job, cast_slice(&self.jobs));
            for same_bank in self.jobs.chunk_by(|a, b| a.bank == b.bank) {
                let (count, bank) = (same_bank.len(), same_bank[0].bank);
                let group = &self.banks.list[bank as usize].group;
                launcher.run_experts(
                    shape,
                    x,
                    layout,
                    Jobs { start: next_job, count, bank },
                    group,
                );
                next_job += count * JOB_WORDS;
            }
            self.end_wave(launcher.stream);
            if self.store.remaining() == 0 {
                return Ok(());
            }
            let pulses = !tiled && self.clock.wants_pulses();
            self.wait_for_expert(launcher.stream, layer, pulses)?;
            if !tiled {
                self.clock.note_read();
            }
        }
    }

    fn admit(&mut self, stream: &mut Stream, layer: usize, mut lease: Lease) {
        let Layer { shape, places, .. } = &mut self.layers[layer];
        let place = self.banks.place(stream, &mut lease, &shape.expert);
        places[usize::from(lease.expert())] = Some(place);
        self.wave.push(lease);
    }

    /// Starts the wave. A copy into a slot queues behind the work that reads the slot, but a read
    /// from the disk does not, so leases on host memory are held until that work has ended.
    fn end_wave(&mut self, stream: &mut Stream) {
        let serial = stream.submit();
        let on_host = self.wave.drain(..).filter(|lease| lease.parts().is_some());
        self.held.extend(on_host.map(|lease| (serial, lease)));
    }

    fn release_ended(&mut self, stream: &Stream) {
        while let Some(&(oldest, _)) = self.held.front()
            && stream.ends_within(oldest, Duration::ZERO)
        {
            self.held.retain(|&(serial, _)| serial > oldest);
        }
    }

    /// Adds one more expert to the wave, waiting for the device if it holds all the room for reads.
    fn wait_for_expert(&mut self, stream: &mut Stream, layer: usize, pulses: bool) -> Result<()> {
        loop {
            self.release_ended(stream);
            stream.check()?;
            self.store.poll();
            match if pulses { self.store.take()? } else { self.store.wait()? } {
                Some(lease) => {
                    self.admit(stream, layer, lease);
                    return Ok(());
                }
                None if pulses => self.clock.pulse(stream),
                None => stream
                    .wait(self.held.front().expect("only leases keep the store from reading").0),
            }
        }
    }
}
