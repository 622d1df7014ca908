//! A model that is on this machine.

use std::path::{Path, PathBuf};

use crate::name::ModelName;
use crate::select::pick;
use crate::{Error, Source};

#[derive(Clone, Debug)]
pub struct Installed {
    /// `owner/name[:quant]`, which leads to it.
    pub name: String,
    pub source: Source,
    /// The file or folder to open.
    pub path: PathBuf,
    /// What is on the disk so far.
    pub size_bytes: u64,
    /// False for a download that was interrupted, or that has lost a file.
    pub is_whole: bool,
    /// What a quant is looked for in; None for a folder of safetensors.
    pub(crate) stem: Option<String>,
    pub(crate) files: Vec<PathBuf>,
}

impl Installed {
    /// The path for people and other programs, which cannot open one of Ollama's manifests.
    pub fn shown_path(&self) -> &Path {
        if self.source == Source::Ollama { &self.files[0] } else { &self.path }
    }
}

/// What became of a model that was removed.
#[derive(Debug)]
pub struct Removed {
    pub name: String,
    pub freed_bytes: u64,
    /// Its files that another quantization needs, and what else was in the last one's folder.
    pub left: Vec<PathBuf>,
}

/// The one of a repository's `models` that `name` means.
pub(crate) fn choose<'a>(models: &'a [Installed], name: &ModelName) -> Option<&'a Installed> {
    let exact = models
        .iter()
        .find(|model| !name.is_file && model.name.eq_ignore_ascii_case(&name.to_string()));
    let stems = models.iter().filter_map(|model| Some((model.stem.as_deref()?, model)));
    exact.or_else(|| pick(&stems.collect::<Vec<_>>(), name).map(|&(_, model)| model))
}

/// The error for a name that could mean any of `models`.
pub(crate) fn several(models: &[Installed]) -> Error {
    Error::Several(models.iter().map(|model| &*model.name).collect::<Vec<_>>().join(" or "))
}
