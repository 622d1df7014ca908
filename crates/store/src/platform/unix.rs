//! What Linux and macOS share.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};
use spillway_formats::Stamp;

use crate::pages::Space;

pub(super) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
pub(super) const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(buffer, offset)
}

pub fn stamp(file: &File) -> io::Result<Stamp> {
    file.metadata().map(Stamp::from)
}

/// Address space, for zeros that take memory only once they are written.
pub fn map(bytes: usize) -> io::Result<*mut u8> {
    // SAFETY: the kernel picks the address, so no existing mapping is touched.
    Ok(unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, READ_WRITE, PRIVATE) }?.cast())
}

/// # Safety
/// It does nothing: the system promises no memory before it is written.
pub unsafe fn commit(_: *mut u8, _: usize) -> io::Result<()> {
    Ok(())
}

/// # Safety
/// The range must be a whole [`map`], and never be used again.
pub unsafe fn unmap(start: *mut u8, bytes: usize) {
    // SAFETY: by the caller's promise.
    let _ = unsafe { mm::munmap(start.cast(), bytes) };
}

/// Any file may have holes.
pub fn allow_holes(_: &File) -> io::Result<()> {
    Ok(())
}

pub fn file_limit_bytes() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.unwrap_or(u64::MAX)
}

pub fn space(folder: &Path) -> Option<Space> {
    let facts = rustix::fs::statvfs(folder).ok().filter(|facts| facts.f_blocks > 0)?;
    let bytes = |blocks: u64| blocks.saturating_mul(facts.f_frsize);
    Some(Space { free_bytes: bytes(facts.f_bavail), total_bytes: bytes(facts.f_blocks) })
}
