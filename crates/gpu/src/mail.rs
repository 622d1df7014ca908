//! The words in which routers leave their picks for the host.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicU32;

use spillway_ops::Result;
use spillway_store::Region;

use crate::banks::import;
use crate::context::Context;
use crate::driver::{BindGroup, Buffer};
use crate::stream::Stream;

/// Its owner waits for the device before it goes.
pub struct Mail {
    // Before the memory, which they are if the driver can import it.
    pub group: BindGroup,
    buffer: Buffer,
    memory: Region,
}

impl Mail {
    pub fn new(context: &Context, words: usize, may_import: bool) -> Result<Self> {
        let bytes = 4 * words.max(1);
        let memory = Region::new(bytes)?;
        // SAFETY: a region is aligned like a store's memory, and this one is dropped after the buffer.
        let imported = may_import.then(|| unsafe { import(context, memory.as_ptr(), bytes) }.ok());
        let buffer = imported.flatten().map_or_else(|| context.allocate(bytes), |it| Ok(it.0))?;
        Ok(Self { group: context.bind_state(&buffer, 0, bytes)?, buffer, memory })
    }

    pub fn words(&self) -> &[AtomicU32] {
        // SAFETY: the memory is ours, aligned and initialised, and atomics allow other writers.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / 4) }
    }

    pub fn download(&mut self, stream: &mut Stream, words: Range<usize>) -> Result<()> {
        stream.download(
            &self.buffer,
            4 * words.start,
            &mut self.memory[4 * words.start..4 * words.end],
        )
    }
}
