//! The devices that a choice of back end allows.

use spillway_cpu::Cpu;
use spillway_ops::Device;

use crate::{Backend, Error, ErrorKind, Options, Result, machine};

const MAXIMUM_THREADS: usize = 256;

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

/// Calls `plan` with the device that `options` ask for. `auto` tries a hardware GPU first.
pub fn choose<T>(options: &Options, plan: impl Fn(Box<dyn Device>) -> Result<T>) -> Result<T> {
    let threads = threads(options)?;
    let on_cpu = || plan(Box::new(Cpu::new(threads)?));
    match options.backend {
        Backend::Cpu => on_cpu(),
        Backend::Gpu => plan(gpu(true)?),
        Backend::Auto => match gpu(false) {
            // Someone who sized the card's budget wants to hear why it does not work.
            Ok(gpu) if options.gpu_memory.is_some() => plan(gpu),
            found => found.and_then(&plan).or_else(|_| on_cpu()),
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
