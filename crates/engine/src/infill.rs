//! Fill-in-the-middle: a prompt whose answer is the text between a prefix and a suffix.

use spillway_tokenizer::Tokenizer;

use crate::{Error, ErrorKind, Prompt, Result, TokenId};

// Each token as Qwen spells it, and as Granite does.
const PREFIX: &[&str] = &["<|fim_prefix|>", "<fim_prefix>"];
const SUFFIX: &[&str] = &["<|fim_suffix|>", "<fim_suffix>"];
const MIDDLE: &[&str] = &["<|fim_middle|>", "<fim_middle>"];
const PADDING: &[&str] = &["<|fim_pad|>", "<fim_pad>"];
const REPOSITORY: &[&str] = &["<|repo_name|>", "<reponame>"];
const FILE: &[&str] = &["<|file_sep|>"];
const END: &[&str] = &["<|endoftext|>", "<|end_of_text|>"];

/// The text around a gap that a model is to fill.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Infill {
    /// The text before the gap.
    pub prefix: String,
    /// The last of that text, kept apart if it changes with each key, so that the rest is reused.
    pub line: String,
    /// The text after the gap.
    pub suffix: String,
    /// The names and texts of other files. With a list, even an empty one, the prompt is laid out
    /// as a repository, as llama.cpp does.
    pub files: Option<Vec<(String, String)>>,
}

impl Infill {
    /// All the text in it.
    pub fn texts(&self) -> impl Iterator<Item = &String> {
        let files = self.files.iter().flatten().flat_map(|(name, text)| [name, text]);
        files.chain([&self.prefix, &self.line, &self.suffix])
    }

    pub(crate) fn prompt(&self, tokenizer: &Tokenizer) -> Result<Prompt> {
        let [prefix, suffix, middle] = markers(tokenizer)?;
        let plain = |text: &str| tokenizer.encode_guarded(text, |_| true);
        let heading = |marker, name: &str| {
            Some([vec![find(tokenizer, marker)?], plain(&format!("{name}\n"))].concat())
        };
        let mut tokens = tokenizer.prefix().to_vec();
        if let Some(files) = &self.files {
            tokens.extend(heading(REPOSITORY, "myproject").unwrap_or_default());
            for (name, text) in files {
                tokens.extend(
                    heading(FILE, name).unwrap_or_else(|| plain("\n\n--- snippet ---\n\n")),
                );
                tokens.extend(plain(text));
            }
            tokens.extend(heading(FILE, "filename").unwrap_or_default());
        }
        let system_tokens = tokens.len();
        tokens.extend([vec![prefix], plain(&self.prefix)].concat());
        let stable_tokens = tokens.len();
        tokens
            .extend([plain(&self.line), vec![suffix], plain(&self.suffix), vec![middle]].concat());
        let ends = [PREFIX, SUFFIX, MIDDLE, PADDING, REPOSITORY, FILE, END];
        let stop_tokens = ends.into_iter().filter_map(|marker| find(tokenizer, marker)).collect();
        Ok(Prompt { system_tokens, stable_tokens, stop_tokens, ..Prompt::from_tokens(tokens) })
    }
}

/// The tokens before the prefix, the suffix and the middle.
pub(crate) fn markers(tokenizer: &Tokenizer) -> Result<[TokenId; 3]> {
    match [PREFIX, SUFFIX, MIDDLE].map(|marker| find(tokenizer, marker)) {
        [Some(prefix), Some(suffix), Some(middle)] => Ok([prefix, suffix, middle]),
        _ => Err(Error::new(
            ErrorKind::Request,
            "this model has no tokens for fill-in-the-middle. Use a Qwen or Granite model, or send no suffix.",
        )),
    }
}

fn find(tokenizer: &Tokenizer, spellings: &[&str]) -> Option<TokenId> {
    spellings.iter().find_map(|spelling| tokenizer.token(spelling))
}
