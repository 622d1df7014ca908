//! Positioned reads of a model's files that leave nothing in the page cache.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use spillway_formats::{Extent, FileId, Matrix};

use crate::file_set::{Handle, SPILL_BYTES};
use crate::{Access, Error, FileSet, Region, Result, platform};

/// Direct reads start, end and land on multiples of this: the largest common sector size.
pub const ALIGNMENT: usize = 4096;

/// The most that one read may bring into the page cache, or into the bounce buffer.
const PIECE_BYTES: usize = Region::GRAIN;

/// The model's own files, and the sets that hold the same bytes on other disks.
pub const MOST_COPIES: usize = 8;

/// A model's weight files, open for reading from any thread.
pub struct Files {
    /// The files are numbered copy after copy.
    copies: Vec<Arc<FileSet>>,
    bounce: Mutex<Region>,
    bytes_read: AtomicU64,
}

impl Files {
    /// Memory that reading may take besides its destination, with up to `readers` reads at once.
    pub(crate) const fn overhead_bytes(readers: usize) -> usize {
        (1 + readers) * PIECE_BYTES
    }

    pub fn new(set: Arc<FileSet>) -> Result<Self> {
        let bounce = Mutex::new(Region::new(PIECE_BYTES)?);
        Ok(Self { copies: vec![set], bounce, bytes_read: AtomicU64::new(0) })
    }

    /// Opens the files for direct reads, or for buffered ones where those are refused.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        Self::new(FileSet::open(paths, Access::Direct)?)
    }

    /// Lets a store read from `other` too. The caller must know that it holds the same bytes.
    pub fn add_copy(&mut self, other: Arc<FileSet>) {
        assert!(other.handles.len() == self.copies().1 && self.copies.len() < MOST_COPIES);
        self.copies.push(other);
    }

    /// [`FileSet::check`] for every copy. Nothing that was read may be relied on before this.
    pub fn check(&self) -> Result<()> {
        self.copies.iter().try_for_each(|copy| copy.check())
    }

    /// How many sets of files there are, and how many files each has.
    pub(crate) fn copies(&self) -> (usize, usize) {
        (self.copies.len(), self.copies[0].handles.len())
    }

    /// The worst that any file has.
    pub fn access(&self) -> Access {
        let handles = self.copies.iter().flat_map(|copy| &copy.handles);
        handles.map(|handle| handle.access).max().unwrap_or(Access::Direct)
    }

    /// Bytes read so far, with the padding that alignment adds.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    /// Hands `extent` to `sink` in order, in pieces of any length.
    pub fn read_pieces(&self, extent: Extent, mut sink: impl FnMut(&[u8])) -> Result<()> {
        let mut bounce = self.bounce.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let (mut offset, end) = (extent.offset, extent.offset + extent.bytes as u64);
        while offset < end {
            let lead = offset as usize % ALIGNMENT;
            let start = offset - lead as u64;
            let needed = PIECE_BYTES.min((end - start) as usize);
            let buffer = &mut bounce[..needed.next_multiple_of(ALIGNMENT)];
            self.read_aligned(extent.file, start, buffer, needed)?;
            sink(&buffer[lead..needed]);
            offset = start + needed as u64;
        }
        Ok(())
    }

    /// Fills `out`, which is as long as `extent`.
    pub fn read(&self, extent: Extent, out: &mut [u8]) -> Result<()> {
        assert_eq!(out.len(), extent.bytes);
        let mut filled = 0;
        self.read_pieces(extent, |piece| {
            out[filled..filled + piece.len()].copy_from_slice(piece);
            filled += piece.len();
        })
    }

    /// Every element of `matrix` as `f32`. `staging` is reused between calls.
    pub fn read_floats(
        &self,
        matrix: &Matrix,
        staging: &mut Vec<u8>,
        out: &mut [f32],
    ) -> Result<()> {
        staging.resize(matrix.bytes(), 0);
        let mut rest = staging.as_mut_slice();
        let mut planes: [&[u8]; 3] = [&[]; 3];
        for (plane, extent) in planes.iter_mut().zip(matrix.planes) {
            let (bytes, after) = rest.split_at_mut(extent.bytes);
            self.read(extent, bytes)?;
            (*plane, rest) = (bytes, after);
        }
        matrix.dequantize(planes, out);
        Ok(())
    }

    /// Reads at least `needed` bytes into `buffer`. The buffer's address and length and `offset`
    /// are all aligned, so the read may run past the end of the file.
    pub(crate) fn read_aligned(
        &self,
        file: FileId,
        offset: u64,
        buffer: &mut [u8],
        needed: usize,
    ) -> Result<()> {
        let handle = self.handle(file);
        let spill_bytes = if handle.access == Access::Direct { 0 } else { 2 * SPILL_BYTES };
        let (piece_bytes, mut filled) = (PIECE_BYTES - spill_bytes, 0);
        while filled < needed {
            // A direct read cannot resume in the middle of a sector.
            let start = filled / ALIGNMENT * ALIGNMENT;
            let (at, end) = (offset + start as u64, buffer.len().min(start + piece_bytes));
            let result = platform::read_at(&handle.file, &mut buffer[start..end], at);
            handle.drop_pages(at, end - start);
            match result {
                Ok(bytes) if start + bytes > filled => filled = start + bytes,
                Ok(_) => {
                    let end = offset + needed as u64;
                    return Err(Error::Shrunk { path: handle.path.clone(), end });
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => {
                    return Err(Error::Read { path: handle.path.clone(), offset: at, cause });
                }
            }
        }
        self.count(filled);
        Ok(())
    }

    pub(crate) fn count(&self, bytes: usize) {
        self.bytes_read.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub(crate) fn handle(&self, FileId(file): FileId) -> &Handle {
        let per_copy = self.copies().1;
        &self.copies[file as usize / per_copy].handles[file as usize % per_copy]
    }
}
