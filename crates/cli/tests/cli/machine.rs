//! The commands that measure, and those that fit the program into a shell.

use std::fs;

use crate::downloads::{against, hub_with_padding, printed};
use crate::mock::Mock;
use crate::*;

const PLAN: [&str; 6] = ["plan", "--memory", "200MB", "--backend", "cpu", "--json"];

#[test]
fn a_plan_before_the_download_is_the_plan_after_it_and_fetches_only_headers() {
    let (split, folder) = (Mock::new(&[]), Mock::new(&[]));
    let add = |mock: &Mock, from: &str, start: &str| {
        for entry in fs::read_dir(fixtures().join(from)).unwrap().map(Result::unwrap) {
            let name = entry.file_name().into_string().unwrap();
            if name.starts_with(start) {
                mock.state().files.push((name, fs::read(entry.path()).unwrap()));
            }
        }
    };
    add(&split, "models/qwen35", "bf16-0");
    add(&folder, "models/granite/hf", "");
    for mock in [hub_with_padding(3 << 20), split, folder] {
        let plan =
            || -> Value { printed(against(&mock, &PLAN).arg("owner/name")).parse().unwrap() };
        let before = plan();
        let ends = mock.downloads().into_iter().filter_map(|request| request.range);
        assert!(ends.map(|range| range.end).max() <= Some(1 << 20));
        assert_eq!(fs::read_dir(&mock.home).unwrap().count(), 0);
        mock.resolve("owner/name").unwrap();
        let after = plan();
        assert!(before["items"] == after["items"] && before["context"] == after["context"]);
        assert_eq!(before["download_bytes"], mock.hub.list()[0].size_bytes);
        assert!(after["download_bytes"].is_null());
    }
}

#[test]
fn the_doctor_forecasts_every_short_name_and_leaves_nothing_behind() {
    let mock = Mock::new(&[]);
    let report = printed(&mut against(&mock, &["doctor", "--backend", "cpu"]));
    let row = report.lines().find(|line| line.starts_with("granite ")).unwrap();
    let speeds: Vec<f64> = row
        .split(" s")
        .filter_map(|cell| cell.split_whitespace().rev().nth(1)?.parse().ok())
        .collect();
    assert!(speeds.is_sorted() && speeds[0] < speeds[1], "{report}");
    assert!(report.lines().any(|line| line.starts_with("qwen3.6 ") && line.contains("too small")));
    assert!(fs::read_dir(&mock.home).unwrap().count() == 0 && mock.state().requests.is_empty());
}

#[test]
fn the_self_test_runs_the_checks_that_are_named() {
    let test = |filter| spillway(&["doctor", "--backend", "cpu", "--self-test", filter]);
    let report = printed(&mut test("elementwise"));
    assert!(report.contains("  ok      elementwise") && report.ends_with("All 1 checks passed.\n"));
    assert_eq!(test("no such check").output().unwrap().status.code(), Some(2));
}

#[test]
fn a_report_is_one_block_that_goes_on_after_a_failure_and_names_nobody() {
    let home = tempfile::Builder::new().prefix("ada-lovelace").tempdir().unwrap();
    let report = |folder: &Path| {
        let mut command = spillway(&["doctor", "--report", "--backend", "cpu"]);
        command.args(["--self-test", "elementwise"]).env("USER", "ada-lovelace");
        for name in ["HOME", "USERPROFILE"] {
            command.env(name, home.path());
        }
        printed(command.env("SPILLWAY_HOME", home.path()).env("TMPDIR", folder).env("TMP", folder))
    };
    let (sound, failing) = (report(home.path()), report(&home.path().join("missing")));
    for report in [&sound, &failing] {
        assert!(report.starts_with("```") && report.ends_with("```\n"), "{report}");
        let labels = ["Spillway", "system", "processor", "memory", "disk", "cpu", "  self-test"];
        assert!(labels.iter().all(|label| report.contains(&format!("\n{label} "))), "{report}");
        assert!(!report.contains("lovelace"), "{report}");
    }
    assert!(sound.contains("1 of 1 checks passed") && sound.contains("multiply-adds"), "{sound}");
    assert!(failing.contains("0 of 1 checks passed") && failing.contains("cannot be written"));
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}

#[test]
fn a_variable_stands_for_its_flag_unless_that_is_given() {
    let memory = |flags: &[&str]| {
        let mut command = spillway(&["plan", MODEL, "--json"]);
        command.args(flags).env("SPILLWAY_MEMORY_LIMIT", "300MB").env("SPILLWAY_BACKEND", "cpu");
        printed(&mut command).parse::<Value>().unwrap()["memory_bytes"].clone()
    };
    assert!(memory(&[]) == 300_000_000 && memory(&["--memory", "400MB"]) == 400_000_000);
}

#[test]
fn completions_and_the_manual_cover_the_flags_and_end_quietly_in_a_closed_pipe() {
    for arguments in [&["manual"][..], &["completions", "bash"], &["completions", "powershell"]] {
        let text = printed(&mut spillway(arguments)).replace("\\-", "-");
        assert!(
            ["--memory-limit", "--verify", "--self-test"].iter().all(|flag| text.contains(flag))
        );
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = spillway(arguments).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty());
    }
}

#[test]
fn a_copy_is_used_only_while_it_has_every_byte_of_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let (copy, mut bytes) =
        (folder.path().join("copy.gguf"), fs::read(fixtures().join(MODEL)).unwrap());
    fs::write(&copy, &bytes).unwrap();
    let flags = ["run", MODEL, "Hi", "--seed", "1", "--max-tokens", "8", "--backend", "cpu"];
    let mut with_copy = spillway(&flags);
    with_copy.arg("--copy").arg(&copy).arg("--state-dir").arg(folder.path());
    assert_eq!(printed(&mut with_copy), printed(&mut spillway(&flags)));
    assert_eq!(fs::read_dir(folder.path().join("copies-v1")).unwrap().count(), 1);

    // One bit, with the size and the time of the last change as they were.
    let time = fs::metadata(&copy).unwrap().modified().unwrap();
    *bytes.iter_mut().nth_back(5000).unwrap() ^= 1;
    let mut file = fs::File::create(&copy).unwrap();
    file.write_all(&bytes).and_then(|()| file.set_modified(time)).unwrap();
    drop(file);
    let output = with_copy.output().unwrap();
    assert!(
        output.stdout.is_empty() && String::from_utf8_lossy(&output.stderr).contains("same bytes")
    );
}
