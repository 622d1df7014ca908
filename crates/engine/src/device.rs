//! The devices that a choice of back end allows.

use spillway_cpu::Cpu;
use spillway_ops::Device;

use crate::{Backend, Error, ErrorKind, Fix, Options, Result, Setting, machine};

const MAXIMUM_THREADS: usize = 256;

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

/// The back end that `device` belongs to.
pub fn backend_of(device: &dyn Device) -> Backend {
    device.backend().parse().unwrap_or(Backend::Cpu)
}

/// What opens `device` anew.
pub fn finder(device: &dyn Device, options: &Options) -> FindDevice {
    let (backend, options) = (backend_of(device), options.clone());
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
        Backend::Cuda => Box::new(cuda(options)?),
        #[cfg(not(all(feature = "cuda", feature = "gpu")))]
        _ => {
            let name = backend.name();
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

#[cfg(feature = "cuda")]
fn cuda(options: &Options) -> Result<spillway_cuda::Cuda> {
    /// The card waits out each copy in a kernel, which a display's watchdog must not end.
    const SLOWEST_BUS: u64 = 100_000_000;
    if options.bus_bytes_per_second.is_some_and(|rate| rate < SLOWEST_BUS) {
        let message = "the bus cannot be paced so slowly. Use 100MB a second or more.";
        return Err(Error::new(ErrorKind::Request, message));
    }
    let processor = spillway_cuda::Processor::new(threads(options)?);
    let cuda = spillway_cuda::Cuda::find()?.helped_by(processor, options.cpu_share);
    Ok(cuda.paced(options.bus_bytes_per_second))
}
