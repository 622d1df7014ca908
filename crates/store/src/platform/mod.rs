//! What differs between systems: reading past the page cache, address space, facts about disks, and
//! telling a write to a file from a change to its names.
//! macOS is only type-checked, and Windows has run only under Wine.
#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
mod inotify;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_vendor = "apple")]
mod macos;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(target_os = "linux")]
pub use inotify::Watch;
#[cfg(target_os = "linux")]
pub use linux::*;
#[cfg(target_vendor = "apple")]
pub use macos::*;
#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;
