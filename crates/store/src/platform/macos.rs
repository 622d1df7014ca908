//! Untested: this has only been type-checked.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::mm::{self, MapFlags};

use super::unix::{PRIVATE, READ_WRITE};
use crate::Access;

pub fn open(path: &Path, access: Access) -> io::Result<File> {
    let file = File::open(path)?;
    if access != Access::Buffered {
        rustix::fs::fcntl_nocache(&file, true)?;
    }
    Ok(file)
}

pub fn may_buffer(_: &File) -> bool {
    false
}

pub fn keeps_change_time(file: &File) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|facts| {
        let name = facts.f_fstypename.map(|letter| letter as u8);
        !["msdos", "exfat", "cd9660"].iter().any(|kind| name.starts_with(kind.as_bytes()))
    })
}

/// Each file's count of writes as it was opened. Its names and attributes do not change that.
pub struct Watch(Vec<Option<u32>>);

impl Watch {
    pub fn new<'a>(files: impl Iterator<Item = &'a File>) -> Self {
        Self(files.map(generation).collect())
    }

    /// Writes show in the stamps.
    pub fn written(&mut self) -> Option<usize> {
        None
    }

    pub fn rules_out_writes(&mut self, index: usize, file: &File, _: bool) -> bool {
        self.0[index].is_some() && generation(file) == self.0[index]
    }
}

/// `ATTR_CMN_GEN_COUNT`. Some file systems have none, nor has a file while it is mapped.
fn generation(file: &File) -> Option<u32> {
    let mut wanted = libc::attrlist {
        bitmapcount: libc::ATTR_BIT_MAP_COUNT,
        reserved: 0,
        commonattr: libc::ATTR_CMN_GEN_COUNT,
        volattr: 0,
        dirattr: 0,
        fileattr: 0,
        forkattr: 0,
    };
    // The reply's length, then the count.
    let mut reply = [0_u32; 2];
    // SAFETY: the descriptor is open, and the call is told how long `reply` is.
    let status = unsafe {
        libc::fgetattrlist(
            file.as_raw_fd(),
            (&raw mut wanted).cast(),
            reply.as_mut_ptr().cast(),
            size_of_val(&reply),
            libc::FSOPT_ATTR_CMN_EXTENDED,
        )
    };
    (status == 0 && reply[1] != 0).then_some(reply[1])
}

/// Rust's `sync_data` is `F_FULLFSYNC` here, which waits until the whole drive has emptied its cache.
pub fn write_out(file: &File) -> io::Result<()> {
    Ok(rustix::fs::fsync(file)?)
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
