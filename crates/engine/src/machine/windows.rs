//! This has run only under Wine.
#![allow(unsafe_code)]

use std::collections::BTreeSet;

use windows_sys::Win32::Foundation::CloseHandle;
use windows_sys::Win32::System::Memory::{
    CreateMemoryResourceNotification, LowMemoryResourceNotification,
    QueryMemoryResourceNotification,
};
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{
    GetSystemCpuSetInformation, SYSTEM_CPU_SET_INFORMATION,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

pub use super::portable::{free_bytes, resident_bytes};
use super::{Cores, Pressure};

const MOST_PROCESSORS: usize = 1024;

pub fn peak_resident_bytes() -> u64 {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let bytes = size_of_val(&counters) as u32;
    // SAFETY: the call writes at most `bytes` bytes to `counters`.
    unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &raw mut counters, bytes) };
    counters.PeakWorkingSetSize as u64
}

pub fn pressure() -> Pressure {
    let mut is_low = 0;
    // SAFETY: the query writes only `is_low`, and both later calls refuse a handle that is null.
    unsafe {
        let notice = CreateMemoryResourceNotification(LowMemoryResourceNotification);
        QueryMemoryResourceNotification(notice, &raw mut is_low);
        CloseHandle(notice);
    }
    if is_low == 0 { Pressure::Normal } else { Pressure::Critical }
}

/// The cores of the highest class are the fast ones.
pub fn cores() -> Option<Cores> {
    const RECORD_BYTES: usize = size_of::<SYSTEM_CPU_SET_INFORMATION>();
    let (mut records, mut bytes) =
        (vec![SYSTEM_CPU_SET_INFORMATION::default(); MOST_PROCESSORS], 0);
    let (start, room) = (records.as_mut_ptr(), (MOST_PROCESSORS * RECORD_BYTES) as u32);
    // SAFETY: the call writes at most `room` bytes from `start`.
    let status =
        unsafe { GetSystemCpuSetInformation(start, room, &raw mut bytes, GetCurrentProcess(), 0) };
    records.truncate(bytes as usize / RECORD_BYTES);
    if status == 0 || records.iter().any(|record| record.Size as usize != RECORD_BYTES) {
        return None;
    }
    // SAFETY: the union has this one member, of plain numbers.
    let processors = records.iter().map(|record| unsafe { record.Anonymous.CpuSet });
    let cores: BTreeSet<_> =
        processors.map(|one| (one.EfficiencyClass, one.Group, one.CoreIndex)).collect();
    let highest = cores.last()?.0;
    let fast = cores.iter().filter(|core| core.0 == highest).count();
    Some(Cores { fast, slow: cores.len() - fast })
}
