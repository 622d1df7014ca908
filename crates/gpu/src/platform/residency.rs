//! Keeps Metal's buffers wired between tokens and between requests.
//!
//! macOS unwires a process's buffers after about a second without work, and wiring a model again
//! takes a quarter of one. From macOS 15 on, a residency set prevents that for as long as it is asked to.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_metal::{
    MTLAllocation, MTLCommandQueue, MTLDevice, MTLResidencySet, MTLResidencySetDescriptor,
};
use wgpu::hal::{DynBuffer, DynOpenDevice, metal};

const INTERVAL: Duration = Duration::from_millis(250);
/// After three idle minutes the system may have the memory back.
const IDLE_INTERVALS: u32 = 720;

type Set = ProtocolObject<dyn MTLResidencySet>;

struct Shared {
    set: Mutex<Retained<Set>>,
    intervals_left: AtomicU32,
}

// SAFETY: a set may be used from any thread, by one at a time, which the lock sees to.
unsafe impl Send for Shared {}
// SAFETY: the same.
unsafe impl Sync for Shared {}

impl Shared {
    fn with_set(&self, work: impl FnOnce(&Set)) {
        autoreleasepool(|_| work(&self.set.lock().unwrap_or_else(PoisonError::into_inner)));
    }
}

/// Does nothing on a system that has no such sets.
pub struct Residency(Option<Arc<Shared>>);

impl Residency {
    pub fn new(opened: &DynOpenDevice) -> Self {
        Self(objc2::available!(macos = 15.0).then(|| start(opened)).flatten())
    }

    pub fn add(&self, buffer: &dyn DynBuffer) {
        self.change(buffer, |set, buffer| set.addAllocation(buffer));
    }

    /// The set would keep the buffer's memory.
    pub fn remove(&self, buffer: &dyn DynBuffer) {
        self.change(buffer, |set, buffer| set.removeAllocation(buffer));
    }

    pub fn note_use(&self) {
        self.0.iter().for_each(|shared| shared.intervals_left.store(IDLE_INTERVALS, Relaxed));
    }

    fn change(
        &self,
        buffer: &dyn DynBuffer,
        change: impl FnOnce(&Set, &ProtocolObject<dyn MTLAllocation>),
    ) {
        let buffer = buffer.as_any().downcast_ref::<metal::Buffer>();
        if let Some((shared, buffer)) = self.0.as_ref().zip(buffer) {
            shared.with_set(|set| {
                change(set, ProtocolObject::from_ref(buffer.raw_handle()));
                set.commit();
            });
        }
    }
}

fn start(opened: &DynOpenDevice) -> Option<Arc<Shared>> {
    let device = (*opened.device).as_any().downcast_ref::<metal::Device>()?.raw_device();
    let queue = (*opened.queue).as_any().downcast_ref::<metal::Queue>()?.as_raw();
    let set = device.newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new()).ok()?;
    queue.addResidencySet(&set);
    let shared = Arc::new(Shared { set: Mutex::new(set), intervals_left: AtomicU32::new(0) });
    let weak = Arc::downgrade(&shared);
    // Without the thread, the set still keeps the buffers wired while there is work.
    _ = std::thread::Builder::new().name("residency".into()).spawn(move || keep_asking(&weak));
    Some(shared)
}

/// Ends with the device.
fn keep_asking(shared: &Weak<Shared>) {
    loop {
        std::thread::sleep(INTERVAL);
        let Some(shared) = shared.upgrade() else { return };
        match shared.intervals_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) {
            Ok(1) => shared.with_set(|set| set.endResidency()),
            Ok(_) => shared.with_set(|set| set.requestResidency()),
            Err(_) => {}
        }
    }
}
