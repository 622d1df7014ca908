//! A repository's folder among our own downloads.
//!
//! ```text
//! HOME/models/v1/OWNER/NAME/           the files, under their names on the hub; NAME@REVISION for a revision
//!     .spillway/lock                   held by the process that is downloading or removing
//!     .spillway/FILE-CONTENT.part      an unfinished file, and in .part.done the bytes that it has
//!     .spillway/model.json             the record of a finished download; quant-QUANT.json for a quant
//!     .spillway/model.pending          the same, of one that has begun
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::checksum::hex;
use crate::error::excerpt;
use crate::folders::{entries, repositories, size_of_file};
use crate::listing::{Listing, RemoteFile, is_companion};
use crate::name::ModelName;
use crate::part::Part;
use crate::record::Record;
use crate::select::{Selection, set_stem};
use crate::{Error, Installed, Progress, Removed, Source};

const LAYOUT: &str = "models/v1";
const STATE: &str = ".spillway";
const FINISHED: &str = "json";
const PENDING: &str = "pending";

/// A record, as it was found.
struct Kept {
    path: PathBuf,
    quant: Option<String>,
    is_finished: bool,
    record: Record,
}

pub(crate) struct Cache {
    pub folder: PathBuf,
    /// `owner/name[@revision]`.
    repository: String,
    state: PathBuf,
}

fn key(text: &str) -> String {
    hex(&Sha256::digest(text)[..8])
}

impl Cache {
    pub fn all(home: &Path) -> impl Iterator<Item = Self> + use<> {
        repositories(&home.join(LAYOUT)).into_iter().map(|(name, folder)| Self::at(name, folder))
    }

    /// The hub ignores the case of a name, so a folder in another case is the same one.
    pub fn new(home: &Path, repository: &str) -> Self {
        Self::all(home)
            .find(|cache| cache.repository.eq_ignore_ascii_case(repository))
            .unwrap_or_else(|| Self::at(repository.into(), home.join(LAYOUT).join(repository)))
    }

    fn at(repository: String, folder: PathBuf) -> Self {
        Self { state: folder.join(STATE), repository, folder }
    }

    /// The finished ones first. One that is cut short does not parse, and so counts as absent.
    fn records(&self) -> Vec<Kept> {
        let read = |(name, path): (String, PathBuf)| {
            let (stem, ending) =
                name.rsplit_once('.').filter(|(_, ending)| [FINISHED, PENDING].contains(ending))?;
            let record = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
            let quant = stem.strip_prefix("quant-").map(str::to_ascii_uppercase);
            Some(Kept { path, quant, is_finished: ending == FINISHED, record })
        };
        let mut records: Vec<_> = entries(&self.state).into_iter().filter_map(read).collect();
        records.sort_by_key(|kept| !kept.is_finished);
        records
    }

    /// One for each record, so a model that was pulled under two names is here twice.
    pub fn models(&self) -> Vec<Installed> {
        self.records().iter().filter_map(|kept| self.describe(kept).ok()).collect()
    }

    fn describe(&self, kept: &Kept) -> Result<Installed, Error> {
        let Record { entry, files, .. } = &kept.record;
        let mut model = Installed {
            name: kept.quant.iter().fold(self.repository.clone(), |name, quant| name + ":" + quant),
            source: Source::Spillway,
            path: entry.as_ref().map_or_else(|| Ok(self.folder.clone()), |name| self.path(name))?,
            size_bytes: 0,
            is_whole: kept.is_finished,
            stem: entry.as_deref().map(|name| set_stem(name).into()),
            files: Vec::new(),
        };
        for (name, size_bytes) in files {
            let path = self.path(name)?;
            let found = size_of_file(&path);
            let begun = || self.parts_of(name).map(|path| Part::new(path).done_bytes()).sum();
            model.size_bytes += found.unwrap_or_else(begun);
            model.is_whole &= found == Some(*size_bytes);
            model.files.push(path);
        }
        Ok(model)
    }

    /// Whether a finished download left this very content under this name.
    pub fn has_recorded(&self, file: &RemoteFile, commit: &str) -> bool {
        self.records().iter().any(|kept| kept.is_finished && kept.record.has(file, commit))
    }

