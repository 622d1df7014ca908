//! Untested: this has only been type-checked.
#![allow(unsafe_code)]

use std::ffi::CStr;

use super::{Cores, Pressure, darwin};

pub fn free_bytes(_: &sysinfo::System) -> u64 {
    darwin::free_bytes(|name| number(name)?.try_into().ok()).unwrap_or(0)
}

/// The physical footprint, which Activity Monitor shows. The resident size leaves out Metal's
/// buffers, and whatever has been compressed.
pub fn resident_bytes() -> u64 {
    usage().map_or(0, |usage| usage.ri_phys_footprint)
}

pub fn peak_resident_bytes() -> u64 {
    usage().map_or(0, |usage| usage.ri_lifetime_max_phys_footprint)
}

fn usage() -> Option<libc::rusage_info_v4> {
    let mut usage = std::mem::MaybeUninit::<libc::rusage_info_v4>::zeroed();
    // SAFETY: for this flavour the call writes one `rusage_info_v4`, for which zeros are valid too.
    unsafe {
        let flavour = libc::RUSAGE_INFO_V4;
        let status = libc::proc_pid_rusage(libc::getpid(), flavour, usage.as_mut_ptr().cast());
        (status == 0).then(|| usage.assume_init())
    }
}

/// The colour of Activity Monitor's graph. Compression keeps the free memory from showing it.
pub fn pressure() -> Pressure {
    match number(c"kern.memorystatus_vm_pressure_level") {
        Some(2) => Pressure::Raised,
        Some(4) => Pressure::Critical,
        _ => Pressure::Normal,
    }
}

pub fn cores() -> Option<Cores> {
    darwin::cores(|name| {
        let mut value = [0; 64];
        read(name, &mut value).map(|bytes| value[..bytes].to_vec())
    })
}

fn number(name: &CStr) -> Option<i32> {
    let mut value = [0; 4];
    read(name, &mut value).map(|_| i32::from_ne_bytes(value))
}

/// Gives the length of the value.
fn read(name: &CStr, value: &mut [u8]) -> Option<usize> {
    let (mut bytes, nothing) = (value.len(), std::ptr::null_mut());
    // SAFETY: the call writes at most `bytes` bytes to `value`, and sets nothing.
    let status = unsafe {
        libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &raw mut bytes, nothing, 0)
    };
    (status == 0).then_some(bytes)
}
