//! The devices that a choice of back end allows.

use std::sync::atomic::{AtomicU64, Ordering};

use spillway_cpu::Cpu;
use spillway_ops::Device;

use crate::{Backend, Error, ErrorKind, Options, Result, machine};

const MAXIMUM_THREADS: usize = 256;

/// A driver's memory is counted in whole steps, so that the plan is the same from run to run.
const DRIVER_STEP_BYTES: u64 = 16 << 20;

pub fn threads(options: &Options) -> Result<usize> {
    match options.threads {
        None => Ok(machine::cores().min(MAXIMUM_THREADS)),
        Some(threads @ 1..=MAXIMUM_THREADS) => Ok(threads),
        Some(threads) => {
            let message =
                format!("--threads {threads} is out of range. Use 1 to {MAXIMUM_THREADS}.");
            Err(Error::new(ErrorKind::Request, message))
        }
    }
}

/// Calls `plan` with the device that `options` ask for, and with the bytes that looking for
/// another has left resident. `auto` tries a hardware GPU first.
pub fn choose<T>(options: &Options, plan: impl Fn(Box<dyn Device>, u64) -> Result<T>) -> Result<T> {
    // Not every driver unloads, and only the first search shows what it took.
    static DRIVER_BYTES: AtomicU64 = AtomicU64::new(0);

    let threads = threads(options)?;
    if options.backend != Backend::Cpu {
        let before_bytes = machine::resident_bytes();
        let found = gpu(options.backend == Backend::Gpu);
        let taken_bytes = machine::resident_bytes().saturating_sub(before_bytes);
        DRIVER_BYTES.fetch_max(taken_bytes.next_multiple_of(DRIVER_STEP_BYTES), Ordering::Relaxed);
        // Someone who sized the card's budget wants to hear why it does not work.
        let insists =
            options.backend == Backend::Gpu || found.is_ok() && options.gpu_memory.is_some();
        let planned = found.and_then(|gpu| plan(gpu, 0));
        if insists || planned.is_ok() {
            return planned;
        }
    }
    let driver_bytes =
        if options.backend == Backend::Auto { DRIVER_BYTES.load(Ordering::Relaxed) } else { 0 };
    plan(Box::new(Cpu::new(threads)?), driver_bytes)
}

#[cfg(feature = "gpu")]
fn gpu(allow_software: bool) -> Result<Box<dyn Device>> {
    Ok(Box::new(spillway_gpu::Gpu::find(allow_software)?))
}

#[cfg(not(feature = "gpu"))]
fn gpu(_: bool) -> Result<Box<dyn Device>> {
    let message =
        "this build has no GPU back end. Use --backend cpu, or build with the gpu feature.";
    Err(Error::new(ErrorKind::Device, message))
}
