//! A loaded model. Operations are fused and become launches, and a decode's launches graphs.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use spillway_ops::{
    Backend, Error, Fuser, Manifest, MixtureId, Operation, Operations, Pattern, Result, Rows,
    SequenceId, Shares, StateId,
};
use spillway_scheduler::Scheduler;
use spillway_store::{ExpertId, Files, Index};

use crate::driver::Card;
use crate::footprint::Footprint;
use crate::kernels::elementwise::Strided;
use crate::kernels::{FEW_TOKENS, Launcher};

const FUSIONS: &[Pattern] = &[
    Pattern::NormAndProducts,
    Pattern::ProductAndSum,
    Pattern::ProductBeforeRoute { most_tokens: FEW_TOKENS },
    Pattern::RouteAndSwiglu,
    Pattern::SharedExpertInMix { most_tokens: FEW_TOKENS },
    Pattern::TokenMixerBatch { most_tokens: FEW_TOKENS },
];

pub struct Loaded {
    // First, so that the card is done before the scheduler's memory goes.
    launcher: Launcher,
    scheduler: Scheduler,
    fuser: Fuser,
    footprint: Footprint,
}

impl Loaded {
    pub fn new(
        card: &Arc<Card>,
        manifest: &Manifest,
        files: Arc<Files>,
        ceiling: Shares,
        host_slots: usize,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Self> {
        let footprint = Footprint::new(manifest)?;
        // SAFETY: the launcher is dropped first, and waits for the card then.
        #[allow(unsafe_code)]
        let scheduler = unsafe {
            Scheduler::new(
                &footprint.caches,
                footprint.mailboxes,
                &files,
                ceiling.tokens,
                host_slots,
            )
        }?;
        Ok(Self {
            launcher: Launcher::new(card, manifest, &footprint, &files, ceiling, progress)?,
            scheduler,
            fuser: Fuser::new(FUSIONS),
            footprint,
        })
    }

    /// Turns the queued operations into launches. Nothing can join them after this.
    fn lower(&mut self) -> Result<()> {
        let Self { launcher, scheduler, fuser, .. } = self;
        fuser.drain(|fused| {
            match fused.main() {
                Operation::BeginPass { tokens } => scheduler.begin_pass(launcher, tokens)?,
                Operation::EndPass => scheduler.end_pass(launcher)?,
                Operation::RmsNorm { .. } | Operation::Project { .. } => {
                    launcher.products(&fused.products());
                }
                Operation::Product { out, x, weights } => launcher.scratch_product(out, x, weights),
                Operation::Add { x, y, factor } => launcher.add(x, y, factor),
                Operation::Swiglu { gate, up } => launcher.swiglu(gate, up),
                Operation::Rowwise(x, rowwise) => launcher.rowwise(x, rowwise),
                Operation::Select(out, selection) => launcher.select(out, &selection),
                Operation::Attend(out, attention) => launcher.attend(out, &attention, fused),
                Operation::GatedDelta(out, delta) => launcher.gated_delta(out, &delta, fused),
                Operation::Convolve(out, convolution) => launcher.convolve(out, &convolution),
                Operation::Prefetch { mixture, x, norm, router } => {
                    scheduler.expect(mixture.0, x, norm, router);
                }
                Operation::Route { mixture, logits } => {
                    launcher.route(scheduler, (mixture.0, logits), fused.swiglu());
                }
                Operation::Mix { residual, x, scale } => {
                    launcher.mix(scheduler, (residual, x, scale), fused.shared_expert())?;
                }
            }
            Ok(())
        })
    }

    /// The same between operations, when only the card can fail. A later call reports that.
    fn flush(&mut self) {
        let lowered = self.lower();
        self.launcher.queue.note(lowered);
    }

    /// Makes a failure of the card last.
    fn guarded(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.launcher.queue.check()?;
        match work(self) {
            failure @ Err(Error::Device(_)) => self.launcher.queue.note(failure),
            other => other?,
        }
        self.launcher.queue.check()
    }

    fn settle(&mut self) -> Result<()> {
        self.flush();
        self.scheduler.settle(&mut self.launcher)
    }
}

impl Operations for Loaded {
    fn run(&mut self, operation: Operation) -> Result<()> {
        if !operation.involves_host() {
            self.fuser.push(operation);
            return Ok(());
        }
        self.guarded(|this| {
            this.fuser.push(operation);
            this.lower()
        })
    }

    fn write(&mut self, rows: Rows, floats: &[f32]) {
        assert_eq!(floats.len(), rows.floats().len());
        self.flush();
        let to = self.launcher.floats(rows);
        self.launcher.queue.upload(to, cast_slice(floats));
        // The card copies a long chunk's embeddings while the host reads the next ones.
        if rows.count > FEW_TOKENS {
            self.launcher.queue.submit();
        }
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        self.guarded(|this| {
            assert_eq!(floats.len(), rows.floats().len());
            this.flush();
            this.launcher.submit(rows.count);
            this.launcher.queue.check()?;
            // While the card is still busy.
            this.scheduler.record_resident(&mut this.launcher)?;
            let from = Strided::packed(this.launcher.floats(rows));
            this.launcher.queue.download(from, cast_slice_mut(floats))?;
            this.settle()
        })
    }
}

impl Backend for Loaded {
    fn reserve(&mut self, shares: Shares) -> Result<()> {
        self.guarded(|this| {
            this.settle()?;
            this.scheduler.resize(shares.slots);
            this.launcher.reserve(&this.footprint, shares)
        })
    }

    fn save(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()> {
        self.flush();
        let from = self.launcher.states.locate(sequence, state, positions, bytes.len());
        self.launcher.queue.download(from, bytes)
    }

    fn restore(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()> {
        self.flush();
        let to = self.launcher.states.locate(sequence, state, positions, bytes.len());
        self.launcher.queue.upload_rows(to, bytes);
        self.launcher.queue.finish()
    }

    fn start(&mut self) {
        self.flush();
        self.launcher.queue.submit_recurring();
    }

    fn check(&mut self) -> Result<()> {
        self.guarded(Self::settle)
    }

    fn preload(&mut self, mixture: MixtureId, experts: &[ExpertId]) -> Result<()> {
        self.guarded(|this| {
            this.flush();
            this.scheduler.preload(&mut this.launcher, mixture.0, experts)
        })
    }

    fn index(&mut self) -> &mut Index {
        self.scheduler.index_mut()
    }

    fn disk_wait(&self) -> Duration {
        self.scheduler.disk_wait()
    }
}
