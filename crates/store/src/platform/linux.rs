use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{Advice, AtFlags, OFlags, StatxFlags, fadvise, fcntl_setfl, fstatfs, statx};
use rustix::mm;

use crate::Access;

// From `linux/magic.h`.
pub(super) const EXT4: u32 = 0xEF53;
pub(super) const XFS: u32 = 0x5846_5342;
pub(super) const BTRFS: u32 = 0x9123_683E;

pub(super) fn file_system(file: &File) -> u32 {
    fstatfs(file).map_or(0, |facts| facts.f_type as u32)
}

pub fn open(path: &Path, access: Access) -> io::Result<File> {
    let file = File::open(path)?;
    if access != Access::Buffered {
        fcntl_setfl(&file, OFlags::DIRECT)?;
    }
    // Read-ahead would bring in pages that `drop_pages` does not know of.
    _ = fadvise(&file, 0, None, Advice::Random);
    Ok(file)
}

/// Whether a direct read may go through the page cache all the same. ext4 and XFS say so file by
/// file. Elsewhere it can depend on the extent, or on the file system underneath.
pub fn may_buffer(file: &File) -> bool {
    let facts = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
    ![EXT4, XFS].contains(&file_system(file))
        || !facts.is_ok_and(|facts| facts.stx_dio_offset_align > 0)
}

pub fn keeps_change_time(file: &File) -> bool {
    /// FAT and exFAT have none. In SquashFS, EROFS and ISO 9660, whoever makes the image sets it.
    const KINDS: [u32; 5] = [0x4D44, 0x2011_BAB0, 0x7371_7368, 0xE0F5_E1E2, 0x9660];
    !KINDS.contains(&file_system(file))
}

pub fn write_out(file: &File) -> io::Result<()> {
    file.sync_data()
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
