/// What went wrong, as one line that names the cause and the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    tokens: Option<usize>,
}

/// The sort of an [`Error`], for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model's files are missing, damaged or of an unsupported kind.
    Model,
    /// The memory budget cannot work.
    Budget,
    /// The prompt is longer than the context.
    Context,
    /// An option, a sampling setting or a prompt is not valid.
    Request,
    /// Reading or writing a file failed, or the system refused a resource.
    Io,
    /// The back end is not available, or failed.
    Device,
    /// Too many requests are waiting.
    Busy,
    /// The request was cancelled, or the service stopped, before it could start.
    Cancelled,
}

/// The result of the engine's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), tokens: None }
    }

    /// About the length of a prompt that was refused as too long before it was made.
    pub fn estimated_tokens(&self) -> Option<usize> {
        self.tokens
    }

    /// The sort of error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

macro_rules! from {
    ($($source:ty => $kind:ident,)*) => {$(
        #[doc(hidden)]
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::new(ErrorKind::$kind, error)
            }
        }
    )*};
}

from! {
    spillway_formats::Error => Model,
    spillway_images::Error => Request,
    spillway_models::Error => Model,
    spillway_tokenizer::Error => Model,
    spillway_store::Error => Io,
}

#[doc(hidden)]
impl From<spillway_ops::Error> for Error {
    fn from(error: spillway_ops::Error) -> Self {
        match error {
            spillway_ops::Error::Store(error) => error.into(),
            spillway_ops::Error::Device(message) => Self::new(ErrorKind::Device, message),
        }
    }
}

#[doc(hidden)]
impl From<spillway_chat::Error> for Error {
    fn from(cause: spillway_chat::Error) -> Self {
        use spillway_chat::Error::{Cancelled, Sandbox, TooLong, TooManyTokens};
        const USUAL_BYTES_PER_TOKEN: usize = 4;
        let (kind, tokens) = match cause {
            TooLong { limit_bytes } => {
                (ErrorKind::Context, Some(limit_bytes / USUAL_BYTES_PER_TOKEN))
            }
            TooManyTokens { tokens } => (ErrorKind::Context, Some(tokens)),
            Cancelled => (ErrorKind::Cancelled, None),
            Sandbox(_) => (ErrorKind::Io, None),
            _ => (ErrorKind::Request, None),
        };
        Self { tokens, ..Self::new(kind, cause) }
    }
}
