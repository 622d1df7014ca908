use std::env;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Result, anyhow};
use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

pub fn find_program(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

/// Gives the command's exit status, or 128 plus the signal that ended it.
pub fn run_in_foreground(command: &mut Command) -> Result<ExitCode> {
    // The terminal sends Ctrl-C and Ctrl-\ to the agent too. They are caught here, not ignored,
    // since the agent would inherit that.
    let mut signals = Signals::new([SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGCHLD])?;
    let mut child = command
        .spawn()
        .map_err(|error| anyhow!("cannot run {:?}: {error}", command.get_program()))?;
    loop {
        if let Some(status) = child.try_wait()? {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            return Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)));
        }
        for signal in signals.wait().filter(|signal| [SIGTERM, SIGHUP].contains(signal)) {
            let signal = if signal == SIGTERM { Signal::TERM } else { Signal::HUP };
            // This fails only if the agent is ending anyway.
            let _ = kill_process(Pid::from_child(&child), signal);
        }
    }
}
