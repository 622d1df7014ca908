//! Reading headers and small files, without leaving them in the page cache.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::Path;

use crate::{Error, ErrorKind, Extent, Result, Stamp};

/// Reads a whole UTF-8 file of at most `limit_bytes`, dropping a byte order mark.
pub fn read_text(path: &Path, limit_bytes: usize) -> Result<String> {
    let mut input = Input::open(path)?;
    let length = input.stamp.bytes;
    if length > limit_bytes as u64 {
        let cause = format!("has {length} bytes, over the limit of {limit_bytes}");
        return Err(Error::unexpected(path, cause));
    }
    let mut bytes = Vec::with_capacity(length as usize);
    (&mut input).take(length).read_to_end(&mut bytes).map_err(|error| Error::io(path, &error))?;
    input.check(path, input.stamp)?;
    if bytes.starts_with(BYTE_ORDER_MARK) {
        bytes.drain(..BYTE_ORDER_MARK.len());
    }
    refuse_placeholder(path, &bytes)?;
    String::from_utf8(bytes).map_err(|_| Error::damaged(path, "is not UTF-8 text"))
}

/// Reads a small tensor, from the file whose header was read at `stamp`.
pub(crate) fn read_extent(path: &Path, stamp: Stamp, extent: Extent) -> Result<Vec<u8>> {
    let (mut input, mut bytes) = (Input::open(path)?, vec![0; extent.bytes]);
    input.position = extent.offset;
    let found = input.file.seek(io::SeekFrom::Start(extent.offset));
    found.and_then(|_| input.read_exact(&mut bytes)).map_err(|error| Error::io(path, &error))?;
    input.check(path, stamp)?;
    Ok(bytes)
}

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// Names what failed downloads leave in place of a file, given its first bytes.
fn refuse_placeholder(path: &Path, start: &[u8]) -> Result<()> {
    let text = start.trim_ascii_start();
    let opens = |with: &[u8]| text.get(..with.len()).is_some_and(|s| s.eq_ignore_ascii_case(with));
    let (cause, fix) = if opens(b"version https://git-lfs") {
        ("is a Git LFS pointer, not the file itself", "Run `git lfs pull` in its repository")
    } else if opens(b"<!doctype html") || opens(b"<html") {
        ("is an HTML page, not a model's file", "Download it again by its direct link")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Damaged, path, cause, fix))
}

/// A regular file that is read once, forwards. What has been read leaves the page cache.
pub(crate) struct Input {
    file: File,
    position: u64,
    /// As it was opened.
    pub stamp: Stamp,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |error| Error::io(path, &error);
        // Checked before opening, since opening a FIFO waits for a writer.
        let metadata = fs::metadata(path).map_err(failed)?;
        if !metadata.is_file() {
            let fix = "Save the model to a disk, and give its path";
            return Err(Error::new(ErrorKind::Unreadable, path, "is not a regular file", fix));
        }
        let file = File::open(path).map_err(failed)?;
        page_cache::avoid(&file);
        Ok(Self { stamp: file.metadata().map_err(failed)?.into(), file, position: 0 })
    }

    fn check(&self, path: &Path, expected: Stamp) -> Result<()> {
        let now = Stamp::from(self.file.metadata().map_err(|error| Error::io(path, &error))?);
        if now == expected { Ok(()) } else { Err(Error::changed(path)) }
    }

    /// Opens a file of weights and returns its first bytes too, unless it is plainly something else.
    pub fn open_weights(path: &Path) -> Result<(Self, Vec<u8>)> {
        let mut input = Self::open(path)?;
        let mut start = Vec::new();
        let read = (&input.file).take(256).read_to_end(&mut start);
        read.and_then(|_| input.file.rewind()).map_err(|error| Error::io(path, &error))?;
        if start.is_empty() {
            return Err(Error::damaged(path, "is empty"));
        }
        refuse_placeholder(path, start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&start))?;
        Ok((input, start))
    }
}

/// The most page cache that one read holds at a time.
const STEP_BYTES: usize = 1 << 20;

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(STEP_BYTES);
        let bytes = self.file.read(&mut buffer[..wanted])?;
        self.position += bytes as u64;
        page_cache::release(&self.file, self.position);
        Ok(bytes)
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        // The system keeps a page that the range covers only in part, so go well past the last one.
        page_cache::release(&self.file, self.position + 2 * STEP_BYTES as u64);
    }
}

/// All of this is advice: a file system that refuses it can still be read.
mod page_cache {
    use std::fs::File;

    #[cfg(target_os = "linux")]
    pub fn avoid(file: &File) {
        // Turns off read-ahead, whose pages would arrive after they were released.
        let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Random);
    }

    #[cfg(target_os = "macos")]
    pub fn avoid(file: &File) {
        let _ = rustix::fs::fcntl_nocache(file, true);
    }

    #[cfg(not(any(target_os = "linux", target_os = "macos")))]
    pub fn avoid(_: &File) {}

    #[cfg(target_os = "linux")]
    pub fn release(file: &File, first_bytes: u64) {
        if let Some(bytes) = std::num::NonZeroU64::new(first_bytes) {
            let _ = rustix::fs::fadvise(file, 0, Some(bytes), rustix::fs::Advice::DontNeed);
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn release(_: &File, _: u64) {}
}
