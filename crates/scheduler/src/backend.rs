//! A model on a GPU: operations are fused, and become the launches of a [`Machine`].
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use spillway_ops::{
    Backend, DeviceError, Error, Fused, Fuser, MixtureId, Operation, Operations, Pattern, Result,
    Rows, SequenceId, Shares, StateId,
};
use spillway_store::{ExpertId, Files, Index};

use crate::{Caches, ExpertDevice, Scheduler};

/// Memory of a device that the host writes and reads.
pub enum Place {
    Scratch(Rows),
    State(SequenceId, StateId, Range<usize>),
}

/// A GPU back end's kernels and memory. Dropping it waits for the device.
pub trait Machine: ExpertDevice + Send + 'static {
    /// The patterns that it has kernels for.
    const FUSIONS: &[Pattern];

    /// Queues a group of operations. Those of passes and experts go through `scheduler`.
    fn launch(&mut self, fused: Fused, scheduler: &mut Scheduler) -> Result<()>;

    /// Divides the memory anew, with the device idle, and resizes the scheduler to match.
    fn reserve(&mut self, shares: Shares, scheduler: &mut Scheduler) -> Result<()>;

    fn write(&mut self, place: Place, bytes: &[u8]) -> Result<()>;

    /// Starts the work before a read of so many rows, or at least that of its resident layers.
    fn begin_read(&mut self, rows: usize) -> Result<()> {
        self.start(rows)
    }

    /// Waits for the work before it.
    fn read(&mut self, place: Place, bytes: &mut [u8]) -> Result<()>;
}

pub struct Loaded<M> {
    // First, so that the device is done before the scheduler's memory goes.
    machine: M,
    scheduler: Scheduler,
    fuser: Fuser,
    /// The last layer of this pass that has been routed.
    routed: Option<MixtureId>,
    /// Once the device has failed, nothing that it holds can be trusted.
    failure: Option<DeviceError>,
}

impl<M: Machine> Loaded<M> {
    /// `host_slots` is the size of a card's second cache.
    pub fn boxed(
        machine: M,
        (caches, files): (&Caches, &Arc<Files>),
        ceiling: Shares,
        host_slots: usize,
    ) -> Result<Box<dyn Backend>> {
        // SAFETY: the machine is dropped first, and waits for the device then.
        let scheduler = unsafe { Scheduler::new(caches, files, ceiling, host_slots) }?;
        Ok(Box::new(Self {
            machine,
            scheduler,
            fuser: Fuser::new(M::FUSIONS),
            routed: None,
            failure: None,
        }))
    }

    /// Launches the queued operations, and then does `work`. A failure of the device lasts.
    fn launch(&mut self, work: impl FnOnce(&mut M, &mut Scheduler) -> Result<()>) -> Result<()> {
        let Self { machine, scheduler, fuser, failure, .. } = self;
        let check = || failure.clone().map_or(Ok(()), |error| Err(Error::Device(error)));
        let launched = fuser.drain(|fused| check().and_then(|()| machine.launch(fused, scheduler)));
        let outcome = launched.and_then(|()| check()).and_then(|()| work(machine, scheduler));
        if let Err(Error::Device(error)) = &outcome {
            *failure = Some(error.clone());
        }
        outcome
    }

    /// The same for a transfer or a wait, which no waves may be overdue at.
    fn flush(&mut self, work: impl FnOnce(&mut M, &mut Scheduler) -> Result<()>) -> Result<()> {
        self.launch(|machine, scheduler| {
            scheduler.catch_up(machine);
            work(machine, scheduler)
        })
    }
}

impl<M: Machine> Operations for Loaded<M> {
    fn run(&mut self, operation: Operation) -> Result<()> {
        if let Operation::Prefetch { mixture, x: rows, .. }
        | Operation::Route { mixture, logits: rows } = operation
            && self.routed.take_if(|last| mixture.0 <= last.0).is_some()
        {
            // A loop goes round. The scheduler uses a layer's mail and table only once between two
            // waits, and may still be copying the experts of the layers that it has passed.
            self.flush(|machine, scheduler| {
                scheduler.report()?;
                machine.start(rows.count)?;
                scheduler.settle(machine)
            })?;
        }
        match operation {
            Operation::BeginPass { .. } => self.routed = None,
            Operation::Route { mixture, .. } => self.routed = Some(mixture),
            _ => {}
        }
        self.fuser.push(operation);
        if operation.involves_host() { self.launch(|_, _| Ok(())) } else { Ok(()) }
    }

    fn write(&mut self, rows: Rows, floats: &[f32]) {
        assert_eq!(floats.len(), rows.floats().len());
        _ = self.flush(|machine, _| machine.write(Place::Scratch(rows), cast_slice(floats)));
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        assert_eq!(floats.len(), rows.floats().len());
        self.flush(|machine, scheduler| {
            scheduler.report()?;
            machine.begin_read(rows.count)?;
            // While the device is still busy.
            scheduler.record_resident(machine)?;
            machine.read(Place::Scratch(rows), cast_slice_mut(floats))?;
            scheduler.settle(machine)
        })
    }
}

impl<M: Machine> Backend for Loaded<M> {
    fn reserve(&mut self, shares: Shares) -> Result<()> {
        self.check()?;
        self.flush(|machine, scheduler| machine.reserve(shares, scheduler))
    }

    fn save(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()> {
        self.flush(|machine, _| machine.read(Place::State(sequence, state, positions), bytes))
    }

    fn restore(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()> {
        self.flush(|machine, _| machine.write(Place::State(sequence, state, positions), bytes))
    }

    fn favors_shortlists(&self) -> bool {
        true
    }

    fn start(&mut self) {
        _ = self.flush(|machine, _| machine.start(1));
    }

    fn check(&mut self) -> Result<()> {
        self.flush(|machine, scheduler| scheduler.settle(machine))
    }

    fn preload(&mut self, mixture: MixtureId, experts: &[ExpertId]) -> Result<()> {
        self.flush(|machine, scheduler| scheduler.preload(machine, mixture.0, experts))
    }

    fn foresee(&mut self, mixture: MixtureId, experts: &[ExpertId]) {
        self.scheduler.foresee(mixture.0, experts);
    }

    fn second_index(&mut self) -> Option<&mut Index> {
        self.scheduler.second_index()
    }

    fn preload_second(&mut self, mixture: MixtureId, experts: &[ExpertId]) -> Result<()> {
        self.flush(|machine, scheduler| scheduler.preload_second(machine, mixture.0, experts))
    }

    fn index(&mut self) -> &mut Index {
        self.scheduler.index_mut()
    }

    fn disk_wait(&self) -> Duration {
        self.scheduler.disk_wait()
    }
}
