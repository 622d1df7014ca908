//! Where the command keeps what is the user's own. Models and checkpoints are in the hub's cache.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use tempfile::NamedTempFile;

use crate::platform;

/// The ending of a file that is still being written.
pub const DRAFT: &str = "draft";

pub fn settings_file() -> Option<PathBuf> {
    Some(folder("XDG_CONFIG_HOME", "APPDATA", ".config")?.join("config.toml"))
}

/// One of the folders that only the user can read. It may not be there yet.
pub fn private(name: &str) -> io::Result<PathBuf> {
    let folder = folder("XDG_STATE_HOME", "LOCALAPPDATA", ".local/state");
    Ok(folder.ok_or_else(|| io::Error::other("there is no home folder"))?.join(name))
}

pub fn make_private(name: &str) -> io::Result<PathBuf> {
    let path = private(name)?;
    match fs::create_dir_all(&path).and_then(|()| platform::make_private(&path)) {
        Ok(()) => Ok(path),
        Err(cause) => Err(io::Error::other(format!("{path:?} cannot be used: {cause}"))),
    }
}

/// A new file in such a folder, which is deleted unless it is given another ending.
pub fn private_draft(name: &str, prefix: &str) -> io::Result<NamedTempFile> {
    let ending = format!(".{DRAFT}");
    tempfile::Builder::new().prefix(prefix).suffix(&ending).tempfile_in(make_private(name)?)
}

fn folder(variable: &str, on_windows: &str, at_home: &str) -> Option<PathBuf> {
    let absolute =
        |name| Some(with_home(Path::new(&env::var_os(name)?))).filter(|path| path.is_absolute());
    let usual = || match cfg!(windows) {
        true => absolute(on_windows),
        false => Some(env::home_dir()?.join(at_home)),
    };
    Some(absolute(variable).or_else(usual)?.join("spillway"))
}

/// A path that no shell has seen, with the user's home for a leading `~`.
pub fn with_home(path: &Path) -> PathBuf {
    let at_home = path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
    at_home.unwrap_or_else(|| path.into())
}
