//! This has run only under Wine.

use std::fs::File;
use std::io;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::path::Path;
use std::ptr::{null, null_mut};

use spillway_formats::Stamp;
use windows_sys::Win32::Foundation::{ERROR_HANDLE_EOF, ERROR_IO_PENDING};
use windows_sys::Win32::Storage::FileSystem::{
    BY_HANDLE_FILE_INFORMATION, FILE_BASIC_INFO, FILE_FLAG_NO_BUFFERING, FILE_FLAG_OVERLAPPED,
    FILE_FLAG_RANDOM_ACCESS, FILE_SHARE_DELETE, FILE_SHARE_READ, FileBasicInfo,
    GetDiskFreeSpaceExW, GetDriveTypeW, GetFileInformationByHandle, GetFileInformationByHandleEx,
    GetVolumeInformationByHandleW, GetVolumePathNameW, ReadFile,
};
use windows_sys::Win32::System::IO::{DeviceIoControl, GetOverlappedResult, OVERLAPPED};
use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc, VirtualFree,
};
use windows_sys::Win32::System::Threading::CreateEventW;
use windows_sys::Win32::System::WindowsProgramming::DRIVE_REMOTE;

use crate::Access;
use crate::pages::Space;

/// The file is overlapped, since the reads of any other kind wait for each other. So only
/// [`read_at`] may read it. Nobody can write to it while it is open.
pub fn open(path: &Path, access: Access) -> io::Result<File> {
    let caching = match access {
        Access::Direct | Access::Mixed => FILE_FLAG_NO_BUFFERING,
        Access::Buffered => FILE_FLAG_RANDOM_ACCESS,
    };
    let sharing = FILE_SHARE_READ | FILE_SHARE_DELETE;
    File::options()
        .read(true)
        .share_mode(sharing)
        .custom_flags(FILE_FLAG_OVERLAPPED | caching)
        .open(path)
}

pub fn may_buffer(_: &File) -> bool {
    false
}

pub fn stamp(file: &File) -> io::Result<Stamp> {
    /// Times are counted in these, from 1601.
    const TICKS_PER_SECOND: i64 = 10_000_000;
    const SECONDS_BEFORE_1970: i64 = 11_644_473_600;
    let (mut ids, mut times) = (BY_HANDLE_FILE_INFORMATION::default(), FILE_BASIC_INFO::default());
    let (handle, bytes) = (file.as_raw_handle(), size_of_val(&times) as u32);
    // SAFETY: the handle is open, and each call writes only the structure that it is given.
    unsafe {
        check(GetFileInformationByHandle(handle, &raw mut ids))?;
        check(GetFileInformationByHandleEx(handle, FileBasicInfo, (&raw mut times).cast(), bytes))?;
    }
    let seconds = times.ChangeTime / TICKS_PER_SECOND - SECONDS_BEFORE_1970;
    Ok(Stamp {
        changed: (seconds, times.ChangeTime % TICKS_PER_SECOND * 100),
        inode: u64::from(ids.nFileIndexHigh) << 32 | u64::from(ids.nFileIndexLow),
        ..file.metadata()?.into()
    })
}

pub fn keeps_change_time(file: &File) -> bool {
    let (handle, mut name, none) = (file.as_raw_handle(), [0; 32], null_mut());
    // SAFETY: the handle is open, and the call is told how long `name` is.
    let status = unsafe {
        let (room, length) = (name.as_mut_ptr(), name.len() as u32);
        GetVolumeInformationByHandleW(handle, null_mut(), 0, none, none, none, room, length)
    };
    status != 0 && ["NTFS", "ReFS"].iter().any(|kind| name.starts_with(&wide(Path::new(kind))))
}

/// There is nothing to watch for, since [`open`] keeps writers out.
pub struct Watch;

impl Watch {
    pub fn new<'a>(_: impl Iterator<Item = &'a File>) -> Self {
        Self
    }

    pub fn written(&mut self) -> Option<usize> {
        None
    }

    pub fn rules_out_writes(&mut self, _: usize, _: &File, _: bool) -> bool {
        true
    }
}

pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    // SAFETY: the call takes no memory of ours.
    let event = non_null(unsafe { CreateEventW(null(), 1, 0, null()) })?;
    // SAFETY: the handle is new, and nothing else closes it.
    let event = unsafe { OwnedHandle::from_raw_handle(event) };
    let mut request = OVERLAPPED { hEvent: event.as_raw_handle(), ..OVERLAPPED::default() };
    request.Anonymous.Anonymous.Offset = offset as u32;
    request.Anonymous.Anonymous.OffsetHigh = (offset >> 32) as u32;
    let (handle, wanted, mut count) = (file.as_raw_handle(), buffer.len().min(1 << 30) as u32, 0);
    let is = |error: &io::Error, code: u32| error.raw_os_error() == Some(code as i32);
    // SAFETY: a read that starts is waited for, so the buffer and the request outlive it.
    let outcome = unsafe {
        match check(ReadFile(handle, buffer.as_mut_ptr(), wanted, null_mut(), &raw mut request)) {
            Err(error) if !is(&error, ERROR_IO_PENDING) => Err(error),
            _ => check(GetOverlappedResult(handle, &raw const request, &raw mut count, 1)),
        }
    };
    match outcome {
        Err(error) if is(&error, ERROR_HANDLE_EOF) => Ok(0),
        outcome => outcome.map(|()| count as usize),
    }
}

