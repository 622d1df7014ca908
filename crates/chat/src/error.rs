/// Why a conversation could not be turned into a prompt.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model has no chat template.
    #[error("the model has no chat template. Use an instruction-tuned model, or --raw.")]
    Missing,
    /// The template does not parse, fails while it runs, or exceeds a limit.
    #[error("the model's chat template is unusable: {0}. Download the model again, or use --raw.")]
    Unusable(String),
    /// The template raised an exception about these messages or variables.
    #[error("the model's chat template refuses this conversation: {0}")]
    Refused(String),
    /// The rendered conversation is longer than any context.
    #[error(
        "the prompt is longer than {limit_bytes} bytes, far beyond the model's context. Shorten the conversation."
    )]
    TooLong { limit_bytes: usize },
    /// The messages and the options do not go together.
    #[error("{0}")]
    Invalid(&'static str),
    /// A schema cannot be compiled, or an answer under it exceeds a limit.
    #[error("the schema cannot be enforced: {0}. Simplify it.")]
    Schema(String),
    /// One of the files could not be read.
    #[error(transparent)]
    Read(#[from] spillway_formats::Error),
}

/// Text from a template, made short and single-line for an error message.
pub(crate) fn excerpt(text: impl ToString) -> String {
    text.to_string().chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
