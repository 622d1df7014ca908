//! `owner/name[@revision][:quant]`, and the short names that stand for some.

use std::fmt;

use percent_encoding::percent_decode_str;

pub(crate) const MAIN: &str = "main";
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
    ("coder-next", "unsloth/Qwen3-Coder-Next-GGUF"),
    ("qwen3-next", "unsloth/Qwen3-Next-80B-A3B-Instruct-GGUF"),
    ("inkling", "ggml-org/Inkling-2-Mini-GGUF"),
    ("glm-4.7-flash", "unsloth/GLM-4.7-Flash-GGUF"),
    ("glm-5.3-flash", "unsloth/GLM-5.3-Flash-GGUF"),
    ("deepseek-v4", "unsloth/DeepSeek-V4-Flash-0731-GGUF"),
    ("deepseek-v4.1", "unsloth/DeepSeek-V4.1-Flash-1017-GGUF"),
    ("granite", "ibm-granite/granite-3.1-1b-a400m-instruct"),
];

#[derive(Clone)]
pub(crate) struct ModelName {
    /// `owner/name`, safe as a relative path and within a URL.
    pub repository: String,
    /// A branch, a tag or a commit, with `%2F` for a slash. None is the main branch.
    pub revision: Option<String>,
    pub quant: Option<String>,
    /// Whether `quant` stands for one file's whole path, and not for a word of it.
    pub is_file: bool,
}

impl ModelName {
    /// None for anything that was more likely meant as a path.
    pub fn parse(text: &str) -> Option<Self> {
        let is_path =
            [".gguf", ".safetensors", ".json", ".bin"].iter().any(|end| text.ends_with(end));
        Self::of_repository(text).filter(|name| name.quant.is_some() || !is_path)
    }

    /// The quant may come before or after the revision.
    pub fn of_repository(text: &str) -> Option<Self> {
        let after = |mark: char| text.split_once(mark)?.1.split([':', '@']).next();
        let repository = text.split([':', '@']).next()?;
        let known = SHORT_NAMES.iter().find(|(short, _)| short.eq_ignore_ascii_case(repository));
        let repository = known.map_or(repository, |(_, repository)| repository);
        let (owner, name) = repository.split_once('/')?;
        let is_valid = [owner, name].into_iter().chain(after(':')).all(is_valid_part)
            && [':', '@'].iter().all(|&mark| text.matches(mark).count() < 2);
        // Ollama's tag for the default.
        let quant = after(':').filter(|&quant| quant != "latest").map(String::from);
        let name = Self { repository: repository.into(), revision: None, quant, is_file: false };
        name.at(after('@').unwrap_or(MAIN)).filter(|_| is_valid)
    }

    /// None if `revision` is not safe as part of a folder's name.
    pub fn at(self, revision: &str) -> Option<Self> {
        let revision = percent_decode_str(revision).decode_utf8().ok()?;
        let encoded = Some(revision.replace('/', "%2F")).filter(|revision| revision != MAIN);
        revision.split('/').all(is_valid_part).then_some(Self { revision: encoded, ..self })
    }

    pub fn with_quant(&self, quant: Option<&str>) -> Self {
        Self { quant: quant.map(String::from), is_file: false, ..self.clone() }
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.repository)?;
        self.revision.iter().try_for_each(|revision| write!(formatter, "@{revision}"))?;
        self.quant.iter().try_for_each(|quant| write!(formatter, ":{quant}"))
    }
}

/// A path in a repository, spelled so that it can stand after the colon.
pub(crate) fn as_quant(path: &str) -> String {
    path.replace(|character| !is_valid_character(character), "-")
}

pub(crate) fn short_names() -> String {
    SHORT_NAMES.iter().map(|(short, _)| *short).collect::<Vec<_>>().join(", ")
}

fn is_valid_part(part: &str) -> bool {
    (1..=MAX_PART_BYTES).contains(&part.len())
        && !part.starts_with(['.', '-'])
        && part.chars().all(is_valid_character)
}

fn is_valid_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-_.".contains(character)
}
