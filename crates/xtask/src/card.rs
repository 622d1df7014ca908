//! The cases on an NVIDIA card, and its memory as seen from outside.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

/// A budget on the card, and perhaps one way to hold llama.cpp to it.
#[derive(Clone)]
pub struct Card {
    pub bytes: u64,
    pub llama_flags: Option<String>,
}

impl Card {
    pub fn parse(text: &str) -> Result<Self> {
        let (size, flags) =
            text.split_once(':').map_or((text, None), |(size, flags)| (size, Some(flags)));
        Ok(Self { bytes: crate::bytes(size)?, llama_flags: flags.map(str::to_owned) })
    }
}

/// Also gives the most that any card held meanwhile, whoever used it.
pub fn watched<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
    let mut smi = Command::new("nvidia-smi")
        .args(["--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"])
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run nvidia-smi, which --card needs. Install NVIDIA's driver")?;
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
    Ok((result?, mebibytes.context("nvidia-smi reported no card's memory")? << 20))
}
