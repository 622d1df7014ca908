//! Makes the memory that decoding borrowed go back to the system.

/// Once glibc has freed a large block, it serves blocks of that size from a heap that it seldom
/// shrinks. The expert cache could then not have its memory back. Setting the threshold ends that.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub fn return_large_blocks() {
    use std::ffi::c_int;

    const M_MMAP_THRESHOLD: c_int = -3;
    const THRESHOLD_BYTES: c_int = 128 << 10;
    // SAFETY: this is the function's signature. It takes the allocator's lock, and any value is valid.
    unsafe extern "C" {
        safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
    }
    mallopt(M_MMAP_THRESHOLD, THRESHOLD_BYTES);
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn return_large_blocks() {}
