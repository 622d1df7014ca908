//! Measuring and emptying a state folder. This is safe beside a running server, which reads again
//! whatever it no longer finds. The count of the day's writes stays, as does any file that is not ours.

use std::path::Path;
use std::{fs, io};

use spillway_formats::Catalog;

use super::folder::{Entry, Folder};
use super::identity::{model_mark, model_of};
use crate::{Error, ErrorKind, Result};

/// The size of the checkpoints in a [state folder](crate::StateOptions::folder): those of the model
/// at a path, on every back end, or with `None` all.
pub fn state_bytes(folder: &Path, model: Option<&Path>) -> Result<u64> {
    Ok(entries(&Folder::within(folder), model)?.iter().map(|entry| entry.bytes).sum())
}

/// Removes those checkpoints, and gives their size. A model's files must still be there.
pub fn clear_state(folder: &Path, model: Option<&Path>) -> Result<u64> {
    let (folder, mut bytes) = (Folder::within(folder), 0);
    for entry in entries(&folder, model)? {
        let path = folder.path_of(&entry.label);
        match fs::remove_file(&path) {
            Ok(()) => bytes += entry.bytes,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => {
                let message = format!(
                    "the checkpoint {} cannot be removed: {cause}. Check the folder's permissions.",
                    path.display()
                );
                return Err(Error::new(ErrorKind::Io, message));
            }
        }
    }
    Ok(bytes)
}

fn entries(folder: &Folder, model: Option<&Path>) -> Result<Vec<Entry>> {
    let mut entries = folder.list().entries;
    if let Some(model) = model {
        let first_file = Catalog::open(model)?.files().first().map(fs::canonicalize);
        let mark = model_mark(first_file.and_then(io::Result::ok).as_deref());
        entries.retain(|entry| model_of(entry.label.owner) == mark);
    }
    Ok(entries)
}
