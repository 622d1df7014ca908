//! Bringing a model's files up to what the hub lists.

use std::path::PathBuf;

use spillway_store::pages;

use crate::cache::{Cache, delete};
use crate::folders::size_of_file;
use crate::listing::{RemoteFile, base_name, total_bytes};
use crate::remote::Remote;
use crate::select::Selection;
use crate::{Error, Installed, Progress, checksum};

pub(crate) struct Pull<'a> {
    pub remote: &'a Remote<'a>,
    pub selection: &'a Selection<'a>,
    /// Whether files that were checked before are read again.
    pub verifies: bool,
}

impl Pull<'_> {
    /// Whether another tool's copy has the listed weights, and no other file that differs.
    pub fn is_met_by(
        &self,
        copy: &Installed,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<bool, Error> {
        for &file in &self.selection.files {
            let name = base_name(&file.path);
            // llama.cpp puts the repository before a file's name.
            let is_prefixed = |path: &PathBuf| path.to_string_lossy().ends_with(name);
            let is_named =
                |path: &&PathBuf| path.ends_with(name) || file.is_weights() && is_prefixed(path);
            let named = copy.files.iter().find(is_named);
            // Hugging Face's cache and Ollama name a file by its checksum.
            let is_labelled = |path: &PathBuf| {
                let real = path.canonicalize().unwrap_or_default();
                size_of_file(path) == Some(file.size_bytes)
                    && file.checksum().is_some_and(|sum| real.to_string_lossy().ends_with(sum))
            };
            // Ollama's file has no name of its own.
            let is_same = match named.or(copy.files.first().filter(|_| file.is_weights())) {
                Some(path) if !self.verifies && is_labelled(path) => true,
                // New weights have the size of the old, so that proves nothing.
                Some(path) => checksum::matches(path, file, progress)?,
                None => true,
            };
            if !is_same {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Downloads whichever of the files the cache lacks. An older version stays in use until the
    /// new one is whole.
    pub fn fill(
        &self,
        cache: &Cache,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Installed, Error> {
        let _lock = cache.lock(progress)?;
        let (mut missing, mut parts) = (Vec::new(), Vec::new());
        for &file in &self.selection.files {
            if !self.is_present(cache, file, progress)? {
                missing.push(file);
                parts.push((cache.claim_part(file)?, cache.path(&file.path)?));
            }
        }
        let total_bytes = total_bytes(&missing);
        let done_bytes: u64 = parts.iter().map(|(part, _)| part.done_bytes()).sum();
        check_room(cache, &missing, total_bytes.saturating_sub(done_bytes))?;
        let Remote { name, listing, .. } = self.remote;
        let quant = if name.is_file { &self.selection.quant } else { &name.quant };
        let name = &name.with_quant(quant.as_deref());
        cache.begin(name, &listing.commit, self.selection)?;
        let mut earlier_bytes = 0;
        for (listed, (part, _)) in missing.into_iter().zip(&parts) {
            self.remote.download(listed, part).complete(&mut |step| match step {
                Progress::Downloading { file, done_bytes, .. } => {
                    let done_bytes = earlier_bytes + done_bytes;
                    progress(Progress::Downloading { file, done_bytes, total_bytes });
                }
                other => progress(other),
            })?;
            earlier_bytes += listed.size_bytes;
        }
        cache.finish(name, &parts)
    }

    fn is_present(
        &self,
        cache: &Cache,
        file: &RemoteFile,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<bool, Error> {
        let (path, is_recorded) =
            (cache.path(&file.path)?, cache.has_recorded(file, &self.remote.listing.commit));
        if is_recorded && !self.verifies {
            return Ok(size_of_file(&path) == Some(file.size_bytes));
        }
        let can_tell = is_recorded || file.checksum().is_some();
        let is_same = can_tell && checksum::matches(&path, file, progress)?;
        if is_recorded && !is_same && path.exists() {
            progress(Progress::Damaged { file: &file.path });
            delete(&path)?;
        }
        Ok(is_same)
    }
}

fn check_room(cache: &Cache, files: &[&RemoteFile], needed_bytes: u64) -> Result<(), Error> {
    let free_bytes = pages::space(&cache.folder).map(|space| space.free_bytes);
    if let Some(free_bytes) = free_bytes.filter(|&free| free < needed_bytes) {
        return Err(Error::NoSpace { folder: cache.folder.clone(), needed_bytes, free_bytes });
    }
    check_file_limit(files)
}

pub(crate) fn check_file_limit(files: &[&RemoteFile]) -> Result<(), Error> {
    let limit_bytes = pages::file_limit_bytes();
    let fits = files.iter().all(|file| file.size_bytes <= limit_bytes);
    fits.then_some(()).ok_or(Error::FileLimit(limit_bytes))
}
