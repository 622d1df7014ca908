//! The card's queues of work, and marks in them.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use spillway_ops::Result;

use super::{Address, Card};

/// Work that runs in order. Dropping it waits for that work.
pub struct Stream {
    pub card: Arc<Card>,
    pub(super) handle: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes to a local.
        card.call(|| unsafe { sys::cuStreamCreate(&mut handle, flags) })?;
        Ok(Self { card: card.clone(), handle })
    }

    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.card.call(|| unsafe { sys::cuStreamSynchronize(self.handle) })
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        is_ready(&self.card, || unsafe { sys::cuStreamQuery(self.handle) })
    }

    /// Starts a copy to the card.
    ///
    /// # Safety
    /// `bytes` must stay as they are until it has ended.
    pub unsafe fn start_copy(&self, to: Address, bytes: &[u8]) -> Result<()> {
        let from = bytes.as_ptr().cast();
        // SAFETY: by the promise of the caller.
        self.card.call(|| unsafe { sys::cuMemcpyHtoDAsync_v2(to, from, bytes.len(), self.handle) })
    }

    pub fn copy(&self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the borrow outlasts the wait.
        unsafe { self.start_copy(to, bytes) }.and(self.finish())
    }

    /// Moves `event` to after the work so far.
    pub fn mark(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        self.card.call(|| unsafe { sys::cuEventRecord(event.handle, self.handle) })
    }

    /// Holds later work back until the place where `event` is now.
    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        self.card.call(|| unsafe { sys::cuStreamWaitEvent(self.handle, event.handle, 0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.finish();
        // SAFETY: nothing uses the handle again.
        let _ = self.card.call(|| unsafe { sys::cuStreamDestroy_v2(self.handle) });
    }
}

/// A place in a stream.
pub struct Event {
    card: Arc<Card>,
    handle: sys::CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}

impl Event {
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: it writes to a local.
        card.call(|| unsafe { sys::cuEventCreate(&mut handle, flags) })?;
        Ok(Self { card: card.clone(), handle })
    }

    /// Whether the work before it has ended. True if it was never marked.
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        is_ready(&self.card, || unsafe { sys::cuEventQuery(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again.
        let _ = self.card.call(|| unsafe { sys::cuEventDestroy_v2(self.handle) });
    }
}

fn is_ready(card: &Card, ask: impl FnOnce() -> CUresult) -> Result<bool> {
    let mut ready = true;
    card.call(|| match ask() {
        CUresult::CUDA_ERROR_NOT_READY => {
            ready = false;
            CUresult::CUDA_SUCCESS
        }
        result => result,
    })?;
    Ok(ready)
}
