//! The devices that a choice of back end allows.

use spillway_cpu::Cpu;
use spillway_ops::Device;

use crate::{Backend, Error, ErrorKind, Options, Result, machine};

const MAXIMUM_THREADS: usize = 256;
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
    let (threads, before_bytes) = (threads(options)?, machine::resident_bytes());
    match options.backend {
        Backend::Cpu => plan(Box::new(Cpu::new(threads)?), 0),
        Backend::Gpu => plan(gpu(true)?, 0),
        Backend::Auto => match gpu(false) {
            // Someone who sized the card's budget wants to hear why it does not work.
            Ok(gpu) if options.gpu_memory.is_some() => plan(gpu, 0),
            found => found.and_then(|gpu| plan(gpu, 0)).or_else(|_| {
                // Not every driver unloads. Whole steps keep the plan the same from run to run.
                let left_bytes = machine::resident_bytes().saturating_sub(before_bytes);
                plan(Box::new(Cpu::new(threads)?), left_bytes.next_multiple_of(DRIVER_STEP_BYTES))
            }),
        },
    }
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
