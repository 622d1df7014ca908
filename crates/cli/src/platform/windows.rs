//! Untested: this has only been type-checked.

use std::env;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use signal_hook::consts::SIGINT;

/// npm installs a command as a `.cmd` file.
pub fn find_program(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .flat_map(|folder| ["exe", "cmd"].map(|ending| folder.join(format!("{program}.{ending}"))))
        .find(|path| path.is_file())
}

/// Gives the command's exit status.
pub fn run_in_foreground(command: &mut Command) -> Result<ExitCode> {
    // The console sends Ctrl-C to the agent too, which decides what it means.
    signal_hook::flag::register(SIGINT, Arc::default())?;
    let status = command
        .status()
        .map_err(|error| anyhow!("cannot run {:?}: {error}", command.get_program()))?;
    let code = status.code().and_then(|code| u8::try_from(code).ok());
    Ok(code.map_or(ExitCode::FAILURE, ExitCode::from))
}
