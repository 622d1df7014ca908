//! Runs an agent in the foreground, as a shell would.

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Result, anyhow};
use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

pub fn find(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

/// Keeps the requests for `host` away from any proxy that the environment names.
pub fn bypass_proxy(command: &mut Command, host: &str) {
    let own = |name| env::var(name).ok().filter(|hosts| !hosts.is_empty());
    for (name, other) in [("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY")] {
        let hosts = match own(name).or_else(|| own(other)) {
            // Many clients know this wildcard only when it stands alone.
            Some(hosts) if hosts == "*" => hosts,
            Some(hosts) => format!("{hosts},{host}"),
            None => host.to_owned(),
        };
        command.env(name, hosts);
    }
}

/// Gives the command's exit status, or 128 plus the signal that ended it.
pub fn run(command: &mut Command) -> Result<ExitCode> {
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
