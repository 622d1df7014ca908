use std::fs::{self, Metadata, Permissions};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{env, mem, ptr};

use anyhow::{Result, anyhow};
use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use rustix::termios::{InputModes, LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

pub fn find_program(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

/// The same for every name of a file.
pub fn file_id(_path: &Path, facts: &Metadata) -> String {
    format!("{} {}", facts.dev(), facts.ino())
}

/// Whether it is the user's, and closed to everyone else.
pub fn is_private(facts: &Metadata) -> bool {
    facts.uid() == geteuid().as_raw() && facts.mode() & 0o077 == 0
}

pub fn make_private(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, Permissions::from_mode(0o700))?;
    let is_private = is_private(&fs::metadata(folder)?);
    is_private.then_some(()).ok_or_else(|| io::Error::other("other users could read it"))
}

/// Whether the program was started so as to outlive its terminal, as by `nohup`.
fn ignores_hang_up() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(SIGHUP, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Sets `flag` when the terminal closes, in place of ending the program.
pub fn on_hang_up(flag: Arc<AtomicBool>) {
    if !ignores_hang_up() {
        // Without a handler, the signal just ends the program.
        let _ = signal_hook::flag::register(SIGHUP, flag);
    }
}

/// While this exists, the terminal keeps what is typed or pasted for the line editor. Left to itself,
/// it would cut a line at 4,096 bytes, and would not mark a paste as one text.
pub struct TypeAhead(Termios);

impl TypeAhead {
    const MARK_PASTES: &str = "\x1b[?2004h";
    const STOP_MARKING_PASTES: &str = "\x1b[?2004l";

    pub fn keep() -> Option<Self> {
        // On these the editor reads plain lines.
        let is_plain = |name: String| ["dumb", "cons25", "emacs"].contains(&&*name.to_lowercase());
        if env::var("TERM").is_ok_and(is_plain) || !io::stdout().is_terminal() {
            return None;
        }
        let before = tcgetattr(io::stdin()).ok()?;
        let mut modes = before.clone();
        modes.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
        modes.input_modes -= InputModes::ICRNL;
        set_terminal(&modes, Self::MARK_PASTES);
        Some(Self(before))
    }
}

impl Drop for TypeAhead {
    fn drop(&mut self) {
        set_terminal(&self.0, Self::STOP_MARKING_PASTES);
    }
}

/// This fails only if the terminal is gone, which the next read reports.
fn set_terminal(modes: &Termios, sequence: &str) {
    let _ = tcsetattr(io::stdin(), OptionalActions::Now, modes);
    let _ = io::stdout().write_all(sequence.as_bytes()).and_then(|()| io::stdout().flush());
}

/// Gives the command's exit status, or 128 plus the signal that ended it.
pub fn run_in_foreground(command: &mut Command) -> Result<ExitCode> {
    // The terminal sends Ctrl-C and Ctrl-\ to the agent too. They are caught here, not ignored,
    // since the agent would inherit that.
    let hang_up = (!ignores_hang_up()).then_some(SIGHUP);
    let mut signals = Signals::new([SIGINT, SIGQUIT, SIGTERM, SIGCHLD].into_iter().chain(hang_up))?;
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
