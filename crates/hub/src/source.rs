use std::fmt;

/// The program in whose folder a model is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Spillway,
    HuggingFace,
    LmStudio,
    LlamaCpp,
    Ollama,
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Spillway => "Spillway",
            Self::HuggingFace => "Hugging Face",
            Self::LmStudio => "LM Studio",
            Self::LlamaCpp => "llama.cpp",
            Self::Ollama => "Ollama",
        })
    }
}
