//! A repository's folder in the cache.
//!
//! ```text
//! HOME/models/v1/OWNER/NAME/      the files, under their names on the hub
//!     .spillway/lock              held by the process that is downloading
//!     .spillway/FILE-CONTENT.part an unfinished file
//!     .spillway/model.json        the record of a finished download; quant-QUANT.json for a quant
//! ```

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::excerpt;
use crate::listing::RemoteFile;
use crate::name::ModelName;
use crate::select::Selection;
use crate::{Error, Progress};

const LAYOUT: &str = "models/v1";

#[derive(Serialize, Deserialize)]
struct Record {
    commit: String,
    entry: Option<String>,
    /// Each file's name and size in bytes.
    files: Vec<(String, u64)>,
}

pub(crate) struct Cache {
    pub folder: PathBuf,
    state: PathBuf,
    record: PathBuf,
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn size_of_file(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|facts| facts.len())
}

impl Cache {
    pub fn new(home: &Path, name: &ModelName) -> Self {
        let folder = home.join(LAYOUT).join(name.repository);
        let state = folder.join(".spillway");
        let record = state.join(match name.quant {
            Some(quant) => format!("quant-{}.json", quant.to_ascii_lowercase()),
            None => "model.json".into(),
        });
        Self { folder, state, record }
    }

    /// The path to open, if the download finished and its files are all still there.
    pub fn finished(&self) -> Option<PathBuf> {
        let record: Record = serde_json::from_slice(&fs::read(&self.record).ok()?).ok()?;
        for (name, size_bytes) in &record.files {
            size_of_file(&self.path(name).ok()?).filter(|found| found == size_bytes)?;
        }
        self.entry_path(record.entry.as_deref()).ok()
    }

    /// Records the download as finished, and returns the path to open.
    pub fn finish(&self, commit: &str, selection: &Selection) -> Result<PathBuf, Error> {
        let files = selection.files.iter().map(|file| (file.path.clone(), file.size_bytes));
        let record = Record {
            commit: commit.into(),
            entry: selection.entry.clone(),
            files: files.collect(),
        };
        // A record that is cut short does not parse, and so counts as absent.
        let text = serde_json::to_vec_pretty(&record).map_err(std::io::Error::from);
        text.and_then(|text| fs::write(&self.record, text)).map_err(Error::at(&self.record))?;
        self.entry_path(selection.entry.as_deref())
    }

    fn entry_path(&self, entry: Option<&str>) -> Result<PathBuf, Error> {
        entry.map_or_else(|| Ok(self.folder.clone()), |name| self.path(name))
    }

    /// Where a file of the repository goes. No name leads out of the folder or into its state.
    pub fn path(&self, name: &str) -> Result<PathBuf, Error> {
        let is_safe = name.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
            && !name.contains(|c: char| c.is_control() || c == '\\' || c == ':');
        if !is_safe {
            return Err(Error::BadAnswer(format!("`{}` is not a safe file name", excerpt(name))));
        }
        Ok(self.folder.join(name))
    }

    /// Waits for any other process that is downloading here. The lock ends with the value.
    pub fn lock(&self, progress: &mut dyn FnMut(Progress)) -> Result<File, Error> {
        fs::create_dir_all(&self.state).map_err(Error::at(&self.state))?;
        let path = self.state.join("lock");
        let file = File::create(&path).map_err(Error::at(&path))?;
        match file.try_lock() {
            Ok(()) => Ok(()),
            Err(TryLockError::WouldBlock) => {
                progress(Progress::Waiting);
                file.lock()
            }
            Err(TryLockError::Error(error)) => Err(error),
        }
        .map_err(Error::at(&path))?;
        Ok(file)
    }

    /// Where `file` is collected. The name follows the content, so a part of an older version is
    /// never continued; any such part is removed.
    pub fn claim_part(&self, file: &RemoteFile) -> Result<PathBuf, Error> {
        let key = |text: &str| hex(&Sha256::digest(text)[..8]);
        let prefix = key(&file.path);
        let content = format!("{} {}", file.sha256().unwrap_or(&file.oid), file.size_bytes);
        let part = self.state.join(format!("{prefix}-{}.part", key(&content)));
        for entry in fs::read_dir(&self.state).map_err(Error::at(&self.state))?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) && entry.path() != part {
                fs::remove_file(entry.path()).map_err(Error::at(&entry.path()))?;
            }
        }
        Ok(part)
    }
}
