//! A fresh process, and its footprint as seen from outside.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

const INTERVAL: Duration = Duration::from_millis(500);

/// A line of `/proc` in kB, as bytes.
pub fn proc_bytes(file: &str, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

fn cached_bytes(files: &[PathBuf]) -> Result<u64> {
    if files.is_empty() {
        return Ok(0);
    }
    let mut fincore = Command::new("fincore");
    fincore.args(["--bytes", "--noheadings", "--output", "RES", "--"]).args(files);
    let output = fincore.output().context("cannot run fincore. Install util-linux-extra")?;
    ensure!(output.status.success(), "fincore failed");
    String::from_utf8(output.stdout)?.split_whitespace().map(|size| Ok(size.parse::<u64>()?)).sum()
}

/// Runs `command`, and kills it when `drive` returns or the time is up. Gives the peak of its
/// resident memory. The page cache of `files` starts empty and counts too, except for
/// the pages that the process maps.
pub fn watched<T>(
    command: &mut Command,
    files: &[PathBuf],
    timeout: Duration,
    drive: impl FnOnce(&mut Child) -> Result<T>,
) -> Result<(T, u64)> {
    for path in files {
        spillway_store::pages::sync_and_drop(&File::open(path)?)?;
    }
    // So that a missing `fincore` does not cost a whole run.
    cached_bytes(files)?;
    let mut child = (command.stdin(Stdio::null()).spawn())
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let (id, status) = (Pid::from_child(&child), format!("/proc/{}/status", child.id()));
    let (running, ended) = mpsc::channel::<()>();
    let watch = move || {
        let (deadline, mut peak_bytes) = (Instant::now() + timeout, 0);
        loop {
            let [peak, mapped] =
                ["VmHWM", "RssFile"].map(|name| proc_bytes(&status, name).unwrap_or(0));
            let cached = cached_bytes(files)?;
            peak_bytes = peak_bytes.max(peak + cached.saturating_sub(mapped));
            if ended.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout) {
                return Ok(peak_bytes);
            }
            // Nobody has waited for the child yet, so the id is still its own.
            let is_late = Instant::now() > deadline && kill_process(id, Signal::KILL).is_ok();
            ensure!(!is_late, "stopped after {} s", timeout.as_secs());
        }
    };
    let (result, peak_bytes) = std::thread::scope(|scope| {
        let watcher = scope.spawn(watch);
        let result = drive(&mut child);
        drop(running);
        (result, watcher.join().expect("it does not panic"))
    });
    child.kill()?;
    child.wait()?;
    let peak_bytes = peak_bytes?;
    Ok((result?, peak_bytes))
}
