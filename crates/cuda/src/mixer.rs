//! Drives a mixture: runs the experts that the card holds, and the others as they arrive.
//!
//! With few tokens, the router's kernel looks its picks up in a table of slots, and the hits run
//! without the host. The host fetches the misses meanwhile. If the table is full, it does not even
//! look at the picks until later.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use spillway_ops::{Grouping, Manifest, MatrixId, Norm, Result, Rows, SharedExpert, Shares};
use spillway_store::{ExpertId, Files};

use crate::driver::{Address, Card, Pinned, Stream};
use crate::footprint::{Footprint, slot_offsets};
use crate::foresight::Foresight;
use crate::kernels::experts::{FEW_JOB_ROWS, Job, MOST_JOBS, Route, Shape};
use crate::kernels::product::MATMUL_TOKENS;
use crate::kernels::{FEW_TOKENS, Launcher};
use crate::picks::Picks;
use crate::tiers::Tiers;

/// Layers that need no host are submitted in runs of about this many launches, so that the card
/// starts on a token while the host is still recording it.
const RUN_LAUNCHES: usize = 48;

/// With so many picks for each expert, a chunk needs nearly all of them.
const PICKS_FOR_ALL: usize = 16;

/// A router whose picks the host has yet to collect.
#[derive(Clone, Copy)]
struct Routed {
    layer: usize,
    tokens: usize,
    resident: bool,
}

pub struct Mixer {
    pub tiers: Tiers,
    shapes: Vec<Shape>,
    /// For each layer and expert, the two halves of its slot's address, or zeros.
    tables: Pinned,
    picks: Picks,
    /// The picks' numbers, sorted by expert.
    order: Vec<u32>,
    grouping: Grouping,
    foresight: Foresight,
    /// Whether a layer has been mixed since the card and the bus were idle.
    has_mixed: bool,
    /// The one that waits for its `mix`, and those of resident layers.
    routed: Option<Routed>,
    uncollected: Vec<Routed>,
    /// The picked experts that have a slot and have yet to run, and those that have none.
    due: Vec<ExpertId>,
    missing: Vec<ExpertId>,
    wave: Vec<ExpertId>,
    jobs: Vec<Job>,
}

impl Mixer {
    pub fn new(
        card: &Arc<Card>,
        manifest: &Manifest,
        footprint: &Footprint,
        files: Arc<Files>,
        ceiling: Shares,
        host_slots: usize,
    ) -> Result<Self> {
        let layout = &footprint.layout;
        let shape = |(layer, mixture)| Shape::new(mixture, slot_offsets(layout, layer, mixture).0);
        Ok(Self {
            tiers: Tiers::new(card, footprint, files, ceiling.slots, host_slots)?,
            shapes: manifest.mixtures.iter().enumerate().map(shape).collect(),
            tables: Pinned::new(card, 2 * layout.layers() * layout.layer_experts())?,
            picks: Picks::new(card, layout, ceiling.tokens, footprint.per_token)?,
            order: Vec::with_capacity(ceiling.tokens * footprint.per_token),
            grouping: Grouping::with_capacity(layout.layer_experts()),
            foresight: Foresight::new(card, layout, footprint.per_token)?,
            has_mixed: false,
            routed: None,
            uncollected: Vec::with_capacity(layout.layers()),
            wave: Vec::with_capacity(layout.layer_experts()),
            due: Vec::with_capacity(layout.layer_experts()),
            missing: Vec::with_capacity(layout.layer_experts()),
            jobs: Vec::with_capacity(MOST_JOBS),
        })
    }

    /// Waits if an earlier pass's routers may still write where this one's will, or its prefetched
    /// experts still be on their way.
    pub fn begin_pass(&mut self, launcher: &mut Launcher, tokens: usize) -> Result<()> {
        if self.routed.take().is_some() || self.has_mixed {
            launcher.queue.finish()?;
            self.settle(&launcher.queue.stream)?;
        }
        self.foresight.lookahead.begin_pass(self.tiers.copied_experts, tokens);
        Ok(())
    }

    /// A pass that prefetches nothing, like a draft's, is not timed.
    pub fn end_pass(&mut self) {
        if self.foresight.has_heard() {
            self.foresight.lookahead.end_pass(self.tiers.copied_experts, self.shapes.len());
        }
    }