pub fn write_out(file: &File) -> io::Result<()> {
    file.sync_data()
}

/// Caching is chosen when a file is opened.
pub fn avoid_cache(_: &File) {}

/// There is no call that drops a file's pages.
pub fn drop_pages(_: &File, _: u64, _: u64) {}

/// Address space, which does not count against the commit limit.
pub fn map(bytes: usize) -> io::Result<*mut u8> {
    // SAFETY: the system picks the address, so no existing mapping is touched.
    non_null(unsafe { VirtualAlloc(null(), bytes, MEM_RESERVE, PAGE_READWRITE) }.cast())
}

/// Makes pages usable. They count against the commit limit at once, and take memory when written.
///
/// # Safety
/// The range must be whole pages of a [`map`].
pub unsafe fn commit(start: *mut u8, bytes: usize) -> io::Result<()> {
    // SAFETY: by the caller's promise. Pages that are committed already keep their contents.
    non_null(unsafe { VirtualAlloc(start.cast(), bytes, MEM_COMMIT, PAGE_READWRITE) }).map(drop)
}

/// # Safety
/// The range must be a whole [`map`], and never be used again.
pub unsafe fn unmap(start: *mut u8, _: usize) {
    // SAFETY: by the caller's promise.
    unsafe { VirtualFree(start.cast(), 0, MEM_RELEASE) };
}

/// # Safety
/// The range must be whole pages of a [`map`], which nothing is using.
pub unsafe fn release(start: *mut u8, bytes: usize) -> io::Result<()> {
    // SAFETY: by the caller's promise.
    check(unsafe { VirtualFree(start.cast(), bytes, MEM_DECOMMIT) })
}

/// # Safety
/// It does nothing: large pages need a privilege, and can never be given back.
pub unsafe fn prefer_huge_pages(_: *mut u8, _: usize) {}

pub fn allow_holes(file: &File) -> io::Result<()> {
    let (handle, mut count) = (file.as_raw_handle(), 0);
    // SAFETY: the handle is open, and the call writes only `count`.
    check(unsafe {
        DeviceIoControl(
            handle,
            FSCTL_SET_SPARSE,
            null(),
            0,
            null_mut(),
            0,
            &raw mut count,
            null_mut(),
        )
    })
}

pub fn file_limit_bytes() -> u64 {
    u64::MAX
}

pub fn space(folder: &Path) -> Option<Space> {
    let (name, mut free_bytes, mut total_bytes) = (wide(folder), 0, 0);
    // SAFETY: the name ends in a zero, and the call writes only the two numbers.
    let status = unsafe {
        GetDiskFreeSpaceExW(name.as_ptr(), &raw mut free_bytes, &raw mut total_bytes, null_mut())
    };
    check(status).ok().map(|()| Space { free_bytes, total_bytes })
}

pub fn is_remote(path: &Path) -> bool {
    let (name, mut root) = (wide(path), [0; 1024]);
    // SAFETY: both names end in a zero, and the call is told how long `root` is.
    unsafe {
        GetVolumePathNameW(name.as_ptr(), root.as_mut_ptr(), root.len() as u32) != 0
            && GetDriveTypeW(root.as_ptr()) == DRIVE_REMOTE
    }
}

fn wide(path: &Path) -> Vec<u16> {
    path.as_os_str().encode_wide().chain([0]).collect()
}

fn check(status: i32) -> io::Result<()> {
    if status == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn non_null<T>(pointer: *mut T) -> io::Result<*mut T> {
    check((!pointer.is_null()).into()).map(|()| pointer)
}

#[cfg(test)]
mod tests {
    use windows_sys::Win32::System::Memory::{MEMORY_BASIC_INFORMATION, VirtualQuery};

    use crate::Region;

    /// The length of the run of committed pages that the region starts with, and that has no other.
    fn committed_bytes(region: &Region) -> usize {
        let run_at = |offset: usize| {
            let (mut run, start) = (MEMORY_BASIC_INFORMATION::default(), region.as_ptr());
            // SAFETY: the call writes only `run`.
            unsafe { VirtualQuery(start.add(offset).cast(), &raw mut run, size_of_val(&run)) };
            (run.State == super::MEM_COMMIT, run.RegionSize)
        };
        let bytes = if let (true, bytes) = run_at(0) { bytes } else { 0 };
        assert!(bytes + run_at(bytes).1 >= 1 << 30);
        bytes
    }

    #[test]
    fn a_region_commits_only_what_is_in_use() {
        let mut region = Region::reserve(1 << 30).unwrap();
        assert_eq!(committed_bytes(&region), 0);
        for (bytes, grains) in [(1, 1), (9 << 20, 5), (4 << 20, 2), (0, 0), (3 << 20, 2)] {
            region.resize(bytes).unwrap();
            region.fill(1);
            assert_eq!(committed_bytes(&region), grains * Region::GRAIN);
        }
    }
}
