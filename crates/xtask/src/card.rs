//! An NVIDIA card's memory, as seen from outside.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};

/// Also gives the most that any card held meanwhile, whoever used it, if `nvidia-smi` is there.
pub fn watched<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Option<u64>)> {
    let smi = Command::new("nvidia-smi")
        .args(["--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"])
        .stdout(Stdio::piped())
        .spawn();
    let Ok(mut smi) = smi else { return Ok((work()?, None)) };
    let lines = BufReader::new(smi.stdout.take().expect("it is piped")).lines();
    let peak =
        || lines.map_while(Result::ok).filter_map(|line| line.trim().parse::<u64>().ok()).max();
    let (result, mebibytes) = std::thread::scope(|scope| {
        let (reader, result) = (scope.spawn(peak), work());
        // Nobody has waited for it yet, so the id is still its own.
        let _ = kill_process(Pid::from_child(&smi), Signal::TERM);
        (result, reader.join().expect("it does not panic"))
    });
    smi.wait()?;
    Ok((result?, mebibytes.map(|mebibytes| mebibytes << 20)))
}
