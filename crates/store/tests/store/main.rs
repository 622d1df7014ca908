#[cfg(target_os = "linux")]
mod changes;
mod disk;
#[cfg(target_os = "linux")]
mod page_cache;
mod slots;
mod streaming;
mod traces;