    /// The card must be idle.
    pub fn settle(&mut self, stream: &Stream) -> Result<()> {
        self.collect_resident(stream)?;
        self.tiers.settle()?;
        self.foresight.abandon();
        self.has_mixed = false;
        Ok(())
    }

    pub fn anticipate(&mut self, layer: usize, x: Rows, norm: Option<Norm>, router: MatrixId) {
        self.foresight.hear(layer, x, norm, router);
    }

    /// Forgets a router that will get no `mix`. The card must be idle.
    pub fn abandon(&mut self) {
        self.routed = None;
    }

    /// Tells the store what resident layers picked. Their launches must have been submitted.
    pub fn collect_resident(&mut self, stream: &Stream) -> Result<()> {
        for Routed { layer, tokens, .. } in self.uncollected.drain(..) {
            let per_token = self.shapes[layer].per_token;
            self.picks.collect(stream, layer, tokens * per_token, || Ok(()))?;
            self.tiers.card.note(layer, &self.picks.experts, per_token);
        }
        Ok(())
    }

    pub fn route(&mut self, layer: usize, logits: Rows) -> Route {
        let (Shape { experts, per_token, normalize, scales, .. }, tokens) =
            (self.shapes[layer], logits.count);
        assert_eq!(logits.width, experts);
        let resident = tokens <= FEW_TOKENS && self.publish(layer);
        self.routed = Some(Routed { layer, tokens, resident });
        Route {
            logits,
            per_token,
            normalize,
            scales,
            mailbox: self.picks.expect(layer, tokens * per_token),
            slots: if tokens == 1 { self.table(layer).1 } else { 0 },
        }
    }

    /// A layer's table, and its address.
    fn table(&self, layer: usize) -> (&[AtomicU32], Address) {
        let start = 2 * layer * self.tiers.card.layout().layer_experts();
        (&self.tables.shared()[start..], self.tables.at(start))
    }

    /// Brings a layer's table up to date, and says whether it is full.
    fn publish(&self, layer: usize) -> bool {
        let (entries, mut full) = (self.table(layer).0.chunks_exact(2), true);
        for (expert, entry) in (0..self.shapes[layer].experts as ExpertId).zip(entries) {
            let address = self.tiers.address(layer, expert).unwrap_or(0);
            entry[0].store(address as u32, Relaxed);
            entry[1].store((address >> 32) as u32, Relaxed);
            full &= address != 0;
        }
        full
    }

    pub fn mix(
        &mut self,
        launcher: &mut Launcher,
        residual: Rows,
        x: Rows,
        scale: f32,
        shared: SharedExpert,
    ) -> Result<()> {
        let routed @ Routed { layer, tokens, resident } =
            self.routed.take().expect("`route` comes first");
        assert!(x.count == tokens && residual.count == tokens);
        let shape = self.shapes[layer];
        launcher.start_experts(&shape, x, self.table(layer).1, shared.down);
        self.has_mixed = true;
        if resident {
            self.uncollected.push(routed);
        } else {
            self.await_picks(launcher, layer, x)?;
            self.run_the_rest(launcher, layer, x)?;
        }
        launcher.combine(&shape, residual, scale, shared.gated);
        if tokens > FEW_TOKENS || launcher.queue.pending() >= RUN_LAUNCHES {
            launcher.submit(tokens);
        }
        launcher.queue.check()
    }

    /// Submits the layer, and copies what it is likely to pick until its picks come.
    fn await_picks(&mut self, launcher: &mut Launcher, layer: usize, x: Rows) -> Result<()> {
        let (shape, was_guessed) = (self.shapes[layer], self.foresight.take_awaited(layer));
        if let Some(next) = self.shapes.get(layer + 1) {
            self.foresight.launch(launcher, layer, x, next.per_token);
        }
        launcher.submit(x.count);
        launcher.queue.check()?;
        let (stream, picks) = (&launcher.queue.stream, x.count * shape.per_token);
        // The tiers do not know which slots a resident layer is using.
        let may_guess = self.uncollected.is_empty();
        let needs_all = may_guess && x.count > FEW_TOKENS && picks >= PICKS_FOR_ALL * shape.experts;
        self.collect_resident(stream)?;
        self.tiers.guesses.clear();
        if needs_all {
            self.tiers.guess_all(layer, &shape)?;
        } else if may_guess && was_guessed {
            self.tiers.guess(
                layer,
                &shape,
                self.foresight.collect(stream, layer, shape.per_token)?,
            )?;
        }
        let meanwhile = || if needs_all { self.tiers.guess_more(layer, &shape) } else { Ok(()) };
        self.picks.collect(stream, layer, picks, meanwhile)
    }

