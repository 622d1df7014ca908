//! For code that writes files: free space, and keeping them out of the page cache, which counts
//! against `--memory`.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::platform;

/// Asks that the file's pages are not cached at all, where the system can do that.
pub fn avoid_cache(file: &File) {
    platform::avoid_cache(file);
}

/// Writes the file's pages out and drops them. On macOS they may still be in the drive's own cache,
/// so what has to survive a power cut needs a checksum, or [`File::sync_all`].
pub fn sync_and_drop(file: &File) -> io::Result<()> {
    platform::write_out(file)?;
    drop_clean(file);
    Ok(())
}

/// Drops the pages that do not wait to be written.
pub fn drop_clean(file: &File) {
    platform::drop_pages(file, 0, 0);
}

/// The same for the file's start only, which spares what the system has read ahead.
pub fn drop_clean_before(file: &File, bytes: u64) {
    platform::drop_pages(file, 0, bytes);
}

/// Lets a write go far past the file's end, where Windows would first fill the gap with zeros. On a
/// file system that has no holes it still does.
pub fn prefer_holes(file: &File) {
    _ = platform::allow_holes(file);
}

/// Makes a file so long, with a hole that takes no room.
pub fn set_hollow_length(file: &File, bytes: u64) -> io::Result<()> {
    platform::allow_holes(file)?;
    file.set_len(bytes)
}

/// The longest file that the process may write. Going past it would end the process with a signal.
pub fn file_limit_bytes() -> u64 {
    platform::file_limit_bytes()
}

pub struct Space {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

/// None where the file system does not say.
pub fn space(folder: &Path) -> Option<Space> {
    platform::space(folder)
}

/// Whether `path` is on a network disk, or behind a program that plays one.
pub fn is_remote(path: &Path) -> bool {
    platform::is_remote(path)
}
