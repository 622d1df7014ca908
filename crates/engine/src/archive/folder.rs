//! The folder of saved state. Several processes may share it: a file appears whole or not at all,
//! never changes, and may vanish at any time. Only files with our names are ever removed.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use spillway_store::pages;
use tempfile::NamedTempFile;

use super::record::{Label, VERSION};

const PARTIAL: &str = "partial-";

/// Saving leaves a disk so much free, or this share of a small one.
const SPARED_BYTES: u64 = 1_000_000_000;
const SPARED_SHARE: u64 = 50;

/// A file counts as at least so large, which bounds their number under a quota.
const SMALLEST_BYTES: u64 = 4096;
pub const MOST_FILES: usize = 16_384;

pub struct Entry {
    pub label: Label,
    pub bytes: u64,
    pub used: SystemTime,
}

/// The files of every model.
#[derive(Default)]
pub struct Listing {
    pub entries: Vec<Entry>,
    /// Half-written files whose writer is gone, now removed.
    pub abandoned: usize,
}

impl Listing {
    pub fn bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.bytes).sum()
    }
}

pub struct Folder {
    pub path: PathBuf,
}

impl Folder {
    pub fn within(state_folder: &Path) -> Self {
        Self { path: state_folder.join(format!("checkpoints-v{VERSION}")) }
    }

    /// Makes the folder if it is missing, and private in any case.
    #[cfg(unix)]
    pub fn prepare(&self) -> io::Result<()> {
        use std::os::unix::fs::{DirBuilderExt, PermissionsExt};

        const PRIVATE: u32 = 0o700;
        fs::DirBuilder::new().recursive(true).mode(PRIVATE).create(&self.path)?;
        fs::set_permissions(&self.path, fs::Permissions::from_mode(PRIVATE))
    }

    /// It inherits who may read it, which in the user's profile is the user.
    #[cfg(windows)]
    pub fn prepare(&self) -> io::Result<()> {
        fs::create_dir_all(&self.path)
    }

    pub fn list(&self) -> Listing {
        let mut listing = Listing::default();
        for found in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let (name, Ok(facts)) = (found.file_name(), found.metadata()) else { continue };
            let Some(name) = name.to_str().filter(|_| facts.is_file()) else { continue };
            if let Some(label) = Label::parse(name) {
                let used = facts.modified().unwrap_or(SystemTime::UNIX_EPOCH);
                listing.entries.push(Entry { label, bytes: facts.len().max(SMALLEST_BYTES), used });
            } else if name.starts_with(PARTIAL) && facts.len() > 0 {
                // A writer locks its file before the first byte.
                let is_abandoned =
                    File::open(found.path()).is_ok_and(|file| file.try_lock().is_ok());
                listing.abandoned +=
                    usize::from(is_abandoned && fs::remove_file(found.path()).is_ok());
            }
        }
        listing
    }

    pub fn path_of(&self, label: &Label) -> PathBuf {
        self.path.join(label.file_name())
    }

    /// A private file that is removed unless it is persisted.
    pub fn begin_file(&self) -> io::Result<NamedTempFile> {
        let partial = tempfile::Builder::new().prefix(PARTIAL).tempfile_in(&self.path)?;
        // Without locks, a half-written file merely stays.
        let _ = partial.as_file().try_lock();
        Ok(partial)
    }

    pub fn remove(&self, label: &Label) {
        let _ = fs::remove_file(self.path_of(label));
    }

    /// Marks files as just used, each a little before the last, so that the later ones go first.
    pub fn touch<'a>(&self, labels: impl Iterator<Item = &'a Label>) {
        let mut time = SystemTime::now();
        for label in labels {
            let file = File::options().read(true).write(cfg!(windows)).open(self.path_of(label));
            let _ = file.and_then(|file| file.set_modified(time));
            time -= Duration::from_micros(1);
        }
    }

    /// How much may still be written before the disk is nearly full.
    pub fn writable_bytes(&self) -> u64 {
        let Some(space) = pages::space(&self.path) else { return u64::MAX };
        space.free_bytes.saturating_sub(SPARED_BYTES.min(space.total_bytes / SPARED_SHARE))
    }
}
