//! `owner/name[:quant]`, and the short names that stand for some.

use std::fmt;

/// The hub's own limit on each half of a name.
const MAX_PART_BYTES: usize = 96;

/// Each short name, and its repository.
pub const SHORT_NAMES: &[(&str, &str)] = &[
    ("qwen3.6", "unsloth/Qwen3.6-35B-A3B-GGUF"),
    ("qwen3.6-mlx", "mlx-community/Qwen3.6-35B-A3B-4bit"),
    ("flash-next", "unsloth/Qwen3.8-Flash-Next-GGUF"),
    ("gemma4", "unsloth/gemma-4-26B-A4B-it-GGUF"),
    ("gemma4-mlx", "mlx-community/gemma-4-26b-a4b-it-4bit"),
    ("gpt-oss", "ggml-org/gpt-oss-20b-GGUF"),
    ("gpt-oss-120b", "ggml-org/gpt-oss-120b-GGUF"),
    ("qwen3", "unsloth/Qwen3-30B-A3B-GGUF"),
    ("granite", "ibm-granite/granite-3.1-1b-a400m-instruct"),
];

#[derive(Clone, Copy)]
pub(crate) struct ModelName<'a> {
    /// `owner/name`, safe as a relative path and within a URL.
    pub repository: &'a str,
    pub quant: Option<&'a str>,
}

impl<'a> ModelName<'a> {
    /// None for anything that was more likely meant as a path.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (repository, quant) = match text.split_once(':') {
            Some((repository, quant)) => (repository, Some(quant)),
            None => (text, None),
        };
        let known = SHORT_NAMES.iter().find(|(short, _)| short.eq_ignore_ascii_case(repository));
        let repository = known.map_or(repository, |(_, repository)| repository);
        let (owner, name) = repository.split_once('/')?;
        let is_file = quant.is_none()
            && [".gguf", ".safetensors", ".json", ".bin"].iter().any(|end| name.ends_with(end));
        let is_valid = [owner, name].into_iter().chain(quant).all(is_valid_part);
        (is_valid && !is_file).then_some(Self { repository, quant })
    }
}

impl fmt::Display for ModelName<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.repository)?;
        self.quant.map_or(Ok(()), |quant| write!(formatter, ":{quant}"))
    }
}

pub(crate) fn short_names() -> String {
    SHORT_NAMES.iter().map(|(short, _)| *short).collect::<Vec<_>>().join(", ")
}

fn is_valid_part(part: &str) -> bool {
    (1..=MAX_PART_BYTES).contains(&part.len())
        && !part.starts_with(['.', '-'])
        && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
