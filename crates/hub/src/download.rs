//! Downloading one file: resumed, verified, and kept out of the page cache.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};
use spillway_store::pages;

use crate::Error;
use crate::cache::{hex, size_of_file};
use crate::client::{Client, header};
use crate::error::excerpt;
use crate::listing::{RemoteFile, refusal};

const BUFFER_BYTES: usize = 256 << 10;
/// The most page cache that a download holds. Each sync stalls it for a few milliseconds.
const SYNC_BYTES: u64 = 32 << 20;
/// Failures in a row that brought the file no further.
const MAX_FAILURES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Whether `path` already is `remote`. Without a checksum that cannot be known.
pub(crate) fn is_present(path: &Path, remote: &RemoteFile) -> bool {
    size_of_file(path) == Some(remote.size_bytes)
        && remote.sha256().is_some()
        && File::open(path).and_then(Part::read).is_ok_and(|part| part.matches(remote))
}

/// Completes the file at `part_path`. `progress` is told how many of its bytes are on disk.
pub(crate) fn download(
    client: &Client,
    url: &str,
    remote: &RemoteFile,
    part_path: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result<(), Error> {
    let opened =
        File::options().read(true).write(true).create(true).truncate(false).open(part_path);
    let mut part = opened.and_then(Part::read).map_err(Error::at(part_path))?;
    let mut has_old_bytes = part.size_bytes > 0;
    let (mut failures, mut furthest_bytes) = (0, part.size_bytes);
    loop {
        progress(part.size_bytes.min(remote.size_bytes));
        let mut outcome = Ok(());
        if part.size_bytes < remote.size_bytes {
            outcome = transfer(client, url, remote, &mut part, part_path, progress);
            pages::sync_and_drop(&part.file).map_err(Error::at(part_path))?;
        }
        match outcome {
            Ok(()) if part.matches(remote) => return Ok(()),
            // What an earlier run left may be the bad part, so the server gets one clean try.
            Ok(()) if std::mem::take(&mut has_old_bytes) => {
                part.clear().map_err(Error::at(part_path))?;
                furthest_bytes = 0;
            }
            Ok(()) => {
                fs::remove_file(part_path).map_err(Error::at(part_path))?;
                return Err(Error::Mismatch(excerpt(&remote.path)));
            }
            Err(error @ Error::Network { .. }) => {
                failures = if part.size_bytes > furthest_bytes { 0 } else { failures + 1 };
                furthest_bytes = furthest_bytes.max(part.size_bytes);
                if failures == MAX_FAILURES {
                    return Err(error);
                }
                std::thread::sleep(RETRY_PAUSE * failures * failures);
            }
            Err(error) => return Err(error),
        }
    }
}

/// One attempt to bring `part` to its full size.
fn transfer(
    client: &Client,
    url: &str,
    remote: &RemoteFile,
    part: &mut Part,
    part_path: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result<(), Error> {
    let mut response = client.get(url, part.size_bytes, &remote.path)?;
    let range = header(&response, "content-range").and_then(parse_range);
    let continues = range == Some((part.size_bytes, remote.size_bytes));
    if part.size_bytes > 0 && (response.status() == 416 || response.status() == 206 && !continues) {
        response = client.get(url, 0, &remote.path)?;
    }
    match response.status().as_u16() {
        206 if continues => {}
        // The whole file, whatever was asked for. An error page must not cost us the part.
        200 if response.body().content_length().is_none_or(|size| size == remote.size_bytes) => {
            part.clear().map_err(Error::at(part_path))?;
        }
        200 => return Err(Error::Mismatch(excerpt(&remote.path))),
        status => return Err(refusal(status, &remote.path)),
    }
    let mut body = response.into_body().into_reader();
    let mut buffer = vec![0; BUFFER_BYTES];
    // A body that runs past the listed size is cut here, and then fails the comparison.
    while part.size_bytes <= remote.size_bytes {
        match body.read(&mut buffer) {
            Ok(0) if part.size_bytes == remote.size_bytes => break,
            Ok(0) => return Err(Error::network(&remote.path, "the connection closed early")),
            Ok(count) => part.append(&buffer[..count]).map_err(Error::at(part_path))?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(Error::network(&remote.path, error)),
        }
        progress(part.size_bytes.min(remote.size_bytes));
    }
    Ok(())
}

/// The first byte and the whole size in `bytes FIRST-LAST/SIZE`.
fn parse_range(text: &str) -> Option<(u64, u64)> {
    let (first, rest) = text.strip_prefix("bytes ")?.split_once('-')?;
    Some((first.parse().ok()?, rest.split_once('/')?.1.parse().ok()?))
}

/// A file positioned at its end, with the checksum of all that it holds.
struct Part {
    file: File,
    size_bytes: u64,
    hasher: Sha256,
}

impl Part {
    fn read(file: File) -> io::Result<Self> {
        pages::avoid_cache(&file);
        let mut part = Self { file, size_bytes: 0, hasher: Sha256::new() };
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let count = part.file.read(&mut buffer)?;
            if part.count(&buffer[..count]) || count == 0 {
                pages::drop_clean(&part.file);
            }
            if count == 0 {
                return Ok(part);
            }
        }
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        if self.count(bytes) { pages::sync_and_drop(&self.file) } else { Ok(()) }
    }

    /// Returns whether it is time to drop pages.
    fn count(&mut self, bytes: &[u8]) -> bool {
        let before = self.size_bytes;
        self.hasher.update(bytes);
        self.size_bytes += bytes.len() as u64;
        before / SYNC_BYTES != self.size_bytes / SYNC_BYTES
    }

    fn clear(&mut self) -> io::Result<()> {
        (self.size_bytes, self.hasher) = (0, Sha256::new());
        self.file.set_len(0)?;
        self.file.rewind()
    }

    fn matches(&self, remote: &RemoteFile) -> bool {
        let digest = hex(&self.hasher.clone().finalize());
        self.size_bytes == remote.size_bytes
            && remote.sha256().is_none_or(|listed| listed.eq_ignore_ascii_case(&digest))
    }
}
