//! Running compilers and Cargo, for the tasks that try another system's build.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Cargo, without what `cargo run` told this program about its own package. Build scripts watch
/// those variables, and would run again.
pub fn cargo() -> Command {
    let mut command = Command::new("cargo");
    let is_ours = |name: &OsStr| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|it| name.to_string_lossy().starts_with(it))
    };
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_ours(name)) {
        command.env_remove(name);
    }
    command
}

pub fn run(command: &mut Command) -> Result<()> {
    let name = command.get_program().to_owned();
    let status = command.status().with_context(|| {
        format!("cannot run {name:?}. docs/contributing/testing.md says what to install")
    })?;
    ensure!(status.success(), "{name:?} failed: {status}");
    Ok(())
}

/// The tasks name their sources from the repository's root, and their programs are for x86-64 Linux.
pub fn check_place() -> Result<()> {
    let is_supported = cfg!(all(target_os = "linux", target_arch = "x86_64"));
    ensure!(is_supported, "this task runs only on Linux on x86-64.");
    ensure!(std::fs::exists("crates/xtask")?, "run this task from the repository's root.");
    Ok(())
}
