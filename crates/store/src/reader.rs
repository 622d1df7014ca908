//! Brings whole experts from the disk to host memory, while its caller computes.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::disks::Disks;
use crate::layout::Key;
use crate::queue::{self, Completion, ReadQueue, Request};
use crate::{Error, Files, Layout, PARTS, Result};

/// Experts being read at once: a decoded token's whole layer, and enough to keep a disk busy
/// between two polls in prefill.
pub(crate) const FLIGHTS: usize = 32;

/// An expert on its way in.
struct Flight {
    key: Key,
    open_reads: usize,
    error: Option<Error>,
}

/// Dropping a reader waits for the reads that have started.
pub(crate) struct Reader {
    queue: Box<dyn ReadQueue>,
    disks: Disks,
    layout: Layout,
    flights: [Option<Flight>; FLIGHTS],
    requests: Vec<Request>,
    completions: Vec<Completion>,
    /// The experts whose reads have started so far, and the time spent waiting for them.
    pub started: u64,
    pub waited: Duration,
}

impl Reader {
    pub fn new(files: &Arc<Files>, layout: Layout) -> Result<Self> {
        Ok(Self {
            queue: queue::open(files, FLIGHTS * PARTS)?,
            disks: Disks::new(files),
            layout,
            flights: [const { None }; FLIGHTS],
            requests: Vec::with_capacity(FLIGHTS * PARTS),
            completions: Vec::with_capacity(FLIGHTS * PARTS),
            started: 0,
            waited: Duration::ZERO,
        })
    }

    pub fn has_room(&self) -> bool {
        self.flights.iter().any(Option::is_none)
    }

    /// The experts that are being read.
    pub fn in_flight(&self) -> impl Iterator<Item = Key> {
        self.flights.iter().flatten().map(|flight| flight.key)
    }

    /// Queues an expert's reads for the next [`Self::submit`]. There must be [room](Self::has_room).
    ///
    /// # Safety
    /// `destination` must be aligned and have room for the expert as it is padded. It must be left
    /// alone until [`Self::collect`] has reported the expert, or the reader has been dropped.
    pub unsafe fn start(&mut self, key: Key, destination: *mut u8) {
        let ticket = self.flights.iter().position(Option::is_none).expect("there is room");
        let placement = self.layout.placement(key);
        self.requests.extend(placement.reads().iter().map(|&read| {
            let destination = destination.wrapping_add(read.at);
            self.disks.route(Request { read, destination, ticket })
        }));
        let open_reads = placement.reads().len();
        self.flights[ticket] = Some(Flight { key, open_reads, error: None });
        self.started += 1;
    }

    pub fn submit(&mut self) {
        if !self.requests.is_empty() {
            // SAFETY: `start` was promised each destination until its whole expert is reported.
            unsafe { self.queue.submit(&self.requests) };
            self.requests.clear();
        }
    }

    /// Tells `landed` of each expert whose reads have all ended. With `wait`, which needs a read in
    /// flight, it first waits for the end of one.
    pub fn collect(&mut self, wait: bool, mut landed: impl FnMut(Key, Result<()>)) {
        let start = wait.then(Instant::now);
        self.queue.collect(wait, &mut self.completions);
        self.waited += start.map_or(Duration::ZERO, |start| start.elapsed());
        for (ticket, result) in self.completions.drain(..) {
            let place = &mut self.flights[self.disks.complete(ticket)];
            let flight = place.as_mut().expect("a read belongs to a flight");
            flight.open_reads -= 1;
            flight.error = flight.error.take().or(result.err());
            if let Some(flight) = place.take_if(|flight| flight.open_reads == 0) {
                landed(flight.key, flight.error.map_or(Ok(()), Err));
            }
        }
    }
}
