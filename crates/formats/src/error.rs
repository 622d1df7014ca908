//! Why a model's files cannot be used.

use std::fmt::{self, Write};
use std::io;
use std::path::{Path, PathBuf};

/// One line that names the file, the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{}: {}", OneLine(&path.to_string_lossy()), OneLine(message))]
pub struct Error {
    kind: ErrorKind,
    path: PathBuf,
    message: String,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The file does not exist.
    Missing,
    /// The system would not open or read the file.
    Unreadable,
    /// The file is cut short, contradicts itself, or is not a model at all.
    Damaged,
    /// The file may be sound, but it needs something that Spillway does not implement.
    Unsupported,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// `cause` and `fix` are sentences without their full stops.
    pub fn new(kind: ErrorKind, path: &Path, cause: impl fmt::Display, fix: &str) -> Self {
        Self { kind, path: path.to_owned(), message: format!("{cause}. {fix}.") }
    }

    /// For a file whose bytes break its format, as those of a failed download do.
    pub fn damaged(path: &Path, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Damaged, path, cause, "Download or convert the model again")
    }

    /// For a file that is whole, so that another download would give the same.
    pub fn unexpected(path: &Path, cause: impl fmt::Display) -> Self {
        Self::unsupported(path, cause, "Use another conversion of the model")
    }

    pub fn unsupported(path: &Path, cause: impl fmt::Display, fix: &str) -> Self {
        Self::new(ErrorKind::Unsupported, path, cause, fix)
    }

    pub(crate) fn changed(path: &Path) -> Self {
        let fix = "Wait until nothing writes to it, then try again";
        Self::new(ErrorKind::Unreadable, path, "changed while the model was being opened", fix)
    }

    pub(crate) fn io(path: &Path, error: &io::Error) -> Self {
        let (kind, fix) = match error.kind() {
            io::ErrorKind::NotFound => {
                let fix = "Check the path, and that the download finished";
                return Self::new(ErrorKind::Missing, path, "no such file or folder", fix);
            }
            io::ErrorKind::PermissionDenied => (ErrorKind::Unreadable, "Check its permissions"),
            _ => (ErrorKind::Unreadable, "Check the path and the disk"),
        };
        Self::new(kind, path, format_args!("cannot be read: {error}"), fix)
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Messages quote untrusted files, which must not break the line, drive the terminal or flood it.
struct OneLine<'a>(&'a str);

/// Characters kept from each end of an overlong text: the cause opens it and the fix closes it.
const KEPT_CHARACTERS: usize = 300;

impl fmt::Display for OneLine<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dropped = KEPT_CHARACTERS..self.0.chars().count().saturating_sub(KEPT_CHARACTERS);
        for (index, character) in self.0.chars().enumerate() {
            if dropped.contains(&index) {
                if index == dropped.start {
                    formatter.write_char('…')?;
                }
            } else if character.is_control() {
                write!(formatter, "{}", character.escape_default())?;
            } else {
                formatter.write_char(character)?;
            }
        }
        Ok(())
    }
}
