//! The engine's one error, and how those of the crates below become it.

use spillway_ops::DeviceError;

use crate::{Fix, Setting};

/// What went wrong, as one line that names the cause and the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", self.worded(|setting| setting.to_string(), Fix::to_string))]
pub struct Error {
    kind: ErrorKind,
    /// What led to it, before all else.
    preface: String,
    /// The line opens with its name.
    setting: Option<Setting>,
    /// The line up to the fixes.
    message: String,
    fixes: Vec<Fix>,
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
        let (preface, message) = (String::new(), message.to_string());
        Self { kind, preface, setting: None, message, fixes: Vec::new(), tokens: None }
    }

    /// An error whose message goes on from the name of a setting.
    pub(crate) fn about(setting: Setting, kind: ErrorKind, message: impl ToString) -> Self {
        Self { setting: Some(setting), ..Self::new(kind, message) }
    }

    pub(crate) fn fixed_by(mut self, fixes: impl IntoIterator<Item = Fix>) -> Self {
        self.fixes.extend(fixes);
        self
    }

    /// Adds a fix to the one that the message of another crate ends with.
    pub(crate) fn or(self, fix: Fix) -> Self {
        Self { message: format!("{}, or", self.message.trim_end_matches('.')), ..self }
            .fixed_by([fix])
    }

    /// The same error, as the reason for something else.
    pub(crate) fn causing(self, effect: &str) -> Self {
        Self { message: format!("{effect}: {}", self.message), ..self }
    }

    pub(crate) fn after(self, preface: String) -> Self {
        Self { preface, ..self }
    }

    pub(crate) fn of_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// The line without its last sentence, the fix, for a caller that knows a better one.
    pub fn cause(&self) -> String {
        let line = self.to_string();
        line.rsplit_once(". ").map_or(line.trim_end_matches('.'), |(cause, _)| cause).into()
    }

    /// The ways round it that involve a setting, with their alternatives. The best comes first.
    pub fn fixes(&self) -> &[Fix] {
        &self.fixes
    }

    /// The line with the caller's own names for settings, and its own words for fixes. Those start
    /// with a verb in lower case.
    pub fn worded(
        &self,
        name: impl Fn(Setting) -> String,
        words: impl Fn(&Fix) -> String,
    ) -> String {
        let subject = self.setting.map(|setting| name(setting) + " ").unwrap_or_default();
        let (mut line, mut last_verb) = ([&*self.preface, &subject, &self.message].concat(), None);
        for words in self.fixes.iter().map(words) {
            let (verb, object) = words.split_once(' ').unwrap_or((&words, ""));
            line += &match last_verb.replace(verb.to_owned()) {
                Some(last) if last == verb => format!(", or {object}"),
                Some(_) => format!(", or {words}"),
                None if line.ends_with('.') => {
                    let (first, rest) = words.split_at(words.ceil_char_boundary(1));
                    format!(" {}{rest}", first.to_uppercase())
                }
                None => format!(" {words}"),
            };
        }
        line + last_verb.map_or("", |_| ".")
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
}

#[doc(hidden)]
impl From<spillway_store::Error> for Error {
    fn from(cause: spillway_store::Error) -> Self {
        let error = Self::new(ErrorKind::Io, &cause);
        match cause {
            spillway_store::Error::Memory { .. } => error.fixed_by([Fix::Lower(Setting::Memory)]),
            spillway_store::Error::Thread(_) => error.or(Fix::Lower(Setting::Threads)),
            _ => error,
        }
    }
}

#[doc(hidden)]
impl From<spillway_ops::Error> for Error {
    fn from(error: spillway_ops::Error) -> Self {
        match error {
            spillway_ops::Error::Store(error) => error.into(),
            spillway_ops::Error::Device(DeviceError { cause, remedies }) => {
                Self::new(ErrorKind::Device, cause)
                    .fixed_by(remedies.into_iter().map(Fix::of_remedy))
            }
        }
    }
}

#[doc(hidden)]
impl From<spillway_chat::Error> for Error {
    fn from(cause: spillway_chat::Error) -> Self {
        use spillway_chat::Error::{Cancelled, Missing, Sandbox, TooLong, TooManyTokens, Unusable};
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
        let fixes = match cause {
            Missing => vec![Fix::other("use an instruction-tuned model"), Fix::RawPrompt],
            Unusable(_) => vec![Fix::other("use another publisher's files"), Fix::RawPrompt],
            _ => Vec::new(),
        };
        Self { tokens, fixes, ..Self::new(kind, cause) }
    }
}
