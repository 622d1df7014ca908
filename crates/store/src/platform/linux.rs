use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl};
use rustix::mm;

use crate::Access;

pub fn open(path: &Path, access: Access) -> io::Result<File> {
    let file = File::open(path)?;
    match access {
        Access::Direct => fcntl_setfl(&file, OFlags::DIRECT)?,
        // Read-ahead would bring in pages that `drop_pages` does not know of.
        Access::Buffered => _ = fadvise(&file, 0, None, Advice::Random),
    }
    Ok(file)
}

/// Pages are dropped afterwards instead.
pub fn avoid_cache(_: &File) {}

/// Drops the clean pages of a range, or with no bytes all from `offset` on.
pub fn drop_pages(file: &File, offset: u64, bytes: u64) {
    // The kernel keeps a page that the range only partly covers, and pages may be this large.
    const LARGEST_PAGE: u64 = 64 << 10;
    let start = offset / LARGEST_PAGE * LARGEST_PAGE;
    let bytes = (offset + bytes).next_multiple_of(LARGEST_PAGE) - start;
    let _ = fadvise(file, start, bytes.try_into().ok(), Advice::DontNeed);
}

/// # Safety
/// The range must be whole pages of a [`super::map`], which nothing is using.
pub unsafe fn release(start: *mut u8, bytes: usize) -> io::Result<()> {
    // SAFETY: by the caller's promise.
    Ok(unsafe { mm::madvise(start.cast(), bytes, mm::Advice::LinuxDontNeed) }?)
}

/// # Safety
/// The range must be whole pages of a [`super::map`].
pub unsafe fn prefer_huge_pages(start: *mut u8, bytes: usize) {
    // SAFETY: this advice changes no contents. A kernel without huge pages refuses it.
    let _ = unsafe { mm::madvise(start.cast(), bytes, mm::Advice::LinuxHugepage) };
}

pub fn is_remote(path: &Path) -> bool {
    /// From `linux/magic.h`: NFS, three kinds of SMB, 9P, Ceph, and FUSE, which is as slow.
    const KINDS: [u32; 7] =
        [0x6969, 0x517B, 0xFF53_4D42, 0xFE53_4D42, 0x0102_1997, 0x00C3_6400, 0x6573_5546];
    rustix::fs::statfs(path).is_ok_and(|facts| KINDS.contains(&(facts.f_type as u32)))
}
