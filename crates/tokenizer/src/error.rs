/// Why a tokenizer could not be loaded.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model has no tokenizer at all.
    #[error(
        "the model has no tokenizer. Use a GGUF file that holds one, or put the model's \
         tokenizer.json in its folder."
    )]
    Missing,
    /// A well-formed tokenizer of a kind that is not implemented.
    #[error(
        "the model's tokenizer is not supported: {0}. Use a model with a byte-level or \
         Gemma-style BPE tokenizer."
    )]
    Unsupported(String),
    /// The tokenizer is whole, but contradicts itself or is beyond a limit.
    #[error("the model's tokenizer is not valid: {0}. Use another conversion of the model.")]
    Invalid(String),
    /// One of its files is not JSON, or is cut short.
    #[error("the model's tokenizer is damaged: {0}. Download the model again.")]
    Damaged(String),
    /// One of the files could not be read.
    #[error(transparent)]
    Read(#[from] spillway_formats::Error),
}

/// Text from a model file, made short and single-line for an error message.
pub(crate) fn excerpt(text: &str) -> String {
    text.chars().take(160).map(|c| if c.is_control() { '?' } else { c }).collect()
}
