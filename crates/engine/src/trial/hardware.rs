//! The system, the processor, an adapter and its driver, in words.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;
use std::{env, fs};

use spillway_ops::{Device, Manifest};
use sysinfo::{CpuRefreshKind, System};

use crate::{Backend, Bytes, device};

/// The operating system and its kernel, which hold a part of every driver, or all of it.
pub fn system() -> String {
    let name = System::long_os_version().unwrap_or_else(|| env::consts::OS.into());
    let kernel = System::kernel_version().unwrap_or_default();
    format!("{name}, kernel {kernel}, {}", env::consts::ARCH)
}

/// The processor's name, and its hardware threads.
pub fn processor() -> String {
    let mut system = System::new();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let name = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|name| !name.is_empty());
    format!("{}, {} hardware threads", name.unwrap_or("unnamed"), system.cpus().len())
}

/// For keeping it out of a report.
pub fn host_name() -> Option<String> {
    System::host_name()
}

/// The driver of an open device, and the arithmetic that it is used with.
pub(crate) fn driver(device: &dyn Device) -> String {
    let mut parts = vec![device.numerics()];
    // The version that CUDA tells stays the same through many releases of its driver.
    if device::backend_of(device) == Backend::Cuda {
        parts.extend(cuda_libraries().iter().filter_map(|path| stamp(path)));
    }
    parts.join(", ")
}

fn cuda_libraries() -> BTreeSet<PathBuf> {
    if cfg!(windows) {
        let library = |root| PathBuf::from(root).join("System32").join("nvcuda.dll");
        return env::var_os("SystemRoot").map(library).into_iter().collect();
    }
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let paths = maps.lines().filter_map(|line| line.get(line.find('/')?..));
    paths.filter(|path| path.contains("/libcuda.so")).map(PathBuf::from).collect()
}

/// A file's name, size and time, without its folder.
pub(crate) fn stamp(path: &Path) -> Option<String> {
    let (name, facts) = (path.file_name()?.display(), fs::metadata(path).ok()?);
    let seconds = facts.modified().ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs();
    Some(format!("{name} ({} bytes, time {seconds})", facts.len()))
}

/// What a report says of a device, by label.
pub(super) fn facts(device: Box<dyn Device>, allow_software: bool) -> Vec<(String, String)> {
    let backend = device::backend_of(&*device);
    let mut facts = vec![("device", device.description())];
    if backend != Backend::Cpu {
        facts.push(("driver", driver(&*device)));
    }
    let costs = device.costs(&Manifest::default()).unwrap_or_default();
    facts.extend(costs.card_bytes.map(|bytes| ("memory", format!("{} free", Bytes(bytes)))));
    facts.extend(
        costs.working_set_bytes.map(|bytes| ("memory", format!("{} of the host's", Bytes(bytes)))),
    );
    drop(device);
    if backend == Backend::Gpu {
        facts.extend(adapter_limits(allow_software).map(|limits| ("limits", limits)));
    }
    facts.into_iter().map(|(label, text)| (label.into(), text)).collect()
}

#[cfg(feature = "gpu")]
fn adapter_limits(allow_software: bool) -> Option<String> {
    let fields = format!("{:?}", spillway_gpu::Gpu::find(allow_software).ok()?.hardware());
    Some(fields.split_once("{ ")?.1.strip_suffix(" }")?.into())
}

#[cfg(not(feature = "gpu"))]
fn adapter_limits(_: bool) -> Option<String> {
    None
}
