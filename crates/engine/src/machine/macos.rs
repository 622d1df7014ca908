//! Untested: this has only been type-checked.
#![allow(unsafe_code)]

use std::ffi::CStr;

use super::Pressure;

pub fn peak_resident_bytes() -> u64 {
    let mut usage = std::mem::MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the call writes one `rusage`, for which zeros are valid too.
    let usage = unsafe {
        libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr());
        usage.assume_init()
    };
    usage.ru_maxrss as u64
}

/// The colour of Activity Monitor's graph. Compression keeps the free memory from showing it.
pub fn pressure() -> Pressure {
    match number(c"kern.memorystatus_vm_pressure_level") {
        Some(2) => Pressure::Raised,
        Some(4) => Pressure::Critical,
        _ => Pressure::Normal,
    }
}

pub fn performance_cores() -> Option<usize> {
    number(c"hw.perflevel0.physicalcpu")?.try_into().ok()
}

fn number(name: &CStr) -> Option<i32> {
    let (mut value, mut bytes, nothing) = (0_i32, size_of::<i32>(), std::ptr::null_mut());
    // SAFETY: the call writes at most `bytes` bytes to `value`, and sets nothing.
    let status = unsafe {
        libc::sysctlbyname(name.as_ptr(), (&raw mut value).cast(), &raw mut bytes, nothing, 0)
    };
    (status == 0).then_some(value)
}
