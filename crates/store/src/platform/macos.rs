//! Untested: this has only been type-checked.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::mm::{self, MapFlags};

use super::unix::{PRIVATE, READ_WRITE};
use crate::Access;

pub fn open(path: &Path, access: Access) -> io::Result<File> {
    let file = File::open(path)?;
    if access == Access::Direct {
        rustix::fs::fcntl_nocache(&file, true)?;
    }
    Ok(file)
}

pub fn avoid_cache(file: &File) {
    let _ = rustix::fs::fcntl_nocache(file, true);
}

/// There is no call that drops a file's pages.
pub fn drop_pages(_: &File, _: u64, _: u64) {}

/// # Safety
/// The range must be whole pages of a [`super::map`], which nothing is using.
pub unsafe fn release(start: *mut u8, bytes: usize) -> io::Result<()> {
    // SAFETY: by the caller's promise. Advice is only a hint here, so fresh pages replace the old.
    unsafe { mm::mmap_anonymous(start.cast(), bytes, READ_WRITE, PRIVATE | MapFlags::FIXED) }?;
    Ok(())
}

/// # Safety
/// It does nothing: Apple's processors have one size of page.
pub unsafe fn prefer_huge_pages(_: *mut u8, _: usize) {}

pub fn is_remote(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|facts| facts.f_flags & libc::MNT_LOCAL as u32 == 0)
}
