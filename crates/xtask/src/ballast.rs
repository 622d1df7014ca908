//! Holds another program to some memory, by taking the rest of the machine's. Unlike a control
//! group, this needs no privileges.

use anyhow::{Context, Result, ensure};
use spillway_store::Region;

use crate::watch::proc_bytes;

/// The memory is given back when the result is dropped.
pub fn leave_only(bytes: u64) -> Result<Region> {
    let machine = |name| proc_bytes("/proc/meminfo", name).context("cannot read /proc/meminfo");
    ensure!(machine("SwapTotal")? == 0, "taking the memory needs a machine with swap turned off");
    let taken_bytes = machine("MemAvailable")?.checked_sub(bytes);
    let mut ballast = Region::new(taken_bytes.context("less than that is free")? as usize)?;
    ballast.fill(1);
    Ok(ballast)
}
