//! Reads that run while their caller computes.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::lanes::Lanes;
use crate::layout::Read;
use crate::{Files, Result};

/// A read, its destination, and the caller's number for it.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub read: Read,
    pub destination: *mut u8,
    pub ticket: usize,
}

// SAFETY: whoever submits a request gives up its destination until it completes.
unsafe impl Send for Request {}

impl Request {
    /// Does the read on this thread.
    ///
    /// # Safety
    /// The request must have been submitted, and not yet reported as complete.
    pub unsafe fn perform(&self, files: &Files) -> Result<()> {
        // SAFETY: `ReadQueue::submit` was promised these bytes for as long as the request is open.
        let buffer =
            unsafe { std::slice::from_raw_parts_mut(self.destination, self.read.padded_bytes()) };
        files.read_aligned(self.read.file, self.read.offset, buffer, self.read.needed)
    }
}

/// A request's ticket and outcome.
pub(crate) type Completion = (usize, Result<()>);

/// Dropping a queue waits for the reads that have started.
pub(crate) trait ReadQueue: Send {
    /// # Safety
    /// Each destination must be aligned, writable for the read's padded length, and left alone
    /// until its completion has been collected or the queue has been dropped.
    unsafe fn submit(&mut self, requests: &[Request]);

    /// Appends what has completed. With `wait`, which needs an open request, at least one.
    fn collect(&mut self, wait: bool, completions: &mut Vec<Completion>);
}

/// The best queue for these files, for up to `depth` open requests.
pub(crate) fn open(files: &Arc<Files>, depth: usize) -> Result<Box<dyn ReadQueue>> {
    #[cfg(target_os = "linux")]
    if files.access() != crate::Access::Buffered
        && let Some(queue) = crate::aio::Queue::new(files.clone(), depth)
    {
        return Ok(Box::new(queue));
    }
    Ok(Box::new(Lanes::new(files, depth)?))
}
