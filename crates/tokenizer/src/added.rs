//! Tokens that are found by their spelling, before any merging.

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use serde::Deserialize;

use crate::{Error, TokenId};

/// Gemma's six thousand added tokens take 80 KB.
const MAX_TOTAL_BYTES: usize = 1 << 20;

/// An entry of `added_tokens` in `tokenizer.json`.
#[derive(Default, Deserialize)]
pub(crate) struct AddedToken {
    /// In `tokenizer_config.json` it is the entry's key.
    #[serde(default = "no_id")]
    pub id: TokenId,
    pub content: String,
    #[serde(default)]
    pub special: bool,
    #[serde(default)]
    pub normalized: bool,
    #[serde(default)]
    pub lstrip: bool,
    #[serde(default)]
    pub rstrip: bool,
    #[serde(default)]
    pub single_word: bool,
}

/// Past the limit, so it is refused unless it is replaced.
fn no_id() -> TokenId {
    TokenId::MAX
}

impl AddedToken {
    /// DeepSeek spells its control tokens between full-width bars, as in `<｜User｜>` and `｜DSML｜`,
    /// and calls few of them special.
    pub fn with_implied_role(mut self) -> Self {
        let inner = self.content.trim_start_matches('<').trim_end_matches('>');
        self.special |= inner.strip_prefix('｜').is_some_and(|rest| rest.ends_with('｜'));
        self
    }

    /// Whether it is spelled like `<think>`, and so may mark structure without being special.
    pub fn is_tag(&self) -> bool {
        self.content.starts_with('<') && self.content.ends_with('>')
    }
}

pub(crate) enum Piece<'a> {
    Text(&'a str),
    Token(TokenId),
}

pub(crate) struct AddedTokens {
    pub tokens: Vec<AddedToken>,
    finder: AhoCorasick,
}

impl AddedTokens {
    pub fn new(mut tokens: Vec<AddedToken>) -> Result<Self, Error> {
        tokens.retain(|token| !token.content.is_empty());
        tokens.shrink_to_fit();
        if tokens.iter().any(|token| token.single_word) {
            return Err(Error::Unsupported("it has added tokens marked `single_word`".into()));
        }
        if tokens.iter().map(|token| token.content.len()).sum::<usize>() > MAX_TOTAL_BYTES {
            return Err(Error::Invalid(format!("its added tokens exceed {MAX_TOTAL_BYTES} bytes")));
        }
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(tokens.iter().map(|token| &token.content))
            .map_err(|error| Error::Invalid(format!("its added tokens: {error}")))?;
        Ok(Self { tokens, finder })
    }

    /// Cuts `text` at its added tokens, except those for which, with their offset, `stays_text` holds.
    pub fn cut(
        &self,
        text: &str,
        stays_text: &dyn Fn(&AddedToken, usize) -> bool,
        mut emit: impl FnMut(Piece),
    ) {
        let mut done = 0;
        if !self.tokens.is_empty() {
            for found in self.finder.find_iter(text) {
                let token = &self.tokens[found.pattern()];
                if found.start() < done || stays_text(token, found.start()) {
                    continue;
                }
                let (before, after) = (&text[done..found.start()], &text[found.end()..]);
                emit(Piece::Text(if token.lstrip { before.trim_end() } else { before }));
                emit(Piece::Token(token.id));
                done = text.len() - if token.rstrip { after.trim_start() } else { after }.len();
            }
        }
        emit(Piece::Text(&text[done..]));
    }

    pub fn heap_bytes(&self) -> usize {
        let spellings: usize = self.tokens.iter().map(|token| token.content.capacity()).sum();
        spellings + size_of_val(&self.tokens[..]) + self.finder.memory_usage()
    }
}
