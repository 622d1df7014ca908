//! `cargo xtask bench`: every case in turn, round after round, with the controls between the runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use spillway_cpu::Cpu;
use spillway_engine::Model;
use spillway_ops::Device;

use crate::arguments::Bench;
use crate::limits::{self, Probe};
use crate::measure::Meter;
use crate::results::{Results, Run, Series};
use crate::{charts, tables};

pub fn run(bench: &Bench) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "the benchmark reads /proc, so it runs only on Linux.");
    let hint = "Run `cargo build --release`, or give its path with --spillway.";
    ensure!(bench.spillway.is_file(), "{} is missing. {hint}", bench.spillway.display());
    if let Some(baseline) = &bench.baseline {
        ensure!(baseline.is_file(), "the baseline {} is missing.", baseline.display());
    }
    let mut cases = bench.cases();
    ensure!(!cases.is_empty(), "there is nothing to measure. Give --prompt-tokens a length.");
    let vocabulary = Model::open(&bench.model)?.vocabulary_size() as u32;
    let meter = Meter { bench, model_files: model_files(&bench.model)?, vocabulary };
    // The processor's speed says little about a card's.
    let has_controls = !bench.no_controls && bench.card.is_empty();
    let probe = has_controls.then(|| Probe::new(&meter.model_files[0], bench.threads()));
    let probe = probe.transpose()?;
    let control = || probe.as_ref().map(Probe::limits).transpose();

    let mut results = Results::of(series(bench)?);
    let mut before = control()?;
    for _ in 0..bench.rounds {
        for case in &cases {
            for _ in 0..=bench.retries {
                let outcome = meter.run(case).map_err(|error| format!("{error:#}"));
                let after = control()?;
                let controls = std::mem::replace(&mut before, after).zip(after).map(Into::into);
                let is_drifted = controls.is_some_and(|both| limits::drift(both) > bench.drift);
                let run = Run::new(outcome, controls, is_drifted);
                eprintln!("{}, {:?}: {run}", case.engine, case.workload);
                let repeats = run.is_drifted && run.failure.is_none();
                results.series[0].add(case, run);
                // After every run, so that a benchmark which is cut short leaves what it has.
                write(&results, &bench.out)?;
                if !repeats {
                    break;
                }
            }
        }
        // So that a machine which slows down favours no engine.
        cases.reverse();
    }
    print!("{}", tables::all(&results));
    Ok(())
}

fn write(results: &Results, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    results.write(&folder.join("results.json"))?;
    fs::write(folder.join("table.md"), tables::all(results))?;
    for name in charts::NAMES {
        if let Some(chart) = charts::draw(name, results)? {
            fs::write(folder.join(name), chart)?;
        }
    }
    Ok(())
}

/// The largest comes first.
fn model_files(model: &Path) -> Result<Vec<PathBuf>> {
    if !model.is_dir() {
        return Ok(vec![model.into()]);
    }
    let mut files: Vec<_> = fs::read_dir(model)?.flatten().map(|entry| entry.path()).collect();
    files.retain(|path| path.is_file());
    files.sort_by_key(|path| std::cmp::Reverse(path.metadata().map_or(0, |file| file.len())));
    Ok(files)
}

/// What is known of this benchmark before its first run.
fn series(bench: &Bench) -> Result<Series> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let processor = processors.lines().find_map(|line| line.strip_prefix("model name\t: "));
    let card = ["--query-gpu=name,driver_version", "--format=csv,noheader"];
    let hardware = [
        processor.map(Into::into),
        Some(Cpu::new(bench.threads())?.description()),
        bench.card.first().and_then(|_| said(Path::new("nvidia-smi"), &card, "")),
    ];
    let llama_version = |folder: &PathBuf| {
        let program = folder.join("llama-batched-bench");
        let version = said(&program, &["--version"], "version: ");
        version.with_context(|| format!("cannot run {}", program.display()))
    };
    let llama = bench.llama.as_ref().map(llama_version).transpose()?;
    let described = || said(Path::new("git"), &["describe", "--always", "--dirty"], "");
    let words: Vec<_> = std::env::args().skip(1).map(|word| portable(&word)).collect();
    Ok(Series {
        date: Some(jiff::Timestamp::now().strftime("%F").to_string()),
        commit: bench.commit.clone().or_else(described),
        hardware: hardware.into_iter().flatten().collect::<Vec<_>>().join(", "),
        command: Some(format!("cargo xtask {}", words.join(" "))),
        note: llama.map(|version| format!("llama.cpp is version {version}.")),
        ..Series::default()
    })
}

/// The rest of the first line that starts with `prefix`, if the program runs and prints one.
fn said(program: &Path, arguments: &[&str], prefix: &str) -> Option<String> {
    let output = Command::new(program).args(arguments).output().ok()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let line = text.lines().find_map(|line| line.strip_prefix(prefix))?;
    output.status.success().then(|| line.into())
}

/// A word of the command line for others to read: quoted, and without this machine's folders.
fn portable(word: &str) -> String {
    let (flag, value) = word.split_at(word.rfind('=').map_or(0, |at| at + 1));
    let name = Path::new(value).file_name().filter(|_| value.starts_with('/'));
    let word = format!("{flag}{}", name.map_or(value.into(), |name| name.to_string_lossy()));
    if word.contains(' ') { format!("'{word}'") } else { word }
}
