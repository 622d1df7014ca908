//! What would get round an error, as facts. A program with flags or a form of its own words them.

use std::fmt;

use spillway_ops::Remedy;

/// Something that the caller chose, or could choose. It is shown as the field that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after its field")]
pub enum Setting {
    Memory,
    MemoryLimit,
    GpuMemory,
    Context,
    Threads,
    Backend,
    KeyValueBits,
    Parallel,
    Drafts,
    StateFolder,
    StateQuota,
    StateDailyLimit,
    VisionOff,
    Mmproj,
    ImageTokens,
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let field = match self {
            Self::Memory => "Options::memory",
            Self::MemoryLimit => "Options::memory_limit",
            Self::GpuMemory => "Options::gpu_memory",
            Self::Context => "Options::context",
            Self::Threads => "Options::threads",
            Self::Backend => "Options::backend",
            Self::KeyValueBits => "Options::key_value_bits",
            Self::Parallel => "Options::parallel",
            Self::Drafts => "Options::drafts",
            Self::StateFolder => "StateOptions::folder",
            Self::StateQuota => "StateOptions::quota_bytes",
            Self::StateDailyLimit => "StateOptions::daily_limit_bytes",
            Self::VisionOff => "VisionOptions::off",
            Self::Mmproj => "VisionOptions::mmproj",
            Self::ImageTokens => "VisionOptions::image_tokens",
        };
        write!(formatter, "`{field}`")
    }
}

/// One way round an [`crate::Error`]. A value is text such as `2.9GB`, `4096` or `cpu`, which
/// [`crate::Size`], a number or [`crate::Backend`] parses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fix {
    /// This value works.
    Set(Setting, String),
    /// A shorter context works with a smaller budget.
    ShorterContext {
        /// The context.
        tokens: usize,
        /// The least budget for it.
        budget: String,
    },
    /// A smaller value may work.
    Lower(Setting),
    /// A larger value may work.
    Raise(Setting),
    /// The default works.
    Unset(Setting),
    /// Another path may work.
    Path(Setting),
    /// A prompt without the chat template works.
    RawPrompt,
    /// Something that is no setting, in words that start with a verb.
    Other(String),
}

impl Fix {
    pub(crate) fn set(setting: Setting, value: impl ToString) -> Self {
        Self::Set(setting, value.to_string())
    }

    pub(crate) fn of_remedy(remedy: Remedy) -> Self {
        match remedy {
            Remedy::Advice(words) => Self::other(words),
            Remedy::Backend(name) => Self::set(Setting::Backend, name),
            Remedy::LessMemory => Self::Lower(Setting::Memory),
            Remedy::LessCardMemory => Self::Lower(Setting::GpuMemory),
            Remedy::Context(tokens) => Self::set(Setting::Context, tokens),
        }
    }

    pub(crate) fn other(words: impl Into<String>) -> Self {
        Self::Other(words.into())
    }
}

impl fmt::Display for Fix {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Set(setting, value) => write!(formatter, "set {setting} to {value}"),
            Self::ShorterContext { tokens, budget } => {
                write!(formatter, "set {} to {tokens} with {budget}", Setting::Context)
            }
            Self::Lower(setting) => write!(formatter, "lower {setting}"),
            Self::Raise(setting) => write!(formatter, "raise {setting}"),
            Self::Unset(setting) => write!(formatter, "leave {setting} at its default"),
            Self::Path(setting) => write!(formatter, "give another path in {setting}"),
            Self::RawPrompt => formatter.write_str("use `Model::raw_prompt`"),
            Self::Other(words) => formatter.write_str(words),
        }
    }
}
