//! `spillway doctor --report`: one block for the owner of an untested machine to paste.
//!
//! Each step on a back end is a trial of its own, so a driver that crashes or hangs costs one line.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use spillway_engine::doctor::{self, Fault, Machine, Probe, Task, Trial, WEIGHT_BYTES, hardware};
use spillway_engine::{Backend, Bytes, Options};
use spillway_store::pages;

use super::forecast::{FLOATS, QUANTIZED};
use super::privacy::Privacy;
use super::self_test;
use crate::output::{Wait, explain, line, one_line};

/// One check may compile the products of every encoding.
const CHECK_PATIENCE: Duration = Duration::from_secs(300);
const PATIENCE: Duration = Duration::from_secs(60);

pub fn print(
    backends: &[(Backend, &str)],
    options: &Options,
    filter: &str,
    disk_folder: Result<PathBuf>,
) -> Result<()> {
    let checks = Vec::from_iter(self_test::chosen(filter)?.into_iter().map(|(name, _)| name));
    let report = Report(Privacy::here(disk_folder.as_deref().ok()));
    line("```text")?;
    report.row("Spillway", env!("CARGO_PKG_VERSION"))?;
    report.row("system", &hardware::system())?;
    report.row("processor", &hardware::processor())?;
    report.row("memory", &memory(options).unwrap_or_else(failed))?;
    report.row("disk", &disk_folder.and_then(|folder| disk(&folder)).unwrap_or_else(failed))?;
    for &(backend, name) in backends {
        report.backend(
            name,
            Trial { backend, options, patience: PATIENCE, has_room: true },
            &checks,
        )?;
    }
    line("```")
}

fn failed(error: anyhow::Error) -> String {
    format!("FAILED: {}", explain(&error))
}

fn memory(options: &Options) -> Result<String> {
    let Machine { total_bytes, free_bytes } = Machine::detect();
    let fresh = Bytes(doctor::fresh_memory(options, WEIGHT_BYTES)? as u64);
    Ok(format!("{}, {} free; new pages at {fresh}/s", Bytes(total_bytes), Bytes(free_bytes)))
}

fn disk(folder: &Path) -> Result<String> {
    let rate = Bytes(doctor::folder_disk(folder)? as u64);
    let free = pages::space(folder).map(|space| format!(", {} free", Bytes(space.free_bytes)));
    let kind = if pages::is_remote(folder) { "network or FUSE" } else { "local" };
    Ok(format!("{kind}{}; experts are read at {rate}/s", free.unwrap_or_default()))
}

struct Report(Privacy);

impl Report {
    fn row(&self, label: &str, text: &str) -> Result<()> {
        line(format_args!("{label:13}{}", one_line(&self.0.hide(text))))
    }

    fn backend(&self, name: &str, trial: Trial, checks: &[&str]) -> Result<()> {
        let facts = match trial.run(Task::Describe) {
            Ok(findings) => findings.facts,
            Err(fault) => return self.row(name, &format!("none: {fault}")),
        };
        for (number, (label, text)) in facts.iter().enumerate() {
            self.row(&if number == 0 { name.into() } else { format!("  {label}") }, text)?;
        }
        self.self_test(name, Trial { patience: CHECK_PATIENCE, ..trial }, checks)?;
        for encoding in [QUANTIZED, FLOATS] {
            let probe = Some(Probe::new(encoding, WEIGHT_BYTES));
            let text = match trial.run(Task::Vet { checks: Vec::new(), probe }) {
                Ok(findings) => String::from_iter(findings.speeds.map(|speeds| {
                    format!(
                        "weights at {}/s, or {:.1} billion multiply-adds a second",
                        Bytes(speeds.weight_bytes_per_second as u64),
                        speeds.multiply_adds_per_second / 1e9
                    )
                })),
                Err(fault) => format!("FAILED: {fault}"),
            };
            self.row(&format!("  {encoding}"), &text)?;
        }
        Ok(())
    }

    fn self_test(&self, name: &str, trial: Trial, checks: &[&str]) -> Result<()> {
        let (start, wait) = (Instant::now(), Wait::new());
        let (mut passed, mut faults) = (0, Vec::new());
        for (number, &check) in checks.iter().enumerate() {
            wait.show(&format!("Check {} of {} on {name}", number + 1, checks.len()));
            match trial.run(Task::Conform(check.into())) {
                Ok(_) => passed += 1,
                // Each of the rest might take as long.
                Err(fault @ Fault::Hung { .. }) => {
                    faults.push(format!("{check}: {fault}, so the later checks were left out"));
                    break;
                }
                Err(fault) => faults.push(format!("{check}: {fault}")),
            }
        }
        drop(wait);
        let (count, seconds) = (checks.len(), start.elapsed().as_secs());
        self.row("  self-test", &format!("{passed} of {count} checks passed, in {seconds} s"))?;
        faults.iter().try_for_each(|fault| self.row("  FAILED", fault))
    }
}
