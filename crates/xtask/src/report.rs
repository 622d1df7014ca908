//! The runs, and their medians as a table.

use std::collections::BTreeSet;
use std::fmt::{self, Write};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use spillway_cpu::Cpu;
use spillway_engine::Bytes;
use spillway_ops::Device;

use crate::engines::{Engine, Measured, Workload};
use crate::limits::{Limits, drift};
use crate::{Bench, charts};

const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct Report {
    version: u32,
    model: String,
    processor: String,
    backend: String,
    flags: [Vec<String>; 2],
    /// llama.cpp's flags of each `--card`.
    #[serde(default)]
    card_flags: Vec<Option<String>>,
    decode_tokens: u16,
    pub runs: Vec<Run>,
}

#[derive(Deserialize, Serialize)]
pub struct Run {
    pub engine: Engine,
    pub workload: Workload,
    /// Before and after.
    pub controls: [Limits; 2],
    pub is_drifted: bool,
    pub outcome: Result<Measured, String>,
}

/// A figure of a run, if it has that.
pub type Figure = fn(&Run, &Measured) -> Option<f64>;

pub const PREFILL: Figure = |_, measured| measured.prefill_tokens_per_second;
pub const DECODE: Figure = |_, measured| measured.decode_tokens_per_second;
/// On a card, the card's.
pub const FOOTPRINT: Figure =
    |_, measured| Some(measured.card_bytes.unwrap_or(measured.footprint_bytes) as f64 / 1e9);
const FIRST_TURN: Figure = |_, measured| measured.turn_seconds.first().copied();
const LATER_TURNS: Figure = |_, measured| Some(measured.turn_seconds.get(1..)?.iter().sum());

/// Prefill's multiply-adds, decode's bytes from memory, and its bytes from the disk.
const SHARES: [Figure; 3] = [
    |run, measured| {
        let done =
            per_token(measured, "prefill", "multiply_adds")? * measured.prefill_tokens_per_second?;
        Some(done / run.limit(|all| all.multiply_adds_per_second))
    },
    |run, measured| {
        let done = per_token(measured, "decode", "bytes")? * measured.decode_tokens_per_second?;
        Some(done / run.limit(|all| all.memory_bytes_per_second))
    },
    |run, measured| {
        let stats = &measured.output["stats"];
        let bytes =
            stats["decode_disk_bytes_read"].as_f64()? / stats["generated_tokens"].as_f64()?;
        Some(
            bytes * measured.decode_tokens_per_second? / run.limit(|all| all.disk_bytes_per_second),
        )
    },
];

fn per_token(measured: &Measured, part: &str, work: &str) -> Option<f64> {
    let phases = measured.output["profile"][part].as_object()?;
    let total: f64 = phases.values().filter_map(|phase| phase[work].as_f64()).sum();
    Some(total / phases.get("tokens")?.as_f64()?)
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

impl Run {
    fn limit(&self, of: fn(Limits) -> f64) -> f64 {
        of(self.controls[0]).midpoint(of(self.controls[1]))
    }
}

impl fmt::Display for Run {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}, {:?}: ", self.engine, self.workload)?;
        match &self.outcome {
            Err(cause) => write!(formatter, "{cause}")?,
            Ok(measured) => {
                let speeds = [PREFILL, DECODE].into_iter().filter_map(|of| of(self, measured));
                let figures: Vec<_> = speeds.chain(measured.turn_seconds.clone()).collect();
                write!(formatter, "{figures:.1?} in {}", Bytes(measured.footprint_bytes))?;
                if let Some(bytes) = measured.card_bytes {
                    write!(formatter, ", and {} of card", Bytes(bytes))?;
                }
            }
        }
        let verdict = if self.is_drifted { ", discarded" } else { "" };
        write!(formatter, "; drift {:.0}%{verdict}", 100.0 * drift(self.controls))
    }
}

