//! Launches on their way to the card, and small transfers in their order.
//!
//! Decoding makes the same launches with the same arguments for every token, so a run of launches
//! that comes a second time becomes a graph.

use std::sync::Arc;

use bytemuck::Pod;
use spillway_ops::{DeviceError, Error, Result};

use crate::driver::{Address, Card, Graph, Launch, Launches, Pinned, Stream};
use crate::kernels::elementwise::{Strided, copy};

/// The size of each of the two buffers for transfers: the logits of a few tokens.
pub const TRANSFER_BYTES: usize = 4 << 20;

pub struct Queue {
    // First, so that the card is done before the buffers go.
    pub stream: Stream,
    pending: Launches,
    remembered: Vec<(Launches, Option<Graph>)>,
    most_remembered: usize,
    copy: Launch,
    /// Filled from the start after each wait, so that the passes of a decode use it alike.
    uploads: Pinned,
    uploaded_bytes: usize,
    downloads: Pinned,
    /// Once work has been lost, nothing that follows can be trusted.
    failure: Option<DeviceError>,
}

impl Queue {
    /// It remembers at most so many launches.
    pub fn new(card: &Arc<Card>, copy: Launch, most_remembered: usize) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(card)?,
            pending: Launches::default(),
            remembered: Vec::new(),
            most_remembered,
            copy,
            uploads: Pinned::new(card, TRANSFER_BYTES / 4)?,
            uploaded_bytes: 0,
            downloads: Pinned::new(card, TRANSFER_BYTES / 4)?,
            failure: None,
        })
    }

    pub fn push<A: Pod>(&mut self, launch: Launch, arguments: &A) {
        if !launch.blocks.contains(&0) {
            self.pending.push(launch, arguments);
        }
    }

    pub fn pending(&self) -> usize {
        self.pending.count()
    }

    /// Starts what is pending, which is not expected again.
    pub fn submit(&mut self) {
        if self.failure.is_none() {
            self.note(self.pending.start(&self.stream));
        }
        self.pending.clear();
    }

    /// Starts what is pending, as a graph if it has been seen before.
    pub fn submit_recurring(&mut self) {
        if self.pending() < 2 || self.failure.is_some() {
            return self.submit();
        }
        let Some((_, graph)) = self.remembered.iter_mut().find(|seen| seen.0 == self.pending)
        else {
            let launches: usize = self.remembered.iter().map(|seen| seen.0.count()).sum();
            if launches + self.pending() > self.most_remembered {
                self.remembered.clear();
            }
            self.remembered.push((self.pending.clone(), None));
            return self.submit();
        };
        let made = graph.take().map_or_else(|| Graph::new(&self.stream.card, &self.pending), Ok);
        let started = made.and_then(|made| graph.insert(made).start(&self.stream));
        self.note(started);
        self.pending.clear();
    }

    /// Waits for everything.
    pub fn finish(&mut self) -> Result<()> {
        self.submit();
        self.note(self.stream.finish());
        self.uploaded_bytes = 0;
        self.check()
    }

    pub fn note(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.get_or_insert_with(|| match error {
                Error::Device(error) => error,
                Error::Store(error) => error.to_string().as_str().into(),
            });
        }
    }

    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), |error| Err(Error::Device(error)))
    }

    pub fn copy(&mut self, to: Strided, from: Strided, bytes: usize) {
        let (launch, arguments) = copy(self.copy, to, from, bytes);
        self.push(launch, &arguments);
    }

    pub fn upload(&mut self, to: Address, bytes: &[u8]) {
        self.upload_rows(Strided::packed(to), bytes);
    }

    pub fn upload_rows(&mut self, to: Strided, bytes: &[u8]) {
        for (to, piece) in
            to.pieces(TRANSFER_BYTES).zip(bytes.chunks(to.whole_rows(TRANSFER_BYTES)))
        {
            if self.uploaded_bytes + piece.len() > TRANSFER_BYTES && self.finish().is_err() {
                return;
            }
            self.uploads.bytes()[self.uploaded_bytes..][..piece.len()].copy_from_slice(piece);
            let from = to.on_host(self.uploads.at(self.uploaded_bytes / 4));
            self.copy(to, from, piece.len());
            self.uploaded_bytes += piece.len();
        }
    }

    /// Waits for everything.
    pub fn download(&mut self, from: Strided, bytes: &mut [u8]) -> Result<()> {
        let pieces = bytes.chunks_mut(from.whole_rows(TRANSFER_BYTES));
        for (from, piece) in from.pieces(TRANSFER_BYTES).zip(pieces) {
            self.copy(from.on_host(self.downloads.at(0)), from, piece.len());
            self.finish()?;
            piece.copy_from_slice(&self.downloads.bytes()[..piece.len()]);
            if from.row_bytes < from.host_row_bytes {
                piece.chunks_mut(from.host_row_bytes).for_each(|row| row[from.row_bytes..].fill(0));
            }
        }
        self.check()
    }
}
