//! The private file by which a server is found. The server holds a lock on it, so a file that
//! nobody has locked is left over from one that was killed.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::offer::Offer;
use crate::output::warn;
use crate::{folders, platform};

const FOLDER: &str = "servers";
const VERSION: u64 = 1;
/// The endings of the file's name, before and after the model has loaded.
const LOADING: &str = "loading";
const READY: &str = "json";
/// A model takes about 500 bytes.
const MAXIMUM_BYTES: u64 = 4 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    version: u64,
    pub pid: u32,
    pub address: SocketAddr,
    /// See [`spillway_server::Owner`].
    pub secret: String,
    pub api_key: Option<String>,
    /// The agent that `launch` started it for.
    pub agent: Option<String>,
    /// The first is the model on its command line.
    pub models: Vec<Offer>,
    #[serde(skip)]
    path: PathBuf,
}

impl Record {
    pub fn new(address: SocketAddr, secret: String, models: Vec<Offer>) -> Self {
        let (pid, path) = (std::process::id(), PathBuf::new());
        Self { version: VERSION, pid, address, secret, api_key: None, agent: None, models, path }
    }

    /// Those of the servers that are running.
    pub fn all() -> Vec<Self> {
        let entries = folders::private(FOLDER).and_then(fs::read_dir).into_iter().flatten();
        let mut paths = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
        paths.retain(|path| path.extension().is_some_and(|end| end == LOADING || end == READY));
        paths.sort();
        let read = |path: PathBuf| {
            Self::read(&path).unwrap_or_else(|cause| {
                warn(&format!("{path:?} is passed over: {cause}."));
                None
            })
        };
        paths.into_iter().filter_map(read).collect()
    }

    fn read(path: &Path) -> Result<Option<Self>> {
        let Some(file) = open_if_held(path)? else { return Ok(None) };
        let mut bytes = Vec::new();
        file.take(MAXIMUM_BYTES).read_to_end(&mut bytes)?;
        let json: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if json["version"].as_u64().is_some_and(|version| version != VERSION) {
            bail!("it is from another version of Spillway");
        }
        let Ok(record) = Self::deserialize(json) else { bail!("it is damaged") };
        Ok(Some(Self { path: path.into(), ..record }))
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn is_loading(&self) -> bool {
        self.is_held(LOADING)
    }

    pub fn is_running(&self) -> bool {
        self.is_loading() || self.is_held(READY)
    }

    fn is_held(&self, ending: &str) -> bool {
        matches!(open_if_held(&self.path.with_extension(ending)), Ok(Some(_)))
    }

    /// The server is shown as loading, until the result is told otherwise or dropped.
    pub fn publish(&self) -> io::Result<Published> {
        let mut draft = folders::private_draft(FOLDER, &format!("{}-", self.pid))?;
        io::Write::write_all(&mut draft, &serde_json::to_vec(self)?)?;
        // Unlike an exclusive lock, this one lets others read on Windows.
        draft.as_file().lock_shared()?;
        let path = draft.path().with_extension(LOADING);
        Ok(Published { _lock: draft.persist(&path)?, path })
    }
}

/// Deletes a file that is left over.
fn open_if_held(path: &Path) -> Result<Option<File>> {
    let Ok(facts) = fs::symlink_metadata(path) else { return Ok(None) };
    ensure!(facts.is_file() && platform::is_private(&facts), "it is not a file of yours alone");
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    if file.try_lock().is_err() {
        return Ok(Some(file));
    }
    let _ = fs::remove_file(path);
    Ok(None)
}

pub struct Published {
    path: PathBuf,
    _lock: File,
}

impl Published {
    pub fn set_ready(&mut self) -> io::Result<()> {
        let ready = self.path.with_extension(READY);
        fs::rename(&self.path, &ready).map(|()| self.path = ready)
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
