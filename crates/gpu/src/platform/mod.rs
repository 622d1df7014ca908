//! What wgpu does not offer: a card's free memory and arithmetic, allocations of exact size, buffers
//! over host memory, and a queue for copies. Each function gives `None` where the driver cannot, and the
//! caller falls back.
#![allow(unsafe_code)]

#[cfg(target_vendor = "apple")]
mod metal;
mod power;
#[cfg(target_vendor = "apple")]
mod residency;
#[cfg(not(target_vendor = "apple"))]
mod transfers;
#[cfg(not(target_vendor = "apple"))]
mod unchecked;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

use crate::driver::Buffer;

pub use power::on_battery;
#[cfg(target_vendor = "apple")]
pub use {metal::*, residency::Residency};
#[cfg(not(target_vendor = "apple"))]
pub use {transfers::copy_queue, vulkan::*};

/// Copies that run beside wgpu's work, in batches that are numbered from one. A failure is the
/// device's [fault](crate::driver::Fault).
pub trait CopyQueue: Send {
    /// # Safety
    /// Both ranges must lie in their buffers, which must outlive the copy. No work may use the
    /// destination until the copy has been waited for.
    unsafe fn copy(&mut self, from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize);

    /// Starts the copies so far, and gives the last batch.
    fn submit(&mut self) -> u64;

    /// Holds wgpu's next submission back until a batch has ended.
    fn hold_work(&self, batch: u64);

    fn has_passed(&self, batch: u64, wait: bool) -> bool;
}

/// Turns off Mesa's layer for ordering adapters. Where there is no desktop it prints errors of its
/// own, and [`crate::Gpu::find`] orders the adapters anyway.
///
/// The switch is an environment variable, so this does nothing once a second thread has started.
/// A program that starts threads before it looks for a GPU should call it first.
pub fn quiet_drivers() {
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        // SAFETY: there is no other thread that could be reading the environment.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}
