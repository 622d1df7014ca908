//! Checkpoints, from one run to the next.

use crate::*;

const QUESTION: &str = "What is a spillway for, and how does it differ from a weir?";

fn ask<'a>(folder: &'a Path, flags: &[&'a str]) -> Vec<&'a str> {
    let run = ["run", MODEL, QUESTION, "--json", "--seed", "1", "--max-tokens", "5", "--state-dir"];
    [&run[..], &[folder.to_str().unwrap()], flags].concat()
}

#[test]
fn a_second_run_reuses_the_first_ones_prompt_unless_state_is_off() {
    let folder = tempfile::tempdir().unwrap();
    let off = json(&ask(folder.path(), &["--no-state"]), "");
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
    let answers = [&[][..], &[], &["--no-state"]].map(|flags| json(&ask(folder.path(), flags), ""));
    assert!(answers.iter().all(|answer| answer["tokens"] == off["tokens"]));
    assert_eq!(answers.map(|answer| answer["stats"]["cached_tokens"] != 0), [false, true, false]);
}

#[test]
#[cfg_attr(windows, ignore = "needs a Unix shell")]
fn a_limit_on_the_size_of_files_is_a_warning_and_not_a_signal() {
    let folder = tempfile::tempdir().unwrap();
    let mut limited = isolated("sh");
    limited.args(["-c", "ulimit -f 1 && exec \"$@\"", "sh", env!("CARGO_BIN_EXE_spillway")]);
    let output = limited.args(ask(folder.path(), &[])).current_dir(fixtures()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("warning: checkpoints cannot be saved")
    );
}
