//! A loaded model. Operations are fused and become launches.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use spillway_ops::{
    Backend, Fuser, Manifest, MixtureId, Operation, Operations, Pattern, Result, Rows, SequenceId,
    Shares, StateId,
};
use spillway_scheduler::Scheduler;
use spillway_store::{ExpertId, Files, Index};
use wgpu::Buffer;

use crate::footprint::Footprint;
use crate::kernels::product::FEW_TOKENS;
use crate::machine::Machine;
use crate::stream::Stream;

const FUSIONS: &[Pattern] = &[
    Pattern::NormAndProducts,
    Pattern::ProductAndSum,
    Pattern::ProductAndGatedSum,
    Pattern::ProductBeforeRoute { most_tokens: FEW_TOKENS },
    Pattern::RouteAndSwiglu,
];

pub struct Loaded {
    // First, so that the device is done before the scheduler's memory goes.
    machine: Machine,
    scheduler: Scheduler,
    fuser: Fuser,
    /// What went wrong in this pass, in a call that could not say so.
    failure: Result<()>,
}

impl Loaded {
    pub fn new(
        stream: Stream,
        footprint: Footprint,
        manifest: &Manifest,
        files: &Arc<Files>,
        (ceiling, host_slots): (Shares, usize),
        progress: &mut dyn FnMut(usize),
    ) -> Result<Self> {
        let host_slots = if footprint.hardware.imports { ceiling.slots } else { host_slots };
        // SAFETY: the machine is dropped first, and waits for the device then.
        let scheduler = unsafe {
            Scheduler::new(
                &footprint.caches,
                footprint.mailboxes,
                files,
                ceiling.tokens,
                host_slots,
            )
        }?;
        let machine = Machine::load(stream, footprint, manifest, files, ceiling, progress)?;
        Ok(Self { machine, scheduler, fuser: Fuser::new(FUSIONS), failure: Ok(()) })
    }

    /// Turns the queued operations into launches. Nothing can join them after this.
    fn lower(&mut self) -> Result<()> {
        let Self { machine, scheduler, fuser, .. } = self;
        fuser.drain(|fused| {
            let (mut launcher, _) = machine.launcher();
            match fused.main() {
                Operation::BeginPass { tokens } => scheduler.begin_pass(machine, tokens)?,
                Operation::EndPass => scheduler.end_pass(machine)?,
                Operation::RmsNorm { .. } | Operation::Project { .. } => {
                    launcher.products(&fused.products());
                }
                Operation::Product { out, x, weights } => launcher.scratch_product(out, x, weights),
                Operation::Add { x, y, factor } => launcher.add(x, y, factor),
                Operation::Swiglu { gate, up } => launcher.swiglu(gate, up),
                Operation::Rowwise(x, rowwise) => launcher.rowwise(x, rowwise),
                Operation::Select(out, selection) => launcher.select(out, &selection),
                Operation::Attend(out, attention) => launcher.attend(out, &attention),
                Operation::GatedDelta(out, delta) => launcher.gated_delta(out, &delta),
                Operation::Convolve(out, convolution) => launcher.convolve(out, &convolution),
                Operation::Prefetch { mixture, x, norm, router } => {
                    scheduler.expect(mixture.0, x, norm, router);
                }
                Operation::Route { mixture, logits } => {
                    machine.route(scheduler, (mixture.0, logits), fused.swiglu());
                }
                Operation::Mix { residual, x, scale } => {
                    machine.mix(scheduler, (residual, x, scale))?
                }
            }
            Ok(())
        })
    }

    /// The same before a transfer or a wait.
    fn flush(&mut self) {
        let outcome = self.lower().and_then(|()| self.scheduler.catch_up(&mut self.machine));
        self.failure = self.take_failure().and(outcome);
    }

    fn take_failure(&mut self) -> Result<()> {
        std::mem::replace(&mut self.failure, Ok(()))
    }

    /// The buffer of the activations, and where `rows` start in it, once all that came before is launched.
    fn locate(&mut self, rows: Rows, floats: usize) -> (Buffer, usize) {
        assert_eq!(floats, rows.floats().len());
        self.flush();
        let arena = self.machine.launcher().0.arena;
        (arena.buffer.clone(), arena.byte_offset(rows))
    }
}

impl Operations for Loaded {
    fn run(&mut self, operation: Operation) -> Result<()> {
        self.fuser.push(operation);
        match operation {
            Operation::BeginPass { .. } => {
                self.failure = Ok(());
                self.lower()
            }
            _ if operation.involves_host() => self.take_failure().and(self.lower()),
            _ => Ok(()),
        }
    }

    fn write(&mut self, rows: Rows, floats: &[f32]) {
        let (buffer, offset) = self.locate(rows, floats.len());
        self.machine.stream.upload(&buffer, offset, bytemuck::cast_slice(floats));
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        let (buffer, offset) = self.locate(rows, floats.len());
        self.take_failure()?;
        self.machine.stream.download(&buffer, offset, bytemuck::cast_slice_mut(floats))?;
        self.scheduler.settle(&mut self.machine)
    }
}

impl Backend for Loaded {
    fn reserve(&mut self, shares: Shares) -> Result<()> {
        if self.machine.arena.as_ref().is_some_and(|arena| arena.shares == shares) {
            return self.machine.stream.check();
        }
        self.flush();
        // SAFETY: the machine is dropped first, and nothing else here resizes the scheduler.
        unsafe { self.machine.reserve(&mut self.scheduler, shares) }
    }

    fn save(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()> {
        assert_eq!(bytes.len(), self.machine.states.shape(state).bytes(positions.len()));
        self.flush();
        let (buffer, offset) = self.machine.states.locate(sequence, state, positions);
        self.machine.stream.download(buffer, offset, bytes)
    }

    fn restore(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()> {
        assert_eq!(bytes.len(), self.machine.states.shape(state).bytes(positions.len()));
        self.flush();
        let (buffer, offset) = self.machine.states.locate(sequence, state, positions);
        self.machine.stream.upload(buffer, offset, bytes);
        self.machine.stream.check()
    }

    fn start(&mut self) {
        self.flush();
        self.machine.stream.submit();
    }

    fn check(&mut self) -> Result<()> {
        self.flush();
        self.scheduler.settle(&mut self.machine)
    }

    fn preload(&mut self, mixture: MixtureId, experts: &[ExpertId]) -> Result<()> {
        self.flush();
        self.scheduler.preload(&mut self.machine, mixture.0, experts)
    }

    fn index(&mut self) -> &mut Index {
        self.scheduler.index_mut()
    }

    fn disk_wait(&self) -> Duration {
        self.scheduler.disk_wait() + self.machine.experts.clock.waited
    }
}
