//! Copies of the model on other disks. A wrong one would give wrong tokens, so every byte is compared.
//!
//! An empty file in `STATE/copies-v1` remembers a comparison. Its name is a hash of both sides'
//! paths, sizes and times, so writing to either calls for a new one.

use std::fs;
use std::path::{Path, PathBuf};

use blake3::{Hash, Hasher};
use spillway_formats::{Catalog, Extent, FileId};
use spillway_store::{Files, MOST_COPIES};

use crate::{Error, ErrorKind, Model, Options, Result};

/// The model's files, with its copies. `progress` is given the bytes compared and the bytes in all.
pub fn open(model: &Model, options: &Options, progress: &mut dyn FnMut(u64, u64)) -> Result<Files> {
    if options.copies.len() >= MOST_COPIES {
        let message = format!("there are too many copies. Give at most {}.", MOST_COPIES - 1);
        return Err(Error::new(ErrorKind::Request, message));
    }
    let (own, mut files) = (model.files(), Files::open(model.files())?);
    for copy in &options.copies {
        let paths = Catalog::open(copy)?.files().to_vec();
        let name = stamp(own.iter().chain(&paths)).to_hex();
        let proof = options.state.as_ref().map(|state| state.folder.join("copies-v1").join(&*name));
        if !proof.as_deref().is_some_and(Path::exists) {
            if !are_equal(own, &paths, progress)? {
                let message = format!(
                    "{copy:?} does not hold the same bytes as the model. Copy the model's files there again."
                );
                return Err(Error::new(ErrorKind::Model, message));
            }
            // Without the proof, they are only compared again.
            let _ = proof.as_deref().and_then(Path::parent).map(fs::create_dir_all);
            let _ = proof.map(fs::File::create);
        }
        files.add_copy(Files::open(&paths)?);
    }
    Ok(files)
}

fn stamp<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Hash {
    let mut hasher = Hasher::new();
    for path in paths {
        let facts = fs::metadata(path).ok().map(|facts| {
            // Unlike the other times, this one cannot be set back.
            #[cfg(unix)]
            let changed = {
                use std::os::unix::fs::MetadataExt;
                (facts.ctime(), facts.ctime_nsec())
            };
            #[cfg(not(unix))]
            let changed = facts.created().ok();
            (facts.len(), facts.modified().ok(), changed)
        });
        hasher.update(format!("{:?} {facts:?}\n", path.canonicalize().ok()).as_bytes());
    }
    hasher.finalize()
}

/// Both disks are read at once.
fn are_equal(
    own: &[PathBuf],
    copy: &[PathBuf],
    progress: &mut dyn FnMut(u64, u64),
) -> Result<bool> {
    let sizes = |paths: &[PathBuf]| -> Vec<u64> {
        paths.iter().map(|path| fs::metadata(path).map_or(0, |facts| facts.len())).collect()
    };
    let (sizes, others) = (&sizes(own), sizes(copy));
    if *sizes != others {
        return Ok(false);
    }
    let total_bytes = sizes.iter().sum();
    std::thread::scope(|scope| {
        let other = scope.spawn(|| digest(copy, sizes, &mut |_| {}));
        let own = digest(own, sizes, &mut |done_bytes| progress(done_bytes, total_bytes));
        Ok(own? == other.join().expect("hashing does not panic")?)
    })
}

fn digest(paths: &[PathBuf], sizes: &[u64], progress: &mut dyn FnMut(u64)) -> Result<Hash> {
    let (files, mut hasher) = (Files::open(paths)?, Hasher::new());
    for (file, &bytes) in (0..).map(FileId).zip(sizes) {
        let whole = Extent { file, offset: 0, bytes: bytes as usize };
        files.read_pieces(whole, |piece| progress(hasher.update(piece).count()))?;
    }
    Ok(hasher.finalize())
}
