use serde::{Deserialize, Serialize};

/// Why a conversation could not be turned into a prompt.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// The model has no chat template.
    #[error("the model has no chat template.")]
    Missing,
    /// The template does not parse, or exceeds a limit.
    #[error("the model's chat template is unusable: {0}.")]
    Unusable(String),
    /// The template fails while it runs.
    #[error(
        "the model's chat template fails on this request: {0}. Check the template's variables, or use another publisher's files."
    )]
    Failed(String),
    /// The template raised an exception about these messages or variables.
    #[error("the model's chat template refuses this conversation: {0}")]
    Refused(String),
    /// The rendered conversation is longer than any context.
    #[error(
        "the prompt is longer than {limit_bytes} bytes, far beyond the model's context. Shorten the conversation."
    )]
    TooLong { limit_bytes: usize },
    /// The end of the conversation alone passes [`crate::Limits::tokens`].
    #[error("the prompt has about {tokens} tokens, beyond the context. Shorten the conversation.")]
    TooManyTokens { tokens: usize },
    /// The prompt is no longer wanted.
    #[error("the request was cancelled.")]
    Cancelled,
    /// The process that runs templates and schemas could not be started.
    #[error(
        "the child process for templates cannot run: {0}. If the program was upgraded, restart it."
    )]
    Sandbox(String),
    /// The messages and the options do not go together.
    #[error("{0}")]
    #[serde(skip)]
    Invalid(#[serde(skip)] &'static str),
    /// A schema cannot be compiled, or an answer under it exceeds a limit.
    #[error("the schema cannot be enforced: {0}. Simplify it.")]
    Schema(String),
    /// One of the files could not be read.
    #[error(transparent)]
    #[serde(skip)]
    Read(#[from] spillway_formats::Error),
}

/// Text from a template, made short and single-line for an error message.
pub(crate) fn excerpt(text: impl ToString) -> String {
    text.to_string().chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
