//! A model's headers without its weights, which is enough to open and to plan it.

use std::path::{MAIN_SEPARATOR, Path, PathBuf};
use std::{env, io, thread};

use spillway_engine::Model;
use tempfile::TempDir;

use crate::cache::{delete, safe_path};
use crate::listing::{RemoteFile, is_projector, total_bytes};
use crate::part::Part;
use crate::pull::check_file_limit;
use crate::remote::Remote;
use crate::select::Selection;
use crate::{Error, Progress, hollow};

/// A tokenizer is the largest of the files that are fetched whole.
const MAX_WHOLE_BYTES: u64 = 128 << 20;
/// A larger vision projector is fetched only if its header is known to fit the model.
const MAX_UNCHECKED_BYTES: u64 = 50_000_000;

/// Temporary files of the right sizes, with holes for the weights. They go with this value.
pub struct Preview {
    /// The file or folder to open.
    pub path: PathBuf,
    pub download_bytes: u64,
    /// Why a vision projector or a draft head is left out.
    pub(crate) notes: Vec<String>,
    folder: TempDir,
}

/// A model that runs, or the reason why it does not.
pub(crate) type Verdict = Result<Preview, String>;

/// Opens a model as far as any use of it does.
pub(crate) fn open(path: &Path) -> spillway_engine::Result<Model> {
    Model::open(path).and_then(|model| model.tokenize("").map(|_| model))
}

impl Preview {
    /// Leaves in `selection` the vision projector and the draft head that are worth fetching.
    pub(crate) fn fetch(
        remote: &Remote,
        selection: &mut Selection,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Verdict, Error> {
        check_file_limit(&selection.files)?;
        let unusable = |cause| Error::Temporary(env::temp_dir(), cause);
        let folder = tempfile::Builder::new().prefix("spillway-").tempdir().map_err(unusable)?;
        let path = folder.path().join(selection.entry.as_deref().unwrap_or_default());
        let preview = Self { path, download_bytes: 0, notes: Vec::new(), folder };
        progress(Progress::Previewing);
        let mut pauses = |step: Progress| {
            if matches!(step, Progress::Pausing { .. }) {
                progress(step);
            }
        };
        preview.fill(remote, selection, &mut pauses).map_err(|error| match error {
            Error::Cache { cause, .. } => unusable(cause),
            Error::DiskFull(_) => unusable(io::ErrorKind::StorageFull.into()),
            error => error,
        })
    }

    fn fill(
        mut self,
        remote: &Remote,
        selection: &mut Selection,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Verdict, Error> {
        let (tokenizer, others): (Vec<_>, Vec<_>) =
            selection.files.iter().copied().partition(|file| file.path == "tokenizer.json");
        self.add(remote, &others, progress)?;
        // A tokenizer can be larger than all the rest, so it waits until it matters.
        if !tokenizer.is_empty() && Model::family_at(&self.path).is_ok() {
            self.add(remote, &tokenizer, progress)?;
        }
        let model = match open(&self.path) {
            Ok(model) => model,
            Err(error) => return Ok(Err(self.cause(&error))),
        };
        let is_large =
            |file: &&RemoteFile| is_projector(&file.path) && file.size_bytes > MAX_UNCHECKED_BYTES;
        if let (Some(at), Err(error)) =
            (selection.files.iter().position(is_large), model.check_vision())
        {
            selection.files.remove(at);
            self.notes.push(format!("the vision projector is passed over: {}", self.cause(&error)));
        }
        if !model.has_drafts() {
            let head = self.add_draft_head(remote, &selection.draft_heads, progress)?;
            selection.files.extend(head);
        }
        self.download_bytes = total_bytes(&selection.files);
        Ok(Ok(self))
    }

    /// The first of `heads` that the model takes up.
    fn add_draft_head<'a>(
        &mut self,
        remote: &Remote,
        heads: &[&'a RemoteFile],
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Option<&'a RemoteFile>, Error> {
        let mut note = None;
        for &head in heads {
            self.add(remote, &[head], progress)?;
            match Model::open(&self.path) {
                Ok(model) if model.has_drafts() => return Ok(Some(head)),
                Ok(model) => {
                    note = note.or(model.unused_draft_head().map(|error| self.cause(error)))
                }
                Err(error) => note = note.or(Some(self.cause(&error))),
            }
            delete(&safe_path(self.folder.path(), &head.path)?)?;
        }
        self.notes.extend(note);
        Ok(None)
    }

    /// A model can have hundreds of shards, so those after the first come several at a time.
    fn add(
        &self,
        remote: &Remote,
        files: &[&RemoteFile],
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(), Error> {
        let add = |file: &RemoteFile, progress: &mut dyn FnMut(Progress)| {
            let part = Part::new(safe_path(self.folder.path(), &file.path)?);
            let download = remote.download(file, &part);
            hollow::create(&part.path, file.size_bytes)?;
            if file.is_weights() || file.path.ends_with(".gguf") {
                hollow::fetch_header(&download, &remote.vocabulary, progress)
            } else if file.size_bytes <= MAX_WHOLE_BYTES {
                download.complete(progress)
            } else {
                Ok(())
            }
        };
        let Some((first, others)) = files.split_first() else { return Ok(()) };
        add(first, progress)?;
        others.chunks(remote.client.pace.connections).try_for_each(|files| {
            thread::scope(|scope| {
                let threads = Vec::from_iter(
                    files.iter().map(|file| scope.spawn(move || add(file, &mut |_| {}))),
                );
                threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
            })
        })
    }

    /// The loader's own fixes are for files on disk, and its paths lead into the temporary folder.
    fn cause(&self, error: &spillway_engine::Error) -> String {
        let folder = self.folder.path().display();
        let cause = error.cause().replace(&format!("{folder}{MAIN_SEPARATOR}"), "");
        cause.replace(&folder.to_string(), "").trim_start_matches(": ").into()
    }
}
