use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use spillway_engine::Bytes;

use crate::name::short_names;
use crate::{Quantization, Source};

/// Why a model could not be found or downloaded.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} does not exist. Give a GGUF file, a model folder, owner/name[:quant] or its address \
         on Hugging Face, or one of {names}.",
        names = short_names()
    )]
    NoSuchPath(PathBuf),
    #[error(
        "{0:?} is not a model's name. Give owner/name[:quant] or its address on Hugging Face, or one of {names}.",
        names = short_names()
    )]
    NotAName(String),
    #[error("{0} needs the network, and HF_HUB_OFFLINE is set. Unset it, or see `spillway list`.")]
    Offline(String),
    #[error("{0} has not been downloaded. `spillway list` shows what has.")]
    NotInstalled(String),
    #[error("{path:?} belongs to {tool}, so it is left alone. Remove it with that program.")]
    NotOurs { tool: Source, path: PathBuf },
    #[error("that name could mean {0}. Give one of those.")]
    Several(String),
    #[error("{0} is being downloaded by another process. Stop that first.")]
    InUse(String),
    #[error("this process may write files of only {0} bytes. Raise that with `ulimit -f`.")]
    FileLimit(u64),
    #[error(
        "{model} is not a path here, and Hugging Face does not offer it (status {status}). {advice}."
    )]
    Unavailable { model: String, status: u16, advice: &'static str },
    #[error("{0} has no GGUF file and no safetensors with a config.json. Choose another model.")]
    NoWeights(String),
    #[error("{model} has no {wanted}. {}", offer(runnable))]
    NoSuchQuant { model: String, wanted: String, runnable: Vec<Quantization> },
    #[error("{model} cannot run, so it is not downloaded: {cause}. {}", offer(runnable))]
    Refused { model: String, cause: String, runnable: Vec<Quantization> },
    #[error("{0} has no GGUF files to choose from. Give that name alone.")]
    NoQuants(String),
    #[error(
        "cannot download {what}: {cause}. Check the connection and run the command again; a \
         download resumes where it stopped."
    )]
    Network {
        what: String,
        cause: String,
        /// How long a server that is busy asks to be left alone; zero if it does not say.
        wait: Option<Duration>,
    },
    #[error("the hub's answer is unusable: {0}. Check HF_ENDPOINT, or choose another model.")]
    BadAnswer(String),
    #[error("{0} does not have the size or checksum that the hub lists. Run the command again.")]
    Mismatch(String),
    #[error(
        "the download needs {:.2} GB and {folder:?} has {:.2} GB free. Make room, or set \
         SPILLWAY_HOME to a folder on a larger disk.",
        *needed_bytes as f64 / 1e9,
        *free_bytes as f64 / 1e9
    )]
    NoSpace { folder: PathBuf, needed_bytes: u64, free_bytes: u64 },
    #[error("the disk filled up at {0:?}. Make room and run the command again to resume.")]
    DiskFull(PathBuf),
    #[error("cannot use {path:?}: {cause}. Fix that, or set SPILLWAY_HOME to another folder.")]
    Cache { path: PathBuf, cause: io::Error },
    #[error(
        "cannot keep the model's headers in {0:?}: {1}. Fix that, or set TMPDIR to another folder."
    )]
    Temporary(PathBuf, io::Error),
    #[error(
        "cannot delete {path:?}: {cause}. It is left, with what else `spillway list` shows. Fix that, and run the command again."
    )]
    Undeletable { path: PathBuf, cause: io::Error },
    #[error("cannot open {path:?}: {cause}. Check the path and its permissions.")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("there is no home folder to download into. Set SPILLWAY_HOME.")]
    NoHome,
}

impl Error {
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::DiskFull(path.into())
            }
            _ => Self::Cache { path: path.into(), cause },
        }
    }

    pub(crate) fn network(what: &str, cause: impl ToString) -> Self {
        Self::Network { what: excerpt(what), cause: excerpt(cause), wait: None }
    }
}

fn offer(runnable: &[Quantization]) -> String {
    let sized = |each: &Quantization| format!("{} ({})", each.name, Bytes(each.size_bytes));
    match Vec::from_iter(runnable.iter().map(sized)).join(", ") {
        names if names.is_empty() => {
            "Nothing else in that repository would run: choose another.".into()
        }
        names => format!("Use one of these, which would run: {names}."),
    }
}

/// Text from a server, made short and single-line for an error message.
pub(crate) fn excerpt(text: impl ToString) -> String {
    text.to_string().chars().take(400).map(|c| if c.is_control() { '?' } else { c }).collect()
}
