//! Free space, and keeping a download out of the page cache, which counts against `--memory`.

use std::fs::File;
use std::io;
use std::path::Path;

/// Asks that the file's pages are not cached at all, where the system can do that.
pub(crate) fn avoid_cache(_file: &File) {
    #[cfg(target_os = "macos")]
    let _ = rustix::fs::fcntl_nocache(_file, true);
}

/// Writes the file's pages out and drops them. Only clean pages can be dropped.
pub(crate) fn sync_and_drop_pages(file: &File) -> io::Result<()> {
    file.sync_data()?;
    drop_pages(file);
    Ok(())
}

pub(crate) fn drop_pages(_file: &File) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(_file, 0, None, rustix::fs::Advice::DontNeed);
}

/// None where the file system does not say.
#[cfg(unix)]
pub(crate) fn free_bytes(folder: &Path) -> Option<u64> {
    let facts = rustix::fs::statvfs(folder).ok().filter(|facts| facts.f_blocks > 0)?;
    Some(facts.f_bavail.saturating_mul(facts.f_frsize))
}

#[cfg(not(unix))]
pub(crate) fn free_bytes(_: &Path) -> Option<u64> {
    None
}
