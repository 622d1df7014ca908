//! The manual's tables and charts, generated from one results file for each kind of machine.
//!
//! A page has `<!-- results: VIEW MACHINE... -->` and `<!-- end -->` on lines of their own, and what
//! lies between them is replaced. `VIEW` is a table's name, a chart's file, `headline` or `turns`. A
//! `MACHINE` such as `new|old` is the first of those that has something to show.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::case::{AS_METAL, Case, Program, Workload};
use crate::charts;
use crate::figures::Figure::{Decode, FirstTurnSeconds, LaterTurnsSeconds, Prefill};
use crate::measure::ADDED_TOKENS;
use crate::results::Results;
use crate::tables::Column::{Compared, Mean};
use crate::tables::{Entry, Sources, TABLES, Table, markdown};

const DOCS: &str = "docs";
const RESULTS: &str = "docs/results";
const OPENING: &str = "<!-- results: ";
const END: &str = "<!-- end -->\n";

/// The README's table has this model, and on a card only an idle start with this budget.
const HEADLINE_MODEL: &str = "qwen3.6";
const HEADLINE_CARD_BYTES: u64 = 6_000_000_000;
const HEADLINE: Table = Table {
    name: "headline",
    wants: |row| {
        let Case { model, engine, .. } = &row.case;
        let is_shown = engine
            .card_bytes
            .is_none_or(|bytes| engine.starts_idle && bytes == HEADLINE_CARD_BYTES);
        let is_forced = engine.backend.as_ref().is_some_and(|name| name.ends_with(AS_METAL));
        let is_plain = engine.flags.is_empty() || engine.program == Program::Ik;
        model == HEADLINE_MODEL && is_plain && is_shown && !is_forced
    },
    heading: "Prompt",
    columns: &[("Prefill", Compared(Prefill)), ("Decode", Compared(Decode))],
};

/// The README's conversation.
const TURNS: Table = Table {
    name: "turns",
    wants: |row| matches!(row.case.workload, Workload::Conversation(_)),
    heading: "First prompt",
    columns: &[
        ("First turn", Compared(FirstTurnSeconds)),
        ("Each later turn", Mean(LaterTurnsSeconds, ADDED_TOKENS.len())),
    ],
};

/// Paths, with what each should hold.
type Files = Vec<(PathBuf, String)>;

pub fn record(machine: &str, measured: &[PathBuf]) -> Result<()> {
    let is_plain = machine.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-');
    ensure!(is_plain, "{machine} is no machine's name. Write one such as h100, before the files.");
    let path = Path::new(RESULTS).join(format!("{machine}.json"));
    let mut results = if path.exists() { Results::read(&path)? } else { Results::new(machine) };
    for file in measured {
        for series in Results::read(file)?.series {
            let hint = "Measure with --commit, or add both to the file";
            let has_source = series.date.is_some() && series.commit.is_some();
            ensure!(has_source, "{} lacks its date or its commit. {hint}.", file.display());
            results.merge(series);
        }
    }
    results.write(&path)?;
    write()
}

pub fn write() -> Result<()> {
    for (path, text) in outdated()? {
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        println!("Wrote {}", path.display());
    }
    Ok(())
}

pub fn check() -> Result<()> {
    let paths: Vec<_> = outdated()?.into_iter().map(|(path, _)| path).collect();
    ensure!(paths.is_empty(), "{paths:?} differ from {RESULTS}. Run `cargo xtask docs`.");
    Ok(())
}

fn outdated() -> Result<Files> {
    let mut machines = BTreeMap::new();
    for path in listed(RESULTS, "json")? {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        machines.insert(name, Results::read(&path)?);
    }
    let mut files = Files::new();
    for path in listed(DOCS, "md")?.into_iter().chain(["README.md".into()]) {
        let mut page =
            Page { machines: &machines, sources: Sources::default(), charts: &mut files };
        let text = page.filled(&fs::read_to_string(&path)?);
        files.push((path.clone(), text.with_context(|| format!("in {}", path.display()))?));
    }
    files.retain(|(path, text)| !fs::read_to_string(path).is_ok_and(|now| now == *text));
    Ok(files)
}

fn listed(folder: &str, extension: &str) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)
        .with_context(|| format!("cannot list {folder}. Run this in the repository's root"))?;
    let paths = entries.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect())
}

struct Page<'a, 'b> {
    machines: &'a BTreeMap<String, Results>,
    sources: Sources<'a>,
    charts: &'b mut Files,
}

impl<'a> Page<'a, '_> {
    fn filled(&mut self, old: &str) -> Result<String> {
        let (mut text, mut lines) = (String::new(), old.split_inclusive('\n'));
        while let Some(line) = lines.next() {
            text += line;
            if let Some(marker) = line.strip_prefix(OPENING) {
                let end = lines.find(|line| *line == END || line.starts_with(OPENING));
                ensure!(end == Some(END), "{line:?} has no {END:?}");
                let mut words = marker.split_whitespace().take_while(|&word| word != "-->");
                let name = words.next().unwrap_or_default();
                let view = self.view(name, &words.collect::<Vec<_>>())?;
                text += &format!("{}\n{END}", view.as_deref().unwrap_or("Not measured yet.\n"));
            }
        }
        Ok(text)
    }

    fn view(&mut self, name: &str, machines: &[&str]) -> Result<Option<String>> {
        if charts::NAMES.contains(&name) {
            let drawn = self.chosen(machines, |results| charts::draw(name, results))?;
            let Some(chart) = drawn.into_iter().next() else { return Ok(None) };
            self.charts.push((Path::new(DOCS).join(name), chart));
            return Ok(Some(format!("![{}]({name})\n", charts::description(name))));
        }
        // These have no sources.
        if let Some(table) = [HEADLINE, TURNS].into_iter().find(|table| table.name == name) {
            let entries = self.chosen(machines, |results| Ok(typical(&table, results)))?.concat();
            let mut columns = table.figures(&entries);
            columns.retain(|&(heading, _)| heading != "Model");
            return Ok(entries.first().map(|_| markdown(columns)));
        }
        let table = TABLES.iter().find(|table| table.name == name);
        let table = table.with_context(|| format!("there is no table or chart {name:?}"))?;
        let entries = |results| Ok(Some(table.entries(results)).filter(|all| !all.is_empty()));
        Ok(table.text(&self.chosen(machines, entries)?.concat(), &mut self.sources))
    }

    /// For each of `machines`, what its first alternative shows that shows anything.
    fn chosen<T>(
        &self,
        machines: &[&str],
        show: impl Fn(&'a Results) -> Result<Option<T>>,
    ) -> Result<Vec<T>> {
        let shown = |name: &str| {
            show(self.machines.get(name).with_context(|| format!("{RESULTS} has no {name}.json"))?)
        };
        let first = |names: &&str| names.split('|').find_map(|name| shown(name).transpose());
        machines.iter().filter_map(first).collect()
    }
}

/// A table's entries, with prompts of only one length.
fn typical<'a>(table: &Table, results: &'a Results) -> Option<Vec<Entry<'a>>> {
    let mut entries = table.entries(results);
    if let Some(tokens) = charts::typical_tokens(entries.iter().map(|entry| entry.row)) {
        entries.retain(|entry| entry.row.case.workload == Workload::Prompt(tokens));
    }
    Some(entries).filter(|all| !all.is_empty())
}
