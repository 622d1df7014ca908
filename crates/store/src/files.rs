//! Positioned reads of a model's files that leave nothing in the page cache.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use spillway_formats::{Extent, FileId, Matrix, dequantize};

use crate::{Error, Region, Result, platform};

/// Direct reads start, end and land on multiples of this: the largest common sector size.
pub const ALIGNMENT: usize = 4096;

/// The most that one read may bring into the page cache, or into the bounce buffer.
const PIECE_BYTES: usize = Region::GRAIN;

/// The model's own files, and the sets that hold the same bytes on other disks.
pub const MOST_COPIES: usize = 8;

/// How a file is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// From the disk into our memory.
    Direct,
    /// Through the page cache, whose pages are dropped after each read.
    Buffered,
}

struct Handle {
    file: File,
    path: PathBuf,
    access: Access,
}

/// A model's weight files, open for reading from any thread.
pub struct Files {
    /// Copy after copy.
    handles: Vec<Handle>,
    copies: usize,
    bounce: Mutex<Region>,
    bytes_read: AtomicU64,
}

impl Files {
    /// Memory that reading may take besides its destination, with up to `readers` reads at once.
    pub(crate) const fn overhead_bytes(readers: usize) -> usize {
        (1 + readers) * PIECE_BYTES
    }

    /// Opens the files for direct reads, or for buffered ones where those are refused.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        Self::open_with(paths, Access::Direct)
    }

    pub fn open_with(paths: &[PathBuf], preferred: Access) -> Result<Self> {
        let mut bounce = Region::new(PIECE_BYTES)?;
        let handles = paths
            .iter()
            .map(|path| {
                // Some file systems accept the flag and refuse the read, so try one.
                let direct = (preferred == Access::Direct)
                    .then(|| open(path, Access::Direct).ok())
                    .flatten()
                    .filter(|handle| {
                        platform::read_at(&handle.file, &mut bounce[..ALIGNMENT], 0).is_ok()
                    });
                direct
                    .map_or_else(|| open(path, Access::Buffered), Ok)
                    .map_err(|cause| Error::Open { path: path.clone(), cause })
            })
            .collect::<Result<_>>()?;
        Ok(Self { handles, copies: 1, bounce: Mutex::new(bounce), bytes_read: AtomicU64::new(0) })
    }

    /// Lets a store read from `other` too. The caller must know that it holds the same bytes.
    pub fn add_copy(&mut self, other: Self) {
        assert!(other.handles.len() * self.copies == self.handles.len());
        assert!(other.copies == 1 && self.copies < MOST_COPIES);
        self.handles.extend(other.handles);
        self.copies += 1;
    }

    /// How many sets of files there are, and how many files each has.
    pub(crate) fn copies(&self) -> (usize, usize) {
        (self.copies, self.handles.len() / self.copies)
    }

    /// `Direct` if every file is read directly.
    pub fn access(&self) -> Access {
        let buffered = self.handles.iter().any(|handle| handle.access == Access::Buffered);
        if buffered { Access::Buffered } else { Access::Direct }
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
        dequantize(matrix.encoding, planes, out);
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
        let handle = &self.handles[file.0 as usize];
        let mut filled = 0;
        while filled < needed {
            // A direct read cannot resume in the middle of a sector.
            let start = filled / ALIGNMENT * ALIGNMENT;
            let (at, end) = (offset + start as u64, buffer.len().min(start + PIECE_BYTES));
            let result = platform::read_at(&handle.file, &mut buffer[start..end], at);
            if handle.access == Access::Buffered {
                platform::drop_pages(&handle.file, at, (end - start) as u64);
            }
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

    #[cfg(target_os = "linux")]
    pub(crate) fn descriptor(&self, file: FileId) -> std::os::fd::RawFd {
        std::os::fd::AsRawFd::as_raw_fd(&self.handles[file.0 as usize].file)
    }
}

fn open(path: &Path, access: Access) -> io::Result<Handle> {
    Ok(Handle { file: platform::open(path, access)?, path: path.into(), access })
}
