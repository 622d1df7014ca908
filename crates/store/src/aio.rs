//! Linux's asynchronous direct reads.
//!
//! The computing thread submits them itself, so a read never waits for a lane to win a core from
//! a spinning worker. Unlike io_uring, this interface is allowed in containers by default.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use libc::{c_long, c_ulong};

use crate::file_set::SPILL_BYTES;
use crate::queue::{Completion, ReadQueue, Request};
use crate::{Access, Files};

/// `struct iocb` of `linux/aio_abi.h`, little-endian. Opcode zero is a positioned read.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct ControlBlock {
    data: u64,
    key: u32,
    read_flags: u32,
    opcode: u16,
    priority: i16,
    descriptor: u32,
    buffer: u64,
    bytes: u64,
    offset: i64,
    reserved: u64,
    flags: u32,
    event_descriptor: u32,
}

/// `struct io_event`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Event {
    data: u64,
    block: u64,
    result: i64,
    secondary: i64,
}

/// Requests or events in one system call.
const BATCH: usize = 64;

/// The most page cache that a batch may fill, if its reads turn out not to be direct.
const BATCH_CACHED_BYTES: usize = 8 << 20;

pub(crate) struct Queue {
    context: c_ulong,
    files: Arc<Files>,
    /// The requests that the kernel has, by the number that it hands back.
    open: Vec<Option<Request>>,
    unused: Vec<usize>,
    /// Requests that the kernel would not take, done on the spot.
    finished: Vec<Completion>,
}

impl Queue {
    /// `None` where the kernel lacks or forbids the interface.
    pub fn new(files: Arc<Files>, depth: usize) -> Option<Self> {
        let mut context: c_ulong = 0;
        // SAFETY: the kernel writes one context id through the pointer.
        let status =
            unsafe { libc::syscall(libc::SYS_io_setup, depth as c_long, &raw mut context) };
        (status == 0).then(|| Self {
            context,
            files,
            open: vec![None; depth],
            unused: (0..depth).collect(),
            finished: Vec::with_capacity(depth),
        })
    }

    fn close(&mut self, number: u64) -> Request {
        self.unused.push(number as usize);
        self.open[number as usize].take().expect("the kernel reports a request once")
    }

    /// How many of `requests` go into the next system call.
    fn batch_length(&self, requests: &[Request]) -> usize {
        let mut cached_bytes = 0;
        let fits = |Request { read, .. }: &&Request| {
            if self.files.handle(read.file).access != Access::Direct {
                cached_bytes += read.padded_bytes() + 2 * SPILL_BYTES;
            }
            cached_bytes <= BATCH_CACHED_BYTES
        };
        requests.iter().take(BATCH).take_while(fits).count().max(1)
    }

    fn block(&mut self, request: &Request) -> ControlBlock {
        let number = self.unused.pop().expect("the store keeps within the queue's depth");
        self.open[number] = Some(*request);
        ControlBlock {
            data: number as u64,
            descriptor: self.files.handle(request.read.file).file.as_raw_fd() as u32,
            buffer: request.destination.expose_provenance() as u64,
            bytes: request.read.padded_bytes() as u64,
            offset: request.read.offset as i64,
            ..ControlBlock::default()
        }
    }
}

impl ReadQueue for Queue {
    unsafe fn submit(&mut self, mut requests: &[Request]) {
        while let Some(batch) = requests.split_off(..self.batch_length(requests)) {
            let mut blocks = [ControlBlock::default(); BATCH];
            for (block, request) in blocks.iter_mut().zip(batch) {
                *block = self.block(request);
            }
            let pointers = blocks.each_mut().map(std::ptr::from_mut);
            // SAFETY: the kernel copies the blocks before it returns, and the caller lends the
            // destinations until the requests complete.
            let taken = unsafe {
                libc::syscall(libc::SYS_io_submit, self.context, batch.len(), pointers.as_ptr())
            };
            // A read that goes through the page cache is over when the call returns.
            for Request { read, .. } in batch {
                self.files.handle(read.file).drop_pages(read.offset, read.padded_bytes());
            }
            for block in &blocks[taken.max(0) as usize..batch.len()] {
                let request = self.close(block.data);
                // SAFETY: the request is open, and the kernel does not have it.
                self.finished.push((request.ticket, unsafe { request.perform(&self.files) }));
            }
        }
    }

    fn collect(&mut self, wait: bool, completions: &mut Vec<Completion>) {
        let at_least = c_long::from(wait && self.finished.is_empty());
        completions.append(&mut self.finished);
        let mut events = [Event::default(); BATCH];
        let count = loop {
            let forever = std::ptr::null::<libc::timespec>();
            let (context, room) = (self.context, events.as_mut_ptr());
            // SAFETY: the kernel writes at most `BATCH` events.
            let count = unsafe {
                libc::syscall(libc::SYS_io_getevents, context, at_least, BATCH, room, forever)
            };
            if let Ok(count) = usize::try_from(count) {
                break count;
            }
            let cause = io::Error::last_os_error();
            // Its other errors all mean a bad argument.
            assert!(cause.kind() == io::ErrorKind::Interrupted, "io_getevents: {cause}");
        };
        for event in &events[..count] {
            let request = self.close(event.data);
            let result = if event.result >= request.read.needed as i64 {
                self.files.count(event.result as usize);
                Ok(())
            } else {
                // SAFETY: the kernel is done with the request, and it has not been reported.
                // Doing a short or failed read again either completes it or names the fault.
                unsafe { request.perform(&self.files) }
            };
            completions.push((request.ticket, result));
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the context is ours. The call returns once no read is in flight.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}
