//! The devices that a choice of back end allows.

use std::sync::atomic::{AtomicU64, Ordering};

use spillway_cpu::Cpu;
use spillway_ops::Device;

use crate::{Backend, Error, ErrorKind, Fix, KeyValueBits, Options, Result, Setting, machine};

const MAXIMUM_THREADS: usize = 256;

/// A driver's memory is counted in whole steps, so that the plan is the same from run to run.
const DRIVER_STEP_BYTES: u64 = 16 << 20;

/// Opens the device that a plan was made for.
pub type FindDevice = Box<dyn Fn() -> Result<Box<dyn Device>> + Send>;

pub fn threads(options: &Options) -> Result<usize> {
    match options.threads {
        None => Ok(machine::cores().min(MAXIMUM_THREADS)),
        Some(threads @ 1..=MAXIMUM_THREADS) => Ok(threads),
        Some(threads) => {
            let message = format!("{threads} is out of range. Use 1 to {MAXIMUM_THREADS}.");
            Err(Error::about(Setting::Threads, ErrorKind::Request, message))
        }
    }
}

/// What `auto` tries before the CPU, in order.
const PREFERRED: [Backend; 2] = [Backend::Cuda, Backend::Gpu];

/// Calls `plan` with the device that `options` ask for, and with the bytes that looking for
/// others has left resident.
pub fn choose<T>(options: &Options, plan: impl Fn(Box<dyn Device>, u64) -> Result<T>) -> Result<T> {
    // Not every driver unloads, and only the first search shows what it took.
    static DRIVER_BYTES: [AtomicU64; PREFERRED.len()] = [const { AtomicU64::new(0) }; _];

    // Only the CPU has eight bits, so no driver need be opened for them.
    if options.backend != Backend::Auto || options.key_value_bits == KeyValueBits::Eight {
        return plan(find(options.backend, options)?, 0);
    }
    let mut left_bytes = 0;
    for (backend, driver_bytes) in PREFERRED.into_iter().zip(&DRIVER_BYTES) {
        let before_bytes = machine::resident_bytes();
        let found = find(backend, options);
        let taken_bytes = machine::resident_bytes().saturating_sub(before_bytes);
        driver_bytes.fetch_max(taken_bytes.next_multiple_of(DRIVER_STEP_BYTES), Ordering::Relaxed);
        // Someone who sized the card's budget wants to hear why it does not work.
        let insists = found.is_ok() && options.gpu_memory.is_some();
        let planned = found.and_then(|device| plan(device, left_bytes));
        if insists || planned.is_ok() {
            return planned;
        }
        left_bytes += driver_bytes.load(Ordering::Relaxed);
    }
    plan(find(Backend::Cpu, options)?, left_bytes)
}

/// What opens `device` anew.
pub fn finder(device: &dyn Device, options: &Options) -> FindDevice {
    let backend = match device.backend() {
        "cuda" => Backend::Cuda,
        "gpu" => Backend::Gpu,
        _ => Backend::Cpu,
    };
    let options = options.clone();
    Box::new(move || find(backend, &options))
}

/// The device of one back end.
pub fn find(backend: Backend, options: &Options) -> Result<Box<dyn Device>> {
    let mut device: Box<dyn Device> = match backend {
        Backend::Auto | Backend::Cpu => Box::new(Cpu::new(threads(options)?)?),
        // A software adapter is taken only when the back end is asked for by name.
        #[cfg(feature = "gpu")]
        Backend::Gpu => Box::new(spillway_gpu::Gpu::find(options.backend == backend)?),
        #[cfg(feature = "cuda")]
        Backend::Cuda => Box::new(spillway_cuda::Cuda::find()?),
        #[cfg(not(all(feature = "cuda", feature = "gpu")))]
        _ => {
            let name = format!("{backend:?}").to_lowercase();
            let error =
                Error::new(ErrorKind::Device, format!("this build has no {name} back end."));
            let rebuild = Fix::other(format!("build with the {name} feature"));
            return Err(error.fixed_by([Fix::set(Setting::Backend, "auto"), rebuild]));
        }
    };
    if !device.set_key_value_bits(options.key_value_bits) {
        let message =
            format!("the {} back end keeps keys and values only in 16 bits.", device.backend());
        let fixes = [Fix::set(Setting::Backend, "cpu"), Fix::set(Setting::KeyValueBits, 16)];
        return Err(Error::new(ErrorKind::Device, message).fixed_by(fixes));
    }
    Ok(device)
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use std::cell::RefCell;

    use spillway_formats::{Encoding, Float, Matrix};
    use spillway_ops::Manifest;

    use super::*;

    #[test]
    #[ignore = "needs an NVIDIA card or the emulated driver"]
    fn auto_goes_from_cuda_on_to_the_cpu_if_a_decoder_is_missing() {
        let encoding = Encoding::Affine { bits: 7, group: 32, float: Float::F16 };
        let matrix = Matrix::new(1, 32, encoding);
        let manifest = Manifest { matrices: vec![matrix], ..Manifest::default() };
        let tried = RefCell::new(Vec::new());
        let chosen = choose(&Options::default(), |device, _| {
            tried.borrow_mut().push(device.backend());
            Ok(device.costs(&manifest)?)
        });
        assert!(matches!(tried.borrow()[..], ["cuda", .., "cpu"]), "{tried:?}");
        assert!(chosen.unwrap_err().to_string().contains("MLX 7-bit"));
    }
}