    /// What an earlier pull of `name` chose among the same files, having read their headers.
    pub fn checked<'a>(&self, name: &ModelName, listing: &'a Listing) -> Option<Selection<'a>> {
        let paths = [PENDING, FINISHED].map(|ending| self.record_path(name, ending));
        let mut own = self.records().into_iter().filter(|kept| paths.contains(&kept.path));
        own.find_map(|kept| kept.record.checked(listing))
    }

    fn record_path(&self, name: &ModelName, ending: &str) -> PathBuf {
        self.state.join(match &name.quant {
            Some(quant) => format!("quant-{}.{ending}", quant.to_ascii_lowercase()),
            None => format!("model.{ending}"),
        })
    }

    /// Notes what is about to be downloaded, so that it can be listed and removed.
    pub fn begin(&self, name: &ModelName, commit: &str, chosen: &Selection) -> Result<(), Error> {
        let record = Record::new(commit, chosen);
        let path = self.record_path(name, PENDING);
        // An unfinished download of other files would be left with no record to remove it by.
        self.forget(|kept| kept.path == path, &record.files)?;
        record.save(&path)
    }

    /// Puts the finished parts in their places. No record is left over a mixture of two versions,
    /// and the files that only an older version had are removed.
    pub fn finish(&self, name: &ModelName, parts: &[(Part, PathBuf)]) -> Result<Installed, Error> {
        let (pending, finished) =
            (self.record_path(name, PENDING), self.record_path(name, FINISHED));
        let is_replaced = |name: &str| {
            let is_moved_to = |(_, path): &(Part, PathBuf)| *path == self.folder.join(name);
            !is_companion(name) && parts.iter().any(is_moved_to)
        };
        self.forget(
            |kept| {
                let is_outdated = kept.record.files.iter().any(|(name, _)| is_replaced(name));
                kept.is_finished && (kept.path == finished || is_outdated)
            },
            &[],
        )?;
        for (part, path) in parts {
            fs::create_dir_all(path.parent().unwrap_or(&self.folder))
                .and_then(|()| fs::rename(&part.path, path))
                .map_err(Error::at(path))?;
            part.discard();
        }
        fs::rename(&pending, &finished).map_err(Error::at(&finished))?;
        let kept = self.records().into_iter().find(|kept| kept.path == finished);
        let kept = kept.ok_or_else(|| Error::at(&finished)(io::ErrorKind::NotFound.into()))?;
        for Kept { path, mut record, .. } in self.records() {
            if record.adopt_companions(&kept.record) {
                record.save(&path)?;
            }
        }
        self.describe(&kept)
    }

    /// Removes a model under all its names, and with the last one the folder.
    pub fn remove(&self, model: &Installed) -> Result<Removed, Error> {
        let lock = self.lock_now()?.ok_or_else(|| Error::InUse(self.repository.clone()))?;
        let is_same = |other: Installed| other.path == model.path || other.name == model.name;
        self.forget(|kept| self.describe(kept).is_ok_and(is_same), &[])?;
        drop(lock);
        let mut left = Vec::from_iter(model.files.iter().filter(|path| path.exists()).cloned());
        let freed_bytes = model
            .size_bytes
            .saturating_sub(left.iter().filter_map(|path| size_of_file(path)).sum());
        if self.records().is_empty() {
            fs::remove_dir_all(&self.state).map_err(Error::at(&self.state))?;
            // A folder that somebody has put other files in stays.
            let _ = self.folder.ancestors().take(2).try_for_each(fs::remove_dir);
            left.extend(entries(&self.folder).into_iter().map(|(_, path)| path));
        }
        Ok(Removed { name: model.name.clone(), freed_bytes, left })
    }

    /// Removes some records, and the files and parts that neither another record nor `wanted` names.
    fn forget(&self, goes: impl Fn(&Kept) -> bool, wanted: &[(String, u64)]) -> Result<(), Error> {
        let (going, staying): (Vec<_>, Vec<_>) = self.records().into_iter().partition(goes);
        let is_needed = |name: &str| {
            staying
                .iter()
                .flat_map(|kept| &kept.record.files)
                .chain(wanted)
                .any(|(other, _)| other == name)
        };
        for kept in going {
            for (name, _) in kept.record.files.iter().filter(|(name, _)| !is_needed(name)) {
                let path = self.path(name)?;
                self.parts_of(name).chain([path.clone()]).try_for_each(|path| delete(&path))?;
                let mut folders =
                    path.ancestors().skip(1).take_while(|&folder| folder != self.folder);
                let _ = folders.try_for_each(fs::remove_dir);
            }
            delete(&kept.path)?;
        }
        Ok(())
    }

    pub fn path(&self, name: &str) -> Result<PathBuf, Error> {
        safe_path(&self.folder, name)
    }

    /// Waits for any other process that is downloading here. The lock ends with the value.
    pub fn lock(&self, progress: &mut dyn FnMut(Progress)) -> Result<File, Error> {
        if let Some(lock) = self.lock_now()? {
            return Ok(lock);
        }
        progress(Progress::Waiting);
        let file = self.lock_file()?;
        file.lock().map_err(Error::at(&self.state))?;
        Ok(file)
    }

    fn lock_now(&self) -> Result<Option<File>, Error> {
        let file = self.lock_file()?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(Error::at(&self.state)(error)),
        }
    }

    fn lock_file(&self) -> Result<File, Error> {
        let path = self.state.join("lock");
        fs::create_dir_all(&self.state).and_then(|()| File::create(&path)).map_err(Error::at(&path))
    }

    /// Where `file` is collected. The name follows the content, so a part of an older version is
    /// never continued; any such part is removed.
    pub fn claim_part(&self, file: &RemoteFile) -> Result<Part, Error> {
        let content = format!("{} {}", file.checksum().unwrap_or(&file.oid), file.size_bytes);
        let name = format!("{}-{}.part", key(&file.path), key(&content));
        let is_older = |path: &PathBuf| !path.to_string_lossy().contains(&name);
        self.parts_of(&file.path).filter(is_older).try_for_each(|path| delete(&path))?;
        Ok(Part::new(self.state.join(name)))
    }

    /// The parts of any version of a file, with their notes.
    fn parts_of(&self, name: &str) -> impl Iterator<Item = PathBuf> + use<> {
        let (prefix, all) = (key(name), entries(&self.state).into_iter());
        all.filter(move |(name, _)| name.starts_with(&prefix)).map(|(_, path)| path)
    }
}

/// Where a file of a repository goes. No name leads out of the folder or into its state.
pub(crate) fn safe_path(folder: &Path, name: &str) -> Result<PathBuf, Error> {
    let is_safe = name.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
        && !name.contains(|c: char| c.is_control() || c == '\\' || c == ':');
    if !is_safe {
        return Err(Error::BadAnswer(format!("`{}` is not a safe file name", excerpt(name))));
    }
    Ok(folder.join(name))
}

pub(crate) fn delete(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(Error::Undeletable { path: path.into(), cause })
        }
        _ => Ok(()),
    }
}
