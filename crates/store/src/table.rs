//! A few rows at a time from a matrix that stays in the file, such as the embedding.
#![allow(unsafe_code)]

use std::sync::Arc;

use spillway_formats::Matrix;

use crate::layout::Read;
use crate::queue::{self, Completion, ReadQueue, Request};
use crate::{ALIGNMENT, Files, Region, Result};

/// A table whose rows are read together, so that a batch waits for the disk once.
pub struct Table {
    // Before `buffers`, so that reads in flight end before their memory goes.
    queue: Box<dyn ReadQueue>,
    buffers: Region,
    /// Its pieces, each with its first row.
    shards: Vec<(usize, Matrix)>,
    /// The rows that are being read.
    rows: Vec<u32>,
    requests: Vec<Request>,
    completions: Vec<Completion>,
}

impl Table {
    /// The most rows in one batch.
    pub const BATCH_ROWS: usize = 128;
    const READS: usize = 3 * Self::BATCH_ROWS;

    /// The memory of a table over `matrix`, or over shards like it.
    pub fn bytes(matrix: &Matrix) -> usize {
        Self::READS * buffer_bytes(matrix)
    }

    /// The `shards` follow each other, and have one width, one encoding and one kind of scale.
    pub fn new(files: &Arc<Files>, shards: &[Matrix]) -> Result<Self> {
        let with_start = |end: &mut usize, shard: &Matrix| {
            Some((std::mem::replace(end, *end + shard.rows), *shard))
        };
        Ok(Self {
            queue: queue::open(files, Self::READS)?,
            buffers: Region::new(Self::bytes(&shards[0]))?,
            shards: shards.iter().scan(0, with_start).collect(),
            rows: Vec::with_capacity(Self::BATCH_ROWS),
            requests: Vec::with_capacity(Self::READS),
            completions: Vec::with_capacity(Self::READS),
        })
    }

    /// Starts reading a batch, in place of any that was not finished.
    pub fn start(&mut self, rows: &[u32]) {
        assert!(rows.len() <= Self::BATCH_ROWS);
        _ = self.wait();
        rows.clone_into(&mut self.rows);
        for number in 0..rows.len() {
            for (_, read) in self.planes(number).into_iter().filter(|&(bytes, _)| bytes > 0) {
                let destination = self.buffers.as_ptr().wrapping_add(read.at);
                self.requests.push(Request { read, destination, ticket: 0 });
            }
        }
        // SAFETY: each read has an aligned buffer of its own, which nothing looks at until all of
        // them have been collected.
        unsafe { self.queue.submit(&self.requests) };
    }

    /// Fills `out` with the values of the batch's rows, one after another.
    pub fn finish(&mut self, out: &mut [f32]) -> Result<()> {
        let row = self.shards[0].1.slice(0..self.shards[0].1.rows.min(1));
        assert_eq!(out.len(), self.rows.len() * row.columns);
        self.wait()?;
        for (number, out) in out.chunks_exact_mut(row.columns).enumerate() {
            let landed = |(bytes, read): (usize, Read)| {
                &self.buffers[read.at + read.needed - bytes..][..bytes]
            };
            row.dequantize(self.planes(number).map(landed), out);
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        while self.completions.len() < self.requests.len() {
            self.queue.collect(true, &mut self.completions);
        }
        self.requests.clear();
        self.completions.drain(..).try_for_each(|(_, result)| result)
    }

    /// The size of each plane of one of the batch's rows, with the read that covers it.
    fn planes(&self, number: usize) -> [(usize, Read); 3] {
        let row = self.rows[number] as usize;
        let (start, shard) = &self.shards[self.shards.partition_point(|shard| shard.0 <= row) - 1];
        let planes = shard.slice(row - start..row - start + 1).planes;
        [0, 1, 2].map(|plane| {
            let (extent, at) = (planes[plane], (3 * number + plane) * buffer_bytes(shard));
            let lead = extent.offset as usize % ALIGNMENT;
            let offset = extent.offset - lead as u64;
            (extent.bytes, Read { file: extent.file, offset, needed: lead + extent.bytes, at })
        })
    }
}

/// Room for a row's largest plane, wherever it starts in a sector.
fn buffer_bytes(matrix: &Matrix) -> usize {
    matrix.encoding.row_bytes(matrix.columns)[0].next_multiple_of(ALIGNMENT) + ALIGNMENT
}
