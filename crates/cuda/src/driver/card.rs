//! The card, its context and its code.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUfunction_attribute as Property, CUresult,
};
use spillway_ops::{Error, Remedy, Result};

use super::budgets::Budgets;

/// CUDA 12.0, which reads the PTX and has every call that is made here, but the next one's.
const OLDEST_DRIVER: i32 = 12_000;
/// The driver and the card from which a graph's kernels can overlap.
const OVERLAPPING_DRIVER: i32 = 12_030;
const OVERLAPPING_CAPABILITY: (usize, usize) = (9, 0);
const OLDEST_CAPABILITY: (usize, usize) = (7, 5);
/// The shared memory of a block on the oldest cards.
const SHARED_BYTES: i32 = 64 << 10;
/// The end of the instruction with which a kernel asks for matrix units, and the other answer.
pub const HAS_MATRIX_UNITS: &str = "1; //matrix units";
const LACKS_MATRIX_UNITS: &str = "0; //matrix units";

/// A kernel, valid as long as its card.
#[derive(Clone, Copy, Default)]
pub struct Function(pub(super) usize);

/// The first card that `CUDA_VISIBLE_DEVICES` leaves.
pub struct Card {
    pub(super) device: sys::CUdevice,
    context: sys::CUcontext,
    /// By name, and by whether they use matrix units.
    modules: Mutex<Vec<((&'static str, bool), sys::CUmodule)>>,
    pub name: String,
    pub capability: (usize, usize),
    pub multiprocessors: usize,
    pub has_matrix_units: bool,
    pub budgets: Budgets,
    /// Whether a kernel in a graph starts before those ahead of it have ended.
    pub(super) overlaps: bool,
    /// The most threads that run at once.
    threads: usize,
}

// SAFETY: the driver is thread-safe, and every call first makes the context current.
unsafe impl Send for Card {}
// SAFETY: as above.
unsafe impl Sync for Card {}

impl Card {
    /// Everything in the process shares one, so that the kernels are translated once.
    pub fn open() -> Result<Arc<Self>> {
        static OPEN: Mutex<Weak<Card>> = Mutex::new(Weak::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let card = open.upgrade().map_or_else(|| Self::new().map(Arc::new), Ok)?;
        *open = Arc::downgrade(&card);
        Ok(card)
    }

    fn new() -> Result<Self> {
        let driver = start_driver()?;
        let (mut device, mut context, mut name) = (0, null_mut(), [0u8; 256]);
        // SAFETY: both write to locals, and the second leaves the name's last zero alone.
        unsafe {
            check(sys::cuDeviceGet(&mut device, 0))?;
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: it writes to a local.
            check(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) })
                .map(|()| value as usize)
        };
        let capability = (
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        );
        let suits = capability >= OLDEST_CAPABILITY
            && attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 0
            && attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? != 0;
        if !suits {
            return Err(Error::device(
                format!(
                    "the CUDA back end needs a discrete card of compute capability 7.5 or later, with virtual memory management, and {name} is not one."
                ),
                [Remedy::Backend("gpu"), Remedy::Backend("cpu")],
            ));
        }
        let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let threads = multiprocessors
            * attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
        let budgets = Budgets::find([
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
        ]);
        // SAFETY: it writes to a local, and `drop` releases the context.
        check(unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, device) })?;
        let (name, modules) = (name.into_owned(), Mutex::default());
        let overlaps = driver >= OVERLAPPING_DRIVER && capability >= OVERLAPPING_CAPABILITY;
        let has_matrix_units = has_matrix_units(&name, capability);
        let card = Self {
            device,
            context,
            modules,
            name,
            capability,
            multiprocessors,
            has_matrix_units,
            budgets,
            overlaps,
            threads,
        };
        // No kernel here has a stack, and the default sets a kilobyte aside for every thread.
        // SAFETY: the driver raises the limit again for a kernel that needs more.
        let _ = card.call(|| unsafe { sys::cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, 0) });
        Ok(card)
    }

    /// Makes a call into the driver, on whichever thread this is.
    pub(super) fn call(&self, call: impl FnOnce() -> CUresult) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        check(unsafe { sys::cuCtxSetCurrent(self.context) })?;
        check(call())
    }

    /// The memory that this process can still have, and all of it.
    pub fn memory_bytes(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes to locals.
        self.call(|| unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok((self.budgets.usable_bytes(free), total))
    }

    /// What the driver has set aside for the stacks of all threads.
    pub fn stack_bytes(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: it writes to a local.
        self.call(|| unsafe { sys::cuCtxGetLimit(&mut bytes, sys::CUlimit::CU_LIMIT_STACK_SIZE) })?;
        Ok(bytes * self.threads)
    }

    /// A kernel of a module. The driver translates each module once, and keeps the result on disk.
    pub fn function(
        &self,
        module: (&'static str, &str),
        name: &str,
        matrix_units: bool,
    ) -> Result<Function> {
        let text = |text: &str| CString::new(text).expect("PTX has no zero bytes");
        let mut modules = self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        let known = modules.iter().find(|known| known.0 == (module.0, matrix_units));
        let mut handle = known.map_or(null_mut(), |known| known.1);
        if handle.is_null() {
            let answer = if matrix_units { HAS_MATRIX_UNITS } else { LACKS_MATRIX_UNITS };
            let ptx = module.1.replace(HAS_MATRIX_UNITS, answer);
            let ptx = text(&if self.overlaps { overlapping(&ptx) } else { ptx });
            // SAFETY: the text ends with a zero.
            self.call(|| unsafe { sys::cuModuleLoadData(&mut handle, ptx.as_ptr().cast()) })?;
            modules.push(((module.0, matrix_units), handle));
        }
        let (mut function, mut fixed_bytes, name) = (null_mut(), 0, text(name));
        let fixed = Property::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
        let dynamic = Property::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded, and the results go to locals.
        unsafe {
            self.call(|| sys::cuModuleGetFunction(&mut function, handle, name.as_ptr()))?;
            self.call(|| sys::cuFuncGetAttribute(&mut fixed_bytes, fixed, function))?;
            self.call(|| sys::cuFuncSetAttribute(function, dynamic, SHARED_BYTES - fixed_bytes))?;
        }
        Ok(Function(function as usize))
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        let modules =
            std::mem::take(self.modules.get_mut().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: every stream and allocation holds the card, so none is left.
        unsafe {
            modules.into_iter().for_each(|module| _ = self.call(|| sys::cuModuleUnload(module.1)));
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

/// The chips TU116 and TU117 take the matrix instructions, but run them slowly on other units.
/// Only a card's name tells them from the rest of their generation.
fn has_matrix_units(name: &str, capability: (usize, usize)) -> bool {
    const WITHOUT: [&str; 11] = [
        "GTX", "MX450", "MX550", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000", "30HX",
    ];
    capability != (7, 5) || !name.split(' ').any(|word| WITHOUT.contains(&word))
}

/// Turns on the instructions that `hardware.cuh` marks.
fn overlapping(ptx: &str) -> String {
    ptx.replacen(".target sm_75", ".target sm_90", 1).replace("//sm_90 ", "")
}

/// Gives the driver's version. The bindings panic on a library or a call that is missing, so both
/// are ruled out first.
fn start_driver() -> Result<i32> {
    let refuse = |cause: &str, advice| Err(failure(cause, advice));
    // SAFETY: loading the library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return refuse("NVIDIA's driver (libcuda) was not found.", "install it");
    }
    let mut version = 0;
    // SAFETY: every driver has both calls, and the first writes to a local.
    match unsafe { (sys::cuDriverGetVersion(&mut version), sys::cuInit(0)) } {
        (_, CUresult::CUDA_ERROR_NO_DEVICE) => {
            refuse("NVIDIA's driver sees no card.", "check nvidia-smi and CUDA_VISIBLE_DEVICES")
        }
        (_, CUresult::CUDA_SUCCESS) if version >= OLDEST_DRIVER => Ok(version),
        (_, CUresult::CUDA_SUCCESS) => refuse(
            "NVIDIA's driver is too old for the CUDA back end.",
            "install release 525 or later",
        ),
        (_, code) => refuse(
            &format!("NVIDIA's driver did not start (error {}).", code as u32),
            "check nvidia-smi",
        ),
    }
}

fn check(result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            let close = Remedy::Advice("close other programs that use it");
            Err(Error::device("the card is out of memory.", [close, Remedy::LessCardMemory]))
        }
        code => {
            let mut text = std::ptr::null();
            // SAFETY: the driver gives a static string, or leaves a null.
            let cause = unsafe {
                sys::cuGetErrorString(code, &mut text);
                if text.is_null() { c"unknown" } else { CStr::from_ptr(text) }
            };
            let (cause, code) = (cause.to_string_lossy(), code as u32);
            Err(failure(&format!("the card failed: {cause} (CUDA error {code})."), "start again"))
        }
    }
}

fn failure(cause: &str, advice: &'static str) -> Error {
    Error::device(cause, [Remedy::Advice(advice), Remedy::Backend("gpu"), Remedy::Backend("cpu")])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_small_chips_of_one_generation_lack_matrix_units() {
        for name in ["NVIDIA GeForce GTX 1660 SUPER", "NVIDIA GeForce MX450", "NVIDIA T1000 8GB"] {
            assert!(!has_matrix_units(name, (7, 5)), "{name}");
        }
        for name in ["NVIDIA GeForce RTX 2060", "Tesla T4", "Tesla T40", "Quadro RTX 4000"] {
            assert!(has_matrix_units(name, (7, 5)), "{name}");
        }
        assert!(has_matrix_units("NVIDIA GeForce MX570", (8, 6)));
    }
}
