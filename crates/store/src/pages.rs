//! For code that writes files: free space, and keeping them out of the page cache, which counts
//! against `--memory`.

use std::fs::File;
use std::io;
use std::path::Path;

/// Asks that the file's pages are not cached at all, where the system can do that.
pub fn avoid_cache(_file: &File) {
    #[cfg(target_os = "macos")]
    let _ = rustix::fs::fcntl_nocache(_file, true);
}

/// Writes the file's pages out and drops them.
pub fn sync_and_drop(file: &File) -> io::Result<()> {
    file.sync_data()?;
    drop_clean(file);
    Ok(())
}

/// Drops the pages that do not wait to be written.
pub fn drop_clean(_file: &File) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(_file, 0, None, rustix::fs::Advice::DontNeed);
}

/// The same for the file's start only, which spares what the system has read ahead.
pub fn drop_clean_before(_file: &File, _bytes: u64) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(_file, 0, _bytes.try_into().ok(), rustix::fs::Advice::DontNeed);
}

/// Makes a file so long, with a hole that takes no room.
pub fn set_hollow_length(file: &File, bytes: u64) -> io::Result<()> {
    file.set_len(bytes)
}

/// The longest file that the process may write. Going past it would end the process with a signal.
pub fn file_limit_bytes() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.unwrap_or(u64::MAX)
}

pub struct Space {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

/// None where the file system does not say.
pub fn space(folder: &Path) -> Option<Space> {
    let facts = rustix::fs::statvfs(folder).ok().filter(|facts| facts.f_blocks > 0)?;
    let bytes = |blocks: u64| blocks.saturating_mul(facts.f_frsize);
    Some(Space { free_bytes: bytes(facts.f_bavail), total_bytes: bytes(facts.f_blocks) })
}
