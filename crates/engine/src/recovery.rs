//! Going on after a device has lost work. That work may have carried any conversation's state, or
//! any expert, and the device itself may be gone. So nothing of it is kept: the model is loaded again.

use std::ops::Range;
use std::sync::Arc;

use spillway_ops::{
    Backend, MixtureId, Operation, Operations, Remedy, Rows, SequenceId, Shares, StateId,
};
use spillway_store::{ExpertId, Files, Index};

use crate::arena::Arena;
use crate::device::FindDevice;
use crate::{Error, ErrorKind, Result};

/// What it takes to load the model as it was loaded first.
pub struct Recovery {
    pub find: FindDevice,
    pub numerics: String,
    pub host_slots: usize,
}

impl Recovery {
    /// Replaces a back end that has failed. If that fails too, the one that is left gives only errors.
    pub fn reload(
        &self,
        backend: &mut Box<dyn Backend>,
        arena: &Arena,
        files: &Arc<Files>,
    ) -> Result<()> {
        let manifest = arena.model.network().manifest();
        let mut index = Index::without_slots(manifest.layout());
        index.take_over(backend.index());
        // The budget has no room for both.
        *backend = Box::new(Unloaded(index));

        let mut device = (self.find)()?;
        if device.numerics() != self.numerics {
            let message = format!(
                "the GPU failed, and what is there now ({}) would give other results. Start again.",
                device.description()
            );
            return Err(Error::new(ErrorKind::Device, message));
        }
        device.set_host_slots(self.host_slots);
        let mut loaded = device.load(manifest, files.clone(), arena.ceiling(), &mut |_| {})?;
        loaded.index().take_over(backend.index());
        *backend = loaded;
        Ok(())
    }
}

/// Stands in for a back end until it has been loaded again, and keeps its index's totals.
struct Unloaded(Index);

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
        let remedies = [Remedy::Advice("try again"), Remedy::Backend("cpu")];
        Err(spillway_ops::Error::device("the GPU failed, and the model is not loaded.", remedies))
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

    fn index(&mut self) -> &mut Index {
        &mut self.0
    }
}
