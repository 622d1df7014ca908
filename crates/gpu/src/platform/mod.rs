//! What wgpu does not offer: a card's free memory and arithmetic, allocations of exact size, and
//! buffers over host memory. Each function gives `None` where the driver cannot, and the caller falls back.
#![allow(unsafe_code)]

#[cfg(target_vendor = "apple")]
mod metal;
mod power;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

#[cfg(target_vendor = "apple")]
pub use metal::*;
pub use power::on_battery;
#[cfg(not(target_vendor = "apple"))]
pub use vulkan::*;

/// Every buffer that a kernel can bind.
pub fn storage(bytes: usize) -> wgpu::BufferDescriptor<'static> {
    use wgpu::BufferUsages as Usages;
    let usage = Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST;
    wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false }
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