impl Report {
    pub fn new(bench: &Bench) -> Self {
        Self {
            version: VERSION,
            model: bench.model.file_name().unwrap_or_default().to_string_lossy().into(),
            processor: Cpu::new(bench.threads()).map(|cpu| cpu.description()).unwrap_or_default(),
            backend: bench.backend().into(),
            card_flags: bench.card.iter().map(|card| card.llama_flags.clone()).collect(),
            flags: [bench.spillway_flag.clone(), bench.llama_flag.clone()],
            decode_tokens: bench.decode_tokens,
            runs: Vec::new(),
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let failed = || format!("cannot read {} as the results of a benchmark", path.display());
        let report: Self =
            serde_json::from_slice(&fs::read(path).with_context(failed)?).with_context(failed)?;
        ensure!(report.version == VERSION, "{} is of a later version.", path.display());
        Ok(report)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        fs::write(folder.join("results.json"), serde_json::to_string(self)? + "\n")?;
        fs::write(folder.join("table.md"), self.table())?;
        charts::draw(self, folder)
    }

    pub fn cases(&self) -> BTreeSet<(Workload, Engine)> {
        self.runs.iter().map(|run| (run.workload, run.engine)).collect()
    }

    pub fn name(&self, engine: Engine) -> String {
        let Engine::OnCard { llama: Some(index), .. } = engine else { return engine.to_string() };
        let flags = self.card_flags.get(index).cloned().flatten().unwrap_or_default();
        format!("{engine} {flags}").trim_end().into()
    }

    fn runs_of(&self, case: (Workload, Engine)) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(move |run| (run.workload, run.engine) == case)
    }

    /// Over the runs that were not discarded.
    pub fn median(&self, case: (Workload, Engine), figure: Figure) -> Option<f64> {
        let kept = self.runs_of(case).filter(|run| !run.is_drifted);
        median(kept.filter_map(|run| figure(run, run.outcome.as_ref().ok()?)))
    }

    pub fn table(&self) -> String {
        let limit = |of| median(self.runs.iter().map(|run| run.limit(of) / 1e9)).unwrap_or(0.0);
        let mut text = format!(
            "{} on {}. Memory reads {:.1} GB/s, the disk {:.2} GB/s, and {:.0} billion bytes are multiplied a second.\n",
            self.model,
            self.processor,
            limit(|all| all.memory_bytes_per_second),
            limit(|all| all.disk_bytes_per_second),
            limit(|all| all.multiply_adds_per_second),
        );
        let mut last_heading = "";
        for case @ (workload, engine) in self.cases() {
            let (heading, tokens, figures, shares) = match workload {
                Workload::Prompt(tokens) => (
                    "| Prompt | Engine | Prefill | Decode | Footprint, GB | Of arithmetic | Of memory | Of the disk | Runs kept |",
                    tokens,
                    [PREFILL, DECODE],
                    &SHARES[..],
                ),
                Workload::Conversation(tokens) => (
                    "| Conversation | Engine | First turn, s | Nine more, s | Footprint, GB | Runs kept |",
                    tokens,
                    [FIRST_TURN, LATER_TURNS],
                    &[][..],
                ),
            };
            if std::mem::replace(&mut last_heading, heading) != heading {
                let rule = "|---".repeat(heading.matches('|').count() - 1);
                let _ = writeln!(text, "\n{heading}\n{rule}|");
            }
            let mut cells = vec![tokens.to_string(), self.name(engine)];
            cells.extend(figures.map(|figure| self.beside_peer(case, figure)));
            cells.push(
                self.median(case, FOOTPRINT).map_or_else(String::new, |gb| format!("{gb:.2}")),
            );
            let percent = |share: f64| format!("{:.0}%", 100.0 * share);
            cells.extend(
                shares
                    .iter()
                    .map(|&share| self.median(case, share).map_or_else(String::new, percent)),
            );
            cells.push(self.kept(case));
            let _ = writeln!(text, "| {} |", cells.join(" | "));
        }
        text
    }

    fn beside_peer(&self, case @ (workload, engine): (Workload, Engine), figure: Figure) -> String {
        let is_peer = |other: Engine| match (engine, other) {
            (
                Engine::OnCard { bytes, llama: None },
                Engine::OnCard { bytes: given, llama: Some(_) },
            ) => {
                let used = self.median((workload, other), FOOTPRINT);
                given == bytes && used.is_some_and(|used| used <= bytes as f64 / 1e9)
            }
            _ => other == Engine::LlamaResident && engine != other,
        };
        let peers = self.cases().into_iter().filter(|case| case.0 == workload && is_peer(case.1));
        // Prompts have speeds, and conversations times.
        let best = if matches!(workload, Workload::Prompt(_)) { f64::max } else { f64::min };
        let peer = peers.filter_map(|case| self.median(case, figure)).reduce(best);
        match (self.median(case, figure), peer) {
            (Some(own), Some(peer)) => format!("{own:.1} ({:.2}x)", own / peer),
            (Some(own), None) => format!("{own:.1}"),
            (None, _) => String::new(),
        }
    }

