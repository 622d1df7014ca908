//! Going on after a device has lost work. That work may have carried any conversation's state, or
//! any expert, and the device itself may be gone. So nothing of it is kept: the model is loaded again.

use std::ops::Range;

use spillway_ops::{
    Backend, Device, MixtureId, Operation, Operations, Rows, SequenceId, Shares, StateId,
};
use spillway_store::{ExpertId, Landing, Store};

use crate::{Error, ErrorKind, Result, Session};

/// Opens the device that a plan was made for.
pub type FindDevice = Box<dyn Fn() -> Result<Box<dyn Device>> + Send>;

/// What it takes to load the model as it was loaded first.
pub struct Recovery {
    pub find: FindDevice,
    pub numerics: String,
    pub host_slots: usize,
}

impl Session {
    /// Loads the model again if its device has failed, unless a request is still using it. The
    /// checkpoints on the disk stay, since a failed device gives nothing to save.
    pub(crate) fn recover(&mut self) -> Result<()> {
        let (runner, recovery) = (&mut self.conversations.runner, &self.recovery);
        let is_in_use = runner.sequences.iter().any(|sequence| !sequence.is_idle());
        if is_in_use || runner.backend.check().is_ok() {
            return Ok(());
        }
        runner.sequences.iter_mut().for_each(|sequence| sequence.truncate(0));
        runner.shares = Shares::default();
        let manifest = runner.arena.model.network().manifest();
        let landing = Landing::Staged { buffers: 0 };
        let mut store = Store::new(runner.files.clone(), manifest.layout(), 0, landing)?;
        store.take_over(runner.backend.store());
        // The budget has no room for both.
        runner.backend = Box::new(Unloaded(store));

        let mut device = (recovery.find)()?;
        if device.numerics() != recovery.numerics {
            let message = format!(
                "the GPU failed, and what is there now ({}) would give other results. Start again.",
                device.description()
            );
            return Err(Error::new(ErrorKind::Device, message));
        }
        device.set_host_slots(recovery.host_slots);
        let (files, ceiling) = (runner.files.clone(), runner.arena.ceiling());
        let mut backend = device.load(manifest, files, ceiling, &mut |_| {})?;
        backend.store().take_over(runner.backend.store());
        runner.backend = backend;
        Ok(())
    }
}

/// Stands in for a back end until it has been loaded again, and keeps its store's totals.
struct Unloaded(Store);

type Outcome = spillway_ops::Result<()>;

impl Operations for Unloaded {
    fn run(&mut self, _: Operation) -> Outcome {
        self.check()
    }

    fn write(&mut self, _: Rows, _: &[f32]) {}

    fn read(&mut self, _: Rows, _: &mut [f32]) -> Outcome {
        self.check()
    }
}

impl Backend for Unloaded {
    fn check(&mut self) -> Outcome {
        let message =
            "the GPU failed, and the model is not loaded. Try again, or use --backend cpu.";
        Err(spillway_ops::Error::Device(message.into()))
    }

    fn reserve(&mut self, _: Shares) -> Outcome {
        self.check()
    }

    fn save(&mut self, _: SequenceId, _: StateId, _: Range<usize>, _: &mut [u8]) -> Outcome {
        self.check()
    }

    fn restore(&mut self, _: SequenceId, _: StateId, _: Range<usize>, _: &[u8]) -> Outcome {
        self.check()
    }

    fn preload(&mut self, _: MixtureId, _: &[ExpertId]) -> Outcome {
        self.check()
    }

    fn store(&mut self) -> &mut Store {
        &mut self.0
    }
}
