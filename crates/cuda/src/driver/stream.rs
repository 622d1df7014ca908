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
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.finish();
        // SAFETY: nothing uses the handle again.
        let _ = self.card.call(|| unsafe { sys::cuStreamDestroy_v2(self.handle) });
    }
}

/// A wave, the one before it, and two batches of prefetches.
const EVENTS: usize = 4;

/// Places in one stream, numbered from one. An old number stands for a later place, since only the
/// last few have events of their own.
pub struct Marks {
    card: Arc<Card>,
    events: Vec<sys::CUevent>,
    last: u64,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Marks {}

impl Marks {
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        let mut marks = Self { card: card.clone(), events: Vec::new(), last: 0 };
        let (mut event, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        while marks.events.len() < EVENTS {
            // SAFETY: it writes to a local.
            card.call(|| unsafe { sys::cuEventCreate(&mut event, flags) })?;
            marks.events.push(event);
        }
        Ok(marks)
    }

    /// Marks the place after the work so far.
    pub fn add(&mut self, stream: &Stream) -> Result<u64> {
        self.last += 1;
        // SAFETY: both are alive.
        self.card.call(|| unsafe { sys::cuEventRecord(self.event(self.last), stream.handle) })?;
        Ok(self.last)
    }

    /// Holds another stream's later work back until a mark.
    pub fn hold(&self, other: &Stream, mark: u64) -> Result<()> {
        // SAFETY: both are alive.
        let follow = || unsafe { sys::cuStreamWaitEvent(other.handle, self.event(mark), 0) };
        if mark == 0 { Ok(()) } else { self.card.call(follow) }
    }

    pub fn has_passed(&self, mark: u64) -> Result<bool> {
        // SAFETY: the event is alive.
        Ok(mark == 0 || is_ready(&self.card, || unsafe { sys::cuEventQuery(self.event(mark)) })?)
    }

    fn event(&self, mark: u64) -> sys::CUevent {
        self.events[mark as usize % EVENTS]
    }
}

impl Drop for Marks {
    fn drop(&mut self) {
        for &event in &self.events {
            // SAFETY: nothing uses the handle again.
            let _ = self.card.call(|| unsafe { sys::cuEventDestroy_v2(event) });
        }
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