    fn kept(&self, case: (Workload, Engine)) -> String {
        let kept = self.runs_of(case).filter(|run| !run.is_drifted && run.outcome.is_ok()).count();
        let failure = self.runs_of(case).find_map(|run| run.outcome.as_ref().err());
        let failure = failure.map_or_else(String::new, |cause| format!("; {cause}"));
        format!("{kept} of {}{failure}", self.runs_of(case).count())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_table_has_the_medians_of_the_runs_that_did_not_drift() {
        let limits = Limits {
            memory_bytes_per_second: 20e9,
            multiply_adds_per_second: 200e9,
            disk_bytes_per_second: 2e9,
        };
        let output = json!({
            "stats": {"decode_disk_bytes_read": 1e9, "generated_tokens": 10},
            "profile": {
                "prefill": {"tokens": 10, "dense": {"multiply_adds": 15e9}, "head": {"multiply_adds": 5e9}},
                "decode": {"tokens": 10, "dense": {"bytes": 10e9}},
            },
        });
        let run = |engine, decode: f64, is_drifted| Run {
            engine,
            workload: Workload::Prompt(900),
            controls: [limits; 2],
            is_drifted,
            outcome: Ok(Measured {
                prefill_tokens_per_second: Some(30.0),
                decode_tokens_per_second: Some(decode),
                footprint_bytes: 2_400_000_000,
                output: output.clone(),
                ..Measured::default()
            }),
        };
        let ours = Engine::Spillway(2_500_000_000);
        let runs = [
            (ours, 7.0, false),
            (ours, 99.0, true),
            (ours, 9.0, false),
            (Engine::LlamaResident, 10.0, false),
        ];
        let report = Report {
            version: VERSION,
            model: "m".into(),
            processor: "p".into(),
            backend: "cpu".into(),
            flags: Default::default(),
            card_flags: Vec::new(),
            decode_tokens: 10,
            runs: runs.map(|(engine, decode, is_drifted)| run(engine, decode, is_drifted)).into(),
        };
        let row = "| 900 | Spillway, 2.5GB | 30.0 (1.00x) | 8.0 (0.80x) | 2.40 | 30% | 40% | 40% | 2 of 3 |";
        assert!(report.table().contains(row), "{}", report.table());
        assert!(
            (drift([limits, Limits { memory_bytes_per_second: 16e9, ..limits }]) - 0.25).abs()
                < 1e-9
        );
    }

    #[test]
    fn on_a_card_each_ratio_is_to_the_best_setting_that_kept_to_the_budget() {
        const BUDGET: u64 = 6_000_000_000;
        let limits = Limits {
            memory_bytes_per_second: 1.0,
            multiply_adds_per_second: 1.0,
            disk_bytes_per_second: 1.0,
        };
        let run = |bytes, llama, [prefill, decode]: [f64; 2], card_bytes| Run {
            engine: Engine::OnCard { bytes, llama },
            workload: Workload::Prompt(900),
            controls: [limits; 2],
            is_drifted: false,
            outcome: Ok(Measured {
                prefill_tokens_per_second: Some(prefill),
                decode_tokens_per_second: Some(decode),
                card_bytes: Some(card_bytes),
                ..Measured::default()
            }),
        };
        let report = Report {
            version: VERSION,
            model: "m".into(),
            processor: "p".into(),
            backend: "cuda".into(),
            flags: Default::default(),
            card_flags: ["-a", "-b", "-c", "-d"].map(|flags| Some(flags.into())).into(),
            decode_tokens: 10,
            runs: vec![
                run(BUDGET, None, [600.0, 40.0], BUDGET - 1),
                run(BUDGET, Some(0), [300.0, 5.0], BUDGET),
                run(BUDGET, Some(1), [100.0, 10.0], BUDGET),
                run(BUDGET, Some(2), [900.0, 90.0], BUDGET + 1),
                run(2 * BUDGET, Some(3), [900.0, 90.0], BUDGET),
            ],
        };
        let table = report.table();
        assert!(
            table.contains("| Spillway, 6GB of card | 600.0 (2.00x) | 40.0 (4.00x) | 6.00 |"),
            "{table}"
        );
        assert!(table.contains("| llama.cpp, 6GB of card -b | 100.0 | 10.0 |"), "{table}");
    }
}
