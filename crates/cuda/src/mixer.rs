//! Drives a mixture: runs the experts that the card holds, and the others as they arrive.
//!
//! With few tokens, the router's kernel looks its picks up in a table of slots, and the hits run
//! without the host. The host fetches the misses meanwhile. If the table is full, it does not even
//! look at the picks until later.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use spillway_ops::{Manifest, Result, Rows, Shares};
use spillway_store::{ExpertId, Files};

use crate::driver::{Address, Card, Pinned, Stream};
use crate::footprint::{Footprint, slot_offsets};
use crate::fusion::Shared;
use crate::kernels::experts::{Job, MOST_JOBS, Route, Shape};
use crate::kernels::{FEW_TOKENS, Launcher};
use crate::picks::Picks;
use crate::tiers::Tiers;

/// Layers that need no host are submitted in runs of about this many launches, so that the card
/// starts on a token while the host is still recording it.
const RUN_LAUNCHES: usize = 48;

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
    /// The one that waits for its `mix`, and those of resident layers.
    routed: Option<Routed>,
    uncollected: Vec<Routed>,
    hits: Vec<ExpertId>,
    missing: Vec<ExpertId>,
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
            routed: None,
            uncollected: Vec::with_capacity(layout.layers()),
            hits: Vec::with_capacity(layout.layer_experts()),
            missing: Vec::with_capacity(layout.layer_experts()),
            jobs: Vec::with_capacity(MOST_JOBS),
        })
    }

    /// Whether an earlier router may still write where this layer's would.
    pub fn must_settle_before(&self, layer: usize) -> bool {
        self.routed.is_some() || self.uncollected.iter().any(|routed| routed.layer == layer)
    }

    /// Forgets a router that will get no `mix`. The card must be idle.
    pub fn abandon(&mut self) {
        self.routed = None;
    }

    /// Tells the store what resident layers picked. Their launches must have been submitted.
    pub fn collect_resident(&mut self, stream: &Stream) -> Result<()> {
        for Routed { layer, tokens, .. } in self.uncollected.drain(..) {
            let per_token = self.shapes[layer].per_token;
            self.picks.collect(stream, layer, tokens * per_token)?;
            self.tiers.card.note(layer, &self.picks.experts, per_token);
        }
        Ok(())
    }

    pub fn route(&mut self, layer: usize, logits: Rows) -> Route {
        let (Shape { experts, per_token, normalize, .. }, tokens) =
            (self.shapes[layer], logits.count);
        assert_eq!(logits.width, experts);
        let (slots, resident) = if tokens <= FEW_TOKENS { self.publish(layer) } else { (0, false) };
        self.routed = Some(Routed { layer, tokens, resident });
        Route {
            logits,
            per_token,
            normalize,
            mailbox: self.picks.expect(layer, tokens * per_token),
            slots,
        }
    }

    /// Brings a layer's table up to date. Gives its address, and whether it is full.
    fn publish(&self, layer: usize) -> (Address, bool) {
        let (start, mut full) = (2 * layer * self.tiers.card.layout().layer_experts(), true);
        let entries = self.tables.shared()[start..].chunks_exact(2);
        for (expert, entry) in (0..self.shapes[layer].experts as ExpertId).zip(entries) {
            let address = self.tiers.address(layer, expert).unwrap_or(0);
            entry[0].store(address as u32, Relaxed);
            entry[1].store((address >> 32) as u32, Relaxed);
            full &= address != 0;
        }
        (self.tables.at(start), full)
    }

    pub fn mix(
        &mut self,
        launcher: &mut Launcher,
        residual: Rows,
        x: Rows,
        scale: f32,
        shared: Shared,
    ) -> Result<()> {
        let routed @ Routed { layer, tokens, resident } =
            self.routed.take().expect("`route` comes first");
        assert!(x.count == tokens && residual.count == tokens);
        let shape = self.shapes[layer];
        launcher.start_experts(&shape, x, shared.down);
        if resident {
            self.uncollected.push(routed);
        } else {
            launcher.submit(tokens);
            launcher.queue.check()?;
            self.run_the_rest(launcher, layer, x)?;
        }
        launcher.combine(&shape, residual, scale, shared.gated);
        if tokens > FEW_TOKENS || launcher.queue.pending() >= RUN_LAUNCHES {
            launcher.submit(tokens);
        }
        launcher.queue.check()
    }

    /// Waits for the picks, and runs the experts that have not run.
    fn run_the_rest(&mut self, launcher: &mut Launcher, layer: usize, x: Rows) -> Result<()> {
        let shape = self.shapes[layer];
        self.collect_resident(&launcher.queue.stream)?;
        self.picks.collect(&launcher.queue.stream, layer, x.count * shape.per_token)?;
        self.picks.sort();
        self.hits.clear();
        self.missing.clear();
        for expert in
            (0..shape.experts as ExpertId).filter(|&expert| !self.picks.of(expert).is_empty())
        {
            let held = self.tiers.address(layer, expert).is_some();
            if held { &mut self.hits } else { &mut self.missing }.push(expert);
        }
        if !self.missing.is_empty() {
            self.tiers.request(layer, &self.hits, &self.missing, true);
            self.tiers.complete(layer, shape.experts, self.missing.len());
        }
        if x.count > FEW_TOKENS || !self.missing.is_empty() {
            launcher.set_order(&self.picks.order);
        }
        if x.count > FEW_TOKENS {
            self.run_wave(launcher, layer, x);
        }
        self.tiers.card.note(layer, &self.picks.experts, shape.per_token);
        while !self.missing.is_empty()
            && self.tiers.next_wave(
                &launcher.queue.stream,
                layer,
                &shape.offsets,
                &mut self.hits,
            )?
        {
            self.run_wave(launcher, layer, x);
        }
        Ok(())
    }

    /// Submits the work of `hits`, which are on the card or on their way.
    fn run_wave(&mut self, launcher: &mut Launcher, layer: usize, x: Rows) {
        let (shape, job_rows) = (&self.shapes[layer], Job::most_rows(x.count) as u32);
        let jobs = self.hits.iter().flat_map(|&expert| {
            let (slot, picks) =
                (self.tiers.address(layer, expert).expect("it has a slot"), self.picks.of(expert));
            let job = move |first| Job { slot, first, count: job_rows.min(picks.end - first) };
            picks.step_by(job_rows as usize).map(job)
        });
        let mut jobs = jobs.peekable();
        while jobs.peek().is_some() {
            self.jobs.clear();
            self.jobs.extend(jobs.by_ref().take(MOST_JOBS));
            launcher.run_jobs(shape, x, &self.jobs);
        }
        launcher.queue.submit();
    }

    /// The card must be idle.
    pub fn preload(&mut self, stream: &Stream, layer: usize, experts: &[ExpertId]) -> Result<()> {
        self.missing.clear();
        self.missing
            .extend(experts.iter().filter(|&&expert| self.tiers.address(layer, expert).is_none()));
        self.tiers.request(layer, &[], &self.missing, false);
        while self.tiers.next_wave(stream, layer, &self.shapes[layer].offsets, &mut self.hits)? {}
        Ok(())
    }
}
