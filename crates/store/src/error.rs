use std::io;
use std::path::PathBuf;

/// Why bytes could not be read, written or held.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open {path:?}: {cause}. Check that the file is there and readable.")]
    Open { path: PathBuf, cause: io::Error },
    #[error("reading {path:?} failed at byte {offset}: {cause}. Check the disk, then try again.")]
    Read { path: PathBuf, offset: u64, cause: io::Error },
    #[error(
        "{path:?} now ends before byte {end}: it was cut short while in use. Restore or download the file, then restart."
    )]
    Shrunk { path: PathBuf, end: u64 },
    #[error(
        "{path:?} has changed since the model was opened. Make sure that the file is whole and that nothing writes to it, then restart."
    )]
    Changed { path: PathBuf },
    #[error("the system refused {bytes} bytes of memory: {cause}.")]
    Memory { bytes: usize, cause: io::Error },
    #[error("cannot start a thread: {0}. Raise the limit on processes.")]
    Thread(io::Error),
    #[error("cannot write the trace {path:?}: {cause}. Free some space or choose another path.")]
    TraceWrite { path: PathBuf, cause: io::Error },
    #[error("{path:?} is not a usable route trace: {reason}.")]
    TraceFormat { path: PathBuf, reason: String },
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
