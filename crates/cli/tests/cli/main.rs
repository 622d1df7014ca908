//! The command, as a user or a script runs it.

mod chats;
mod commands;
mod downloads;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod emulated_cuda;
mod failures;
mod granite;
mod images;
#[cfg(unix)]
mod launch;
mod machine;
#[allow(dead_code, reason = "the hub's own tests use the rest")]
#[path = "../../../hub/tests/hub/mock.rs"]
mod mock;
mod previews;
mod questions;
mod serving;
mod settings;
mod sharing;
mod state;
mod user;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

const MODEL: &str = "models/qwen35/q8_0.gguf";

/// The command, in the fixtures' folder.
fn spillway(arguments: &[&str]) -> Command {
    let mut command = isolated(env!("CARGO_BIN_EXE_spillway"));
    command.current_dir(fixtures()).args(arguments);
    // On a machine with a GPU, the choice would rest on timings.
    command.env("SPILLWAY_BACKEND", "cpu");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A program that meets none of the user's own settings, servers, chats or checkpoints.
fn isolated(program: &str) -> Command {
    let (mut command, folder) = (Command::new(program), Path::new(env!("CARGO_TARGET_TMPDIR")));
    command.env("XDG_CONFIG_HOME", folder).env("XDG_STATE_HOME", folder);
    command.env("SPILLWAY_STATE_DIR", folder.join("state"));
    command
}

fn fixtures() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures"))
}

fn run(arguments: &[&str], input: &[u8]) -> Output {
    let mut child = spillway(arguments).spawn().unwrap();
    // The command may end without reading.
    let _ = child.stdin.take().unwrap().write_all(input);
    child.wait_with_output().unwrap()
}

fn json(arguments: &[&str], input: &str) -> Value {
    let output = run(arguments, input.as_bytes());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn floats(path: &Path) -> Vec<f32> {
    std::fs::read(path).unwrap().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

fn log_sum_exp(row: &[f32]) -> f64 {
    row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln()
}
