//! Results files, and the pages that are generated from them.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const GB: u64 = 1_000_000_000;

/// What it prints, or its error.
fn xtask(folder: impl AsRef<Path>, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    let output = command.current_dir(folder).args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn spillway(card_bytes: u64) -> Value {
    json!({"program": "spillway", "backend": "cuda", "card_bytes": card_bytes, "memory_bytes": 24 * GB})
}

fn llama(card_bytes: u64, flag: &str) -> Value {
    json!({"program": "llama", "card_bytes": card_bytes, "flags": [flag]})
}

fn run(prefill: u32, decode: u32, card_peak_bytes: u64) -> Value {
    json!({"figures": {"prefill": prefill, "decode": decode, "card_peak_bytes": card_peak_bytes}})
}

/// A repository whose only page has the table of prompts.
struct Manual(TempDir);

impl Manual {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        fs::create_dir_all(folder.path().join("docs/results")).unwrap();
        let page = "Before\n<!-- results: prompts card -->\n<!-- end -->\nAfter\n";
        fs::write(folder.path().join("README.md"), page).unwrap();
        Self(folder)
    }

    /// Records engines with their runs as `new.json`, and gives the page.
    fn record(&self, commit: &str, rows: &[(Value, &[Value])]) -> String {
        let row = |(engine, runs): &(Value, &[Value])| json!({"model": "m", "workload": {"prompt": 900}, "engine": engine, "runs": runs});
        let rows: Vec<_> = rows.iter().map(row).collect();
        let series = json!({"date": "2027-01-01", "commit": commit, "rows": rows});
        let results = json!({"version": 2, "machine": "", "series": [series]});
        fs::write(self.0.path().join("new.json"), results.to_string()).unwrap();
        xtask(&self.0, &["record", "card", "new.json"]).unwrap();
        fs::read_to_string(self.0.path().join("README.md")).unwrap()
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in\n{text}");
}

#[test]
fn the_manual_has_the_figures_of_the_results_files() {
    xtask(REPOSITORY, &["docs", "--check"]).unwrap();
}

#[test]
fn a_figure_that_was_edited_in_a_page_is_noticed_and_put_right() {
    let manual = Manual::new();
    let page = manual.record("first", &[(spillway(6 * GB), &[run(600, 40, GB)])]);
    assert!(page.starts_with("Before\n") && page.ends_with("<!-- end -->\nAfter\n"), "{page}");
    let path = manual.0.path().join("README.md");
    fs::write(&path, page.replace("600", "700")).unwrap();
    assert_has(&xtask(&manual.0, &["docs", "--check"]).unwrap_err(), "README.md");
    xtask(&manual.0, &["docs"]).unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), page);

    let open_ended = page.replace("<!-- end -->\n", "");
    fs::write(&path, &open_ended).unwrap();
    assert_has(&xtask(&manual.0, &["docs"]).unwrap_err(), "has no");
    assert_eq!(fs::read_to_string(&path).unwrap(), open_ended);
}

#[test]
fn a_row_has_the_medians_of_the_runs_that_did_not_drift() {
    let mut drifted = run(30, 99, GB);
    drifted["is_drifted"] = true.into();
    let runs = [run(30, 7, GB), drifted, run(30, 9, GB)];
    let page = Manual::new().record("first", &[(spillway(6 * GB), &runs)]);
    assert_has(&page, "| 30.0 | 8.0 | 1.00 GB | 2 of 3 |");
}

#[test]
fn on_a_card_each_ratio_is_to_the_best_setting_that_kept_to_the_budget() {
    let rows: [(_, &[_]); _] = [
        (spillway(6 * GB), &[run(600, 40, 6 * GB - 1)]),
        (llama(6 * GB, "-a"), &[run(300, 5, 6 * GB)]),
        (llama(6 * GB, "-b"), &[run(100, 10, 6 * GB)]),
        (llama(6 * GB, "-c"), &[run(900, 90, 6 * GB + 1)]),
        (llama(12 * GB, "-d"), &[run(900, 90, 6 * GB)]),
    ];
    assert_has(&Manual::new().record("first", &rows), "| 600 (2.00x) | 40.0 (4.00x) |");
}

#[test]
fn on_a_cpu_each_ratio_is_to_the_faster_resident_peer() {
    let ik = |repacks| json!({"program": "ik", "flags": ["-rtr", repacks]});
    let ours = json!({"program": "spillway", "backend": "cpu", "memory_bytes": 6 * GB});
    let rows: [(_, &[_]); _] = [
        (ours, &[run(600, 40, 0)]),
        (json!({"program": "llama"}), &[run(100, 5, 0)]),
        (ik("0"), &[run(300, 8, 0)]),
        (ik("1"), &[run(200, 10, 0)]),
    ];
    assert_has(&Manual::new().record("first", &rows), "| 600 (2.00x) | 40.0 (4.00x) |");
}

#[test]
fn a_new_run_replaces_only_the_rows_that_it_measured() {
    let manual = Manual::new();
    let (mut unknown_host, mut baseline) = (spillway(6 * GB), spillway(6 * GB));
    (unknown_host["memory_bytes"], baseline["program"]) = (Value::Null, "baseline".into());
    let first: [(_, &[_]); _] = [
        (spillway(3 * GB), &[run(333, 30, GB)]),
        (unknown_host, &[run(666, 60, GB)]),
        (llama(6 * GB, "-a"), &[run(400, 40, GB)]),
    ];
    manual.record("first", &first);
    let second: [(_, &[_]); _] = [
        (spillway(3 * GB), &[json!({"failure": "it broke"})]),
        (spillway(6 * GB), &[run(800, 80, GB)]),
        (baseline, &[run(640, 50, GB)]),
    ];
    let page = manual.record("second", &second);
    assert_has(&page, "| 333 | 30.0 | 1.00 GB | 1 | S1 |");
    assert_has(&page, "| 800 (2.00x†) | 80.0 (2.00x†) | 1.00 GB | 1 | S2 |");
    assert_has(&page, "Measured at second (2027-01-01)");
    assert!(!page.contains("666") && !page.contains("640"), "{page}");
    assert_has(&xtask(&manual.0, &["report", "new.json"]).unwrap(), "| 1.25x, 1.60x |");
}

#[test]
fn the_results_that_the_release_wrote_give_its_figures() {
    for name in ["cpu", "card"] {
        let path = format!("{REPOSITORY}/fixtures/benchmarks/{name}");
        let tables = xtask(REPOSITORY, &["report", &format!("{path}.json")]).unwrap();
        let released = fs::read_to_string(format!("{path}.md")).unwrap();
        let rows: Vec<_> = released.lines().filter(|line| line.starts_with("| 20 |")).collect();
        assert!(rows.len() >= 3, "{released}");
        for cell in rows.iter().flat_map(|row| row.split('|').skip(3)) {
            for word in cell.split_whitespace() {
                // Speeds from 100 on have lost their decimal.
                let speed = word.parse::<f64>().ok().filter(|&speed| speed >= 100.0);
                let figure = speed.map_or(word.into(), |speed| format!("{speed:.0}"));
                assert!(!word.contains(['.', '%']) || tables.contains(&figure), "{word}: {tables}");
            }
        }
        let refusal = xtask(&Manual::new().0, &["record", "card", &format!("{path}.json")]);
        assert_has(&refusal.unwrap_err(), "lacks its date or its commit");
    }
}
