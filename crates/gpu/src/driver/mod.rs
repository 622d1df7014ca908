//! The device, through wgpu's hardware layer.
//!
//! wgpu's safe layer validates every launch, puts a barrier between any two, and makes three or four
//! command buffers of a submission. A token is hundreds of short launches, so that took longer than
//! they do. Here a command holds whatever it uses until it has run, and the queue places the barriers.
#![allow(unsafe_code)]

mod buffers;
mod pipelines;
mod queue;

use std::fmt::Display;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use spillway_ops::{Error, Remedy, Result};
use wgpu::hal::{DynDevice, DynOpenDevice, DynQueue};

pub use buffers::{Buffer, Mapped};
pub use pipelines::{ARGUMENT_BYTES, BindGroup, Layouts, Pipeline};
pub use queue::{Batch, Command, Dispatch, Queue, Serial};

use crate::platform::Residency;

/// The first thing that went wrong on the device. Nothing runs after it.
#[derive(Default)]
pub struct Fault(OnceLock<String>);

impl Fault {
    pub fn set(&self, cause: impl Display) {
        self.0.get_or_init(|| cause.to_string().split_whitespace().collect::<Vec<_>>().join(" "));
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |cause| Err(failure(cause)))
    }

    /// Makes a failure of the driver last.
    pub fn note<T>(&self, outcome: Result<T, impl Display>) -> Result<T> {
        outcome.map_err(|cause| {
            self.set(cause);
            self.check().expect_err("it was just set")
        })
    }
}

fn failure(cause: &str) -> Error {
    Error::device(
        format!("the GPU failed: {cause}."),
        [Remedy::Advice("try again with a smaller budget"), Remedy::Backend("cpu")],
    )
}

/// An open device. Everything that is made on it keeps it open.
pub struct Driver {
    // In the order in which they must go.
    residency: Residency,
    pub queue: Box<dyn DynQueue>,
    pub device: Box<dyn DynDevice>,
    pub fault: Fault,
}

impl Driver {
    pub fn new(opened: DynOpenDevice) -> Arc<Self> {
        let residency = Residency::new(&opened);
        let DynOpenDevice { device, queue } = opened;
        Arc::new(Self { residency, queue, device, fault: Fault::default() })
    }
}

type Destroy<T> = unsafe fn(&(dyn DynDevice + 'static), Box<T>);

/// One of a device's objects, which is destroyed with this.
struct Owned<T: ?Sized> {
    raw: Option<Box<T>>,
    destroy: Destroy<T>,
    driver: Arc<Driver>,
}

impl<T: ?Sized> Owned<T> {
    fn new(driver: &Arc<Driver>, raw: Box<T>, destroy: Destroy<T>) -> Self {
        Self { raw: Some(raw), destroy, driver: driver.clone() }
    }
}

impl<T: ?Sized> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.raw.as_ref().expect("it has not been dropped")
    }
}

impl<T: ?Sized> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Some(raw) = self.raw.take() {
            // SAFETY: the object is this device's, and no command that has yet to end holds it.
            unsafe { (self.destroy)(&*self.driver.device, raw) };
        }
    }
}
