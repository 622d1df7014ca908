//! A model's headers without its weights, which is enough to plan it.

use std::fs::{self, File};
use std::path::PathBuf;

use spillway_formats::{Catalog, ErrorKind};
use spillway_store::pages;
use tempfile::TempDir;

use crate::cache::safe_path;
use crate::listing::RemoteFile;
use crate::part::Part;
use crate::pull::{Pull, check_file_limit};
use crate::{Error, Progress};

/// A GGUF does not say how long its header is, so more is fetched until the model opens. The last
/// step is past the limit on headers.
const HEADER_BYTES: [u64; 5] = [1 << 20, 4 << 20, 16 << 20, 48 << 20, 100 << 20];
/// Only the first file of a set has the vocabulary. Of the others, one part in so many is fetched.
const LATER_SHARE: u64 = 4;
/// A tokenizer is the largest of the files that are fetched whole.
const MAX_WHOLE_BYTES: u64 = 128 << 20;

/// Temporary files of the right sizes, with holes for the weights. They go with this value.
pub struct Preview {
    /// The file or folder to open.
    pub path: PathBuf,
    pub download_bytes: u64,
    _folder: TempDir,
}

impl Preview {
    pub(crate) fn fetch(pull: &Pull, progress: &mut dyn FnMut(Progress)) -> Result<Self, Error> {
        let files = &pull.selection.files;
        check_file_limit(files)?;
        let folder = tempfile::Builder::new().prefix("spillway-").tempdir();
        let folder = folder.map_err(Error::at(&std::env::temp_dir()))?;
        let mut hollow = Vec::new();
        for &file in files {
            let part = Part::new(safe_path(folder.path(), &file.path)?);
            fs::create_dir_all(part.path.parent().unwrap_or(folder.path()))
                .and_then(|()| {
                    pages::set_hollow_length(&File::create(&part.path)?, file.size_bytes)
                })
                .map_err(Error::at(&part.path))?;
            if file.is_weights() || file.path.ends_with(".gguf") {
                hollow.push((file, part));
            } else {
                fetch_start(pull, file, &part, MAX_WHOLE_BYTES, progress)?;
            }
        }
        let path = folder.path().join(pull.selection.entry.as_deref().unwrap_or_default());
        for bytes in HEADER_BYTES {
            for (index, (file, part)) in hollow.iter().enumerate() {
                let share = if index == 0 { 1 } else { LATER_SHARE };
                fetch_start(pull, file, part, bytes / share, progress)?;
            }
            // Whatever else is wrong, opening the model will say.
            if !Catalog::open(&path).is_err_and(|error| error.kind() == ErrorKind::Damaged) {
                break;
            }
        }
        let download_bytes = files.iter().map(|file| file.size_bytes).fold(0, u64::saturating_add);
        Ok(Self { path, download_bytes, _folder: folder })
    }
}

fn fetch_start(
    pull: &Pull,
    file: &RemoteFile,
    part: &Part,
    bytes: u64,
    progress: &mut dyn FnMut(Progress),
) -> Result<(), Error> {
    let total_bytes = bytes.min(file.size_bytes);
    pull.download(file, part).fetch(total_bytes, &mut |step| match step {
        Progress::Downloading { file, done_bytes, .. } => {
            progress(Progress::Downloading { file, done_bytes, total_bytes });
        }
        other => progress(other),
    })
}
