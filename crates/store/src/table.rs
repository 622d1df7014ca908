//! A few rows at a time from a matrix that stays in the file, such as the embedding.
#![allow(unsafe_code)]

use std::sync::Arc;

use spillway_formats::{Matrix, dequantize};

use crate::layout::Read;
use crate::reader::{Completion, Reader, Request, reader};
use crate::{ALIGNMENT, Files, Region, Result};

/// A table whose rows are read together, so that a batch waits for the disk once.
pub struct Table {
    // Before `buffers`, so that reads in flight end before their memory goes.
    reader: Box<dyn Reader>,
    buffers: Region,
    matrix: Matrix,
    requests: Vec<Request>,
    completions: Vec<Completion>,
}

impl Table {
    /// The most rows in one [`Self::read`].
    pub const BATCH_ROWS: usize = 32;
    const READS: usize = 3 * Self::BATCH_ROWS;

    /// The memory of a table over `matrix`.
    pub fn bytes(matrix: &Matrix) -> usize {
        Self::READS * buffer_bytes(matrix)
    }

    pub fn new(files: &Arc<Files>, matrix: Matrix) -> Result<Self> {
        Ok(Self {
            reader: reader(files, Self::READS)?,
            buffers: Region::new(Self::bytes(&matrix))?,
            matrix,
            requests: Vec::with_capacity(Self::READS),
            completions: Vec::with_capacity(Self::READS),
        })
    }

    /// Fills `out` with the values of `rows`, one after another.
    pub fn read(&mut self, rows: &[u32], out: &mut [f32]) -> Result<()> {
        assert!(rows.len() <= Self::BATCH_ROWS && out.len() == rows.len() * self.matrix.columns);
        let (matrix, buffer_bytes) = (self.matrix, buffer_bytes(&self.matrix));
        // Each plane of each row, with the read that covers it.
        let planes = |number: usize| {
            let planes = matrix.slice(rows[number] as usize..rows[number] as usize + 1).planes;
            [0, 1, 2].map(|plane| {
                let (extent, at) = (planes[plane], (3 * number + plane) * buffer_bytes);
                let lead = extent.offset as usize % ALIGNMENT;
                let offset = extent.offset - lead as u64;
                (extent.bytes, Read { file: extent.file, offset, needed: lead + extent.bytes, at })
            })
        };
        self.requests.clear();
        let reads = (0..rows.len()).flat_map(planes).filter(|&(bytes, _)| bytes > 0);
        self.requests.extend(reads.map(|(_, read)| Request {
            read,
            destination: self.buffers.as_ptr().wrapping_add(read.at),
            ticket: 0,
        }));
        // SAFETY: each read has an aligned buffer of its own, which nothing looks at until all of
        // them have been collected.
        unsafe { self.reader.submit(&self.requests) };
        while self.completions.len() < self.requests.len() {
            self.reader.collect(true, &mut self.completions);
        }
        self.completions.drain(..).try_for_each(|(_, result)| result)?;
        for (number, out) in out.chunks_exact_mut(matrix.columns).enumerate() {
            let landed = |(bytes, read): (usize, Read)| {
                &self.buffers[read.at + read.needed - bytes..][..bytes]
            };
            dequantize(matrix.encoding, planes(number).map(landed), out);
        }
        Ok(())
    }
}

/// Room for a row's largest plane, wherever it starts in a sector.
fn buffer_bytes(matrix: &Matrix) -> usize {
    matrix.encoding.row_bytes(matrix.columns)[0].next_multiple_of(ALIGNMENT) + ALIGNMENT
}