    /// Runs the picked experts that have not run.
    fn run_the_rest(&mut self, launcher: &mut Launcher, layer: usize, x: Rows) -> Result<()> {
        let (shape, few) = (self.shapes[layer], x.count <= FEW_TOKENS);
        self.order.resize(self.picks.experts.len(), 0);
        self.grouping.sort(&self.picks.experts, shape.experts, |pick, place| {
            self.order[place] = pick as u32
        });
        self.due.clear();
        self.missing.clear();
        for expert in
            (0..shape.experts as ExpertId).filter(|&expert| !self.grouping.of(expert).is_empty())
        {
            let held = self.tiers.address(layer, expert).is_some();
            if held { &mut self.due } else { &mut self.missing }.push(expert);
        }
        self.tiers.begin(layer, &self.due);
        if !self.missing.is_empty() {
            self.tiers.request(layer, &self.missing, true);
            self.tiers.complete(layer, shape.experts, self.missing.len());
        }
        if few {
            self.due.retain(|&expert| self.tiers.guesses.contains(expert));
        } else {
            // For a few tokens, the card has sorted them itself, in the same way.
            launcher.set_order(&self.order);
        }
        // A few tokens' guesses go with the first wave, if there is one.
        if !self.due.is_empty() && (!few || self.missing.is_empty()) {
            self.run_due(launcher, layer, x, false)?;
        }
        self.tiers.card.note(layer, &self.picks.experts, shape.per_token);
        if self.missing.is_empty() {
            return Ok(());
        }
        if self.order.len() >= PICKS_FOR_ALL * shape.experts {
            self.tiers.complete_host(layer, shape.experts);
        }
        while self.tiers.next_wave(&launcher.queue.stream, layer, &shape.offsets, &mut self.wave)? {
            self.tiers.keep(layer, self.due.iter().copied());
            self.due.extend(&self.wave);
            self.run_due(launcher, layer, x, true)?;
        }
        Ok(())
    }

    /// Submits the work of the experts that are due. They are on the card, or on their way as
    /// guesses or in the last wave.
    fn run_due(
        &mut self,
        launcher: &mut Launcher,
        layer: usize,
        x: Rows,
        in_wave: bool,
    ) -> Result<()> {
        let (shape, few, order) = (&self.shapes[layer], x.count <= FEW_TOKENS, &self.order);
        let (job_rows, sorted) = (if few { FEW_JOB_ROWS } else { MATMUL_TOKENS }, x.count > 1);
        let jobs = self.due.iter().flat_map(|&expert| {
            let slot = self.tiers.address(layer, expert).expect("it has a slot");
            let places = self.grouping.of(expert);
            places.clone().step_by(job_rows).map(move |place| Job {
                slot,
                first: if sorted { place as u32 } else { order[place] },
                count: job_rows.min(places.end - place) as u32,
            })
        });
        let mut jobs = jobs.peekable();
        loop {
            self.jobs.clear();
            self.jobs.extend(jobs.by_ref().take(MOST_JOBS));
            // They go up while the experts are still on their way.
            let uploaded = launcher.upload_jobs(&self.jobs, sorted);
            launcher.queue.submit();
            if in_wave {
                self.tiers.await_wave(&launcher.queue.stream)?;
            } else {
                self.tiers.guesses.await_among(&launcher.queue.stream, &self.due)?;
            }
            launcher.run_experts(shape, x, uploaded, None);
            launcher.queue.submit();
            if jobs.peek().is_none() {
                break;
            }
        }
        drop(jobs);
        self.due.clear();
        Ok(())
    }

    /// The card must be idle.
    pub fn preload(&mut self, stream: &Stream, layer: usize, experts: &[ExpertId]) -> Result<()> {
        self.missing.clear();
        self.missing
            .extend(experts.iter().filter(|&&expert| self.tiers.address(layer, expert).is_none()));
        self.tiers.begin(layer, &[]);
        self.tiers.request(layer, &self.missing, false);
        while self.tiers.next_wave(stream, layer, &self.shapes[layer].offsets, &mut self.wave)? {
            self.tiers.await_wave(stream)?;
        }
        Ok(())
    }
}
