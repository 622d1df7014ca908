//! Untested: this has only been type-checked.

use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::{env, io};

use anyhow::{Result, anyhow};
use signal_hook::consts::SIGINT;
use windows_sys::Win32::System::Console::{CTRL_CLOSE_EVENT, SetConsoleCtrlHandler};
use windows_sys::core::BOOL;

/// npm installs a command as a `.cmd` file.
pub fn find_program(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .flat_map(|folder| ["exe", "cmd"].map(|ending| folder.join(format!("{program}.{ending}"))))
        .find(|path| path.is_file())
}

/// The same for every name of a file but a hard link.
pub fn file_id(path: &Path, _facts: &Metadata) -> String {
    format!("{:?}", path.canonicalize().as_deref().unwrap_or(path))
}

/// The user's own folders are closed to others, and what is made in them inherits that.
pub fn is_private(_facts: &Metadata) -> bool {
    true
}

pub fn make_private(_folder: &Path) -> io::Result<()> {
    Ok(())
}

/// Sets `flag` when the console closes. Windows then leaves the program about five seconds.
pub fn on_hang_up(flag: Arc<AtomicBool>) {
    static FLAG: OnceLock<Arc<AtomicBool>> = OnceLock::new();
    extern "system" fn handle(event: u32) -> BOOL {
        let Some(flag) = FLAG.get().filter(|_| event == CTRL_CLOSE_EVENT) else { return 0 };
        flag.store(true, Ordering::Relaxed);
        // This is a thread of its own, and the process ends as soon as it returns.
        loop {
            std::thread::park();
        }
    }
    if FLAG.set(flag).is_ok() {
        // SAFETY: the handler lives as long as the program, and may run on any thread.
        unsafe { SetConsoleCtrlHandler(Some(handle), 1) };
    }
}

/// The console keeps what is typed as it is, so there is nothing to set.
pub struct TypeAhead;

impl TypeAhead {
    pub fn keep() -> Option<Self> {
        Some(Self)
    }
}

/// Gives the command's exit status.
pub fn run_in_foreground(command: &mut Command) -> Result<ExitCode> {
    // The console sends Ctrl-C to the agent too, which decides what it means.
    signal_hook::flag::register(SIGINT, Arc::default())?;
    // Closing it ends the agent, after which the server saves.
    on_hang_up(Arc::default());
    let status = command
        .status()
        .map_err(|error| anyhow!("cannot run {:?}: {error}", command.get_program()))?;
    let code = status.code().and_then(|code| u8::try_from(code).ok());
    Ok(code.map_or(ExitCode::FAILURE, ExitCode::from))
}
