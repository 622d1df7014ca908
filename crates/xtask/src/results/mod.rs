//! The results of benchmarks on one kind of machine, as they are stored.

mod version1;

use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::case::{Case, Program};
use crate::figures::{self, Figure, Figures};
use crate::limits::{self, Limits};
use crate::measure::Measured;

const VERSION: u64 = 2;

#[derive(Deserialize, Serialize)]
pub struct Results {
    version: u64,
    /// What the manual calls this kind of machine.
    pub machine: String,
    pub series: Vec<Series>,
}

/// The rows of one benchmark, and where they come from.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Series {
    pub date: Option<String>,
    pub commit: Option<String>,
    /// Whether its figures were copied from the manual of that commit, for lack of the runs.
    pub is_transcribed: bool,
    pub hardware: String,
    pub command: Option<String>,
    pub note: Option<String>,
    pub rows: Vec<Row>,
}

#[derive(Deserialize, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub case: Case,
    pub runs: Vec<Run>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Run {
    pub figures: Figures,
    /// Such a run is discarded.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_drifted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

impl Results {
    pub fn new(machine: &str) -> Self {
        Self { version: VERSION, machine: machine.into(), series: Vec::new() }
    }

    pub fn of(series: Series) -> Self {
        Self { version: VERSION, machine: series.hardware.clone(), series: vec![series] }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let stored: Value = serde_json::from_slice(&fs::read(path)?)?;
            match stored["version"].as_u64().context("it has no version")? {
                1 => Ok(Self::of(version1::migrate(serde_json::from_value(stored)?))),
                VERSION => Ok(serde_json::from_value(stored)?),
                other => bail!("it is of version {other}, and this program knows 1 to {VERSION}"),
            }
        };
        read().with_context(|| format!("cannot read {} as a benchmark's results", path.display()))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        // Renamed into place, so that a benchmark which is killed leaves a whole file.
        let partial = path.with_extension("partial");
        fs::write(&partial, serde_json::to_string_pretty(self)? + "\n")
            .and_then(|()| fs::rename(&partial, path))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Replaces the rows that `series` has measured. A baseline's are not today's figures.
    pub fn merge(&mut self, mut series: Series) {
        let is_today = |row: &Row| row.case.engine.program != Program::Baseline;
        series.rows.retain(|row| is_today(row) && row.kept().next().is_some());
        for old in &mut self.series {
            old.rows.retain(|old| !series.rows.iter().any(|new| new.case.replaces(&old.case)));
        }
        self.series.push(series);
        self.series.retain(|series| !series.rows.is_empty());
    }

    /// In the order of their cases.
    pub fn rows(&self) -> Vec<(&Series, &Row)> {
        let series = self.series.iter();
        let mut rows: Vec<_> =
            series.flat_map(|one| std::iter::repeat(one).zip(&one.rows)).collect();
        rows.sort_by_key(|(_, row)| &row.case);
        rows
    }
}

impl Series {
    pub fn add(&mut self, case: &Case, run: Run) {
        match self.rows.iter_mut().find(|row| row.case == *case) {
            Some(row) => row.runs.push(run),
            None => self.rows.push(Row { case: case.clone(), runs: vec![run] }),
        }
    }

    pub fn median(&self, figure: Figure) -> Option<f64> {
        median(self.rows.iter().flat_map(Row::kept), figure)
    }
}

impl Row {
    pub fn kept(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(|run| !run.is_drifted && run.failure.is_none())
    }

    pub fn median(&self, figure: Figure) -> Option<f64> {
        median(self.kept(), figure)
    }
}

fn median<'a>(runs: impl Iterator<Item = &'a Run>, figure: Figure) -> Option<f64> {
    let mut values: Vec<_> = runs.filter_map(|run| run.figures.get(&figure).copied()).collect();
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

impl Run {
    /// `controls` are the machine's limits before and after it.
    pub fn new(
        outcome: Result<Measured, String>,
        controls: Option<[Limits; 2]>,
        is_drifted: bool,
    ) -> Self {
        let limits = controls.map(limits::mean);
        let mut run = Self { is_drifted, ..Self::default() };
        match outcome {
            Ok(Measured { figures, output }) => {
                run.figures = figures::of_bench(&output, limits);
                run.figures.extend(figures);
                run.figures.extend(limits.into_iter().flat_map(figures::of_limits));
            }
            Err(cause) => run.failure = Some(cause),
        }
        run
    }
}

impl fmt::Display for Run {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let figures =
            self.figures.iter().map(|(name, &value)| format!("{name:?} {}", name.show(value)));
        let verdict = self.is_drifted.then(|| "discarded for drift".into());
        let parts: Vec<_> = figures.chain(self.failure.clone()).chain(verdict).collect();
        formatter.write_str(&parts.join(", "))
    }
}
