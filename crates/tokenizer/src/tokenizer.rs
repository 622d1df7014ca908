use std::borrow::Cow;

use spillway_formats::{Catalog, Source};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use crate::added::{AddedToken, AddedTokens, Piece};
use crate::alphabet::{Alphabet, unmark_spaces};
use crate::merges::{MergeList, Merges, Word};
use crate::split::Split;
use crate::vocabulary::Vocabulary;
use crate::{Error, TokenId, folder, gguf};

/// What happens to text before it is merged.
#[derive(Default)]
pub(crate) struct Rules {
    pub nfc: bool,
    /// Applied in turn, each to the words of the one before.
    pub splits: Vec<Split>,
    /// A word that is itself a token is taken whole, whatever the merges would make of it.
    pub whole_words: bool,
}

/// The tokens that begin and end text.
#[derive(Default)]
pub(crate) struct Roles {
    pub bos: Option<TokenId>,
    pub eos: Option<TokenId>,
    pub prefix: Vec<TokenId>,
    pub suffix: Vec<TokenId>,
    pub stops: Vec<TokenId>,
}

/// A model's mapping between text and tokens.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    merges: Merges,
    rules: Rules,
    added_before_normalizing: AddedTokens,
    added_after_normalizing: AddedTokens,
    roles: Roles,
}

impl Tokenizer {
    /// Reads the tokenizer from a model's own files.
    pub fn new(catalog: &Catalog) -> Result<Self, Error> {
        match catalog.source() {
            Source::Gguf(metadata) => gguf::load(metadata),
            Source::Folder(folder) => Self::from_folder(&folder.path),
        }
    }

    /// Reads `tokenizer.json` and the configurations beside it. The folder needs no weights.
    pub fn from_folder(path: &std::path::Path) -> Result<Self, Error> {
        folder::load(path)
    }

    pub(crate) fn assemble(
        mut vocabulary: Vocabulary,
        merges: MergeList,
        added: Vec<AddedToken>,
        rules: Rules,
    ) -> Result<Self, Error> {
        if vocabulary.alphabet == Alphabet::Characters && !vocabulary.covers_all_text() {
            return Err(Error::Unsupported("some bytes have no fallback token".into()));
        }
        vocabulary.shrink_to_fit();
        // Control tokens are always sought in the text as given, so normalizing cannot make one.
        // So are the tags that normalizing leaves alone, so that a guard can find them by offset.
        let is_fixed_tag = |token: &AddedToken| {
            let text = &token.content;
            token.is_tag()
                && (text.is_ascii() || !rules.nfc)
                && normalize(text, vocabulary.alphabet, &rules) == *text
        };
        let (mut after, before): (Vec<_>, Vec<_>) = added
            .into_iter()
            .partition(|token| token.normalized && !token.special && !is_fixed_tag(token));
        for token in &mut after {
            token.content = normalize(&token.content, vocabulary.alphabet, &rules).into_owned();
        }
        Ok(Self {
            merges: merges.finish(vocabulary.len()),
            vocabulary,
            rules,
            added_before_normalizing: AddedTokens::new(before)?,
            added_after_normalizing: AddedTokens::new(after)?,
            roles: Roles::default(),
        })
    }

    pub(crate) fn with_roles(mut self, mut roles: Roles) -> Result<Self, Error> {
        if let Some(id) =
            roles.prefix.iter().chain(&roles.suffix).find(|&&id| id as usize >= self.len())
        {
            return Err(Error::Invalid(format!(
                "its first or last token {id} is not in the vocabulary"
            )));
        }
        roles.stops.sort_unstable();
        roles.stops.dedup();
        self.roles = roles;
        Ok(self)
    }

    /// Encodes `text`, recognising the control tokens spelled in it. Adds no prefix.
    pub fn encode(&self, text: &str) -> Vec<TokenId> {
        self.encode_except(text, &|_, _| false)
    }

    /// Encodes `text` with the spelling of any control token left as ordinary text.
    pub fn encode_plain(&self, text: &str) -> Vec<TokenId> {
        self.encode_except(text, &|token, _| token.special)
    }

    /// Encodes text of mixed trust. `stays_text` is given the byte offset at which a control
    /// token or a tag is spelled, and says whether to leave it as ordinary text.
    pub fn encode_guarded(&self, text: &str, stays_text: impl Fn(usize) -> bool) -> Vec<TokenId> {
        self.encode_except(text, &|token, at| (token.special || token.is_tag()) && stays_text(at))
    }

    fn encode_except(
        &self,
        text: &str,
        stays_text: &dyn Fn(&AddedToken, usize) -> bool,
    ) -> Vec<TokenId> {
        let mut tokens = Vec::new();
        let mut word = Word::default();
        self.added_before_normalizing.cut(text, stays_text, |piece| match piece {
            Piece::Token(id) => tokens.push(id),
            Piece::Text(text) => {
                let text = normalize(text, self.vocabulary.alphabet, &self.rules);
                self.added_after_normalizing.cut(&text, &|_, _| false, |piece| match piece {
                    Piece::Token(id) => tokens.push(id),
                    Piece::Text("") => {}
                    Piece::Text(text) => self.split(text, 0, &mut word, &mut tokens),
                });
            }
        });
        tokens
    }

    fn split(&self, text: &str, stage: usize, word: &mut Word, tokens: &mut Vec<TokenId>) {
        match self.rules.splits.get(stage) {
            Some(split) => split.each_word(text, |text| self.split(text, stage + 1, word, tokens)),
            None => self.merge(text, word, tokens),
        }
    }

    fn merge(&self, text: &str, word: &mut Word, tokens: &mut Vec<TokenId>) {
        let vocabulary = &self.vocabulary;
        let ordinary =
            |text: &str| vocabulary.find(text.as_bytes()).filter(|&id| !vocabulary.is_control(id));
        // A byte without a token is dropped, as the `tokenizers` package drops it.
        let push_bytes = |text: &str, word: &mut Word| {
            text.bytes().filter_map(|byte| vocabulary.byte_token(byte)).for_each(|id| word.push(id))
        };
        if self.rules.whole_words
            && let Some(id) = ordinary(text)
        {
            return tokens.push(id);
        }
        match vocabulary.alphabet {
            Alphabet::Bytes => push_bytes(text, word),
            Alphabet::Characters => {
                for character in text.split_inclusive(|_| true) {
                    match ordinary(character) {
                        Some(id) => word.push(id),
                        None => push_bytes(character, word),
                    }
                }
            }
        }
        self.merges.drain(word, tokens);
    }

    /// What the model expects before raw text: its BOS token, or nothing.
    pub fn prefix(&self) -> &[TokenId] {
        &self.roles.prefix
    }

    /// What it expects after raw text, which is seldom anything.
    pub fn suffix(&self) -> &[TokenId] {
        &self.roles.suffix
    }

    /// Every token that ends an answer, in ascending order.
    pub fn stop_tokens(&self) -> &[TokenId] {
        &self.roles.stops
    }

    /// The token that chat templates know as `bos_token`.
    pub fn bos(&self) -> Option<TokenId> {
        self.roles.bos
    }

    /// The token that chat templates know as `eos_token`.
    pub fn eos(&self) -> Option<TokenId> {
        self.roles.eos
    }

    /// A token's text, which may be part of a character. Empty beyond the vocabulary.
    pub fn bytes(&self, id: TokenId) -> &[u8] {
        self.vocabulary.bytes(id)
    }

    /// Whether the token marks structure, such as the end of a turn, and is not text.
    pub fn is_control(&self, id: TokenId) -> bool {
        self.vocabulary.is_control(id)
    }

    /// The spelling of every control token.
    pub fn control_spellings(&self) -> impl Iterator<Item = &str> {
        let added = self.added_before_normalizing.tokens.iter();
        added.filter(|token| token.special).map(|token| token.content.as_str())
    }

    /// The one token whose text is `spelling`.
    pub fn token(&self, spelling: &str) -> Option<TokenId> {
        let added = [&self.added_before_normalizing, &self.added_after_normalizing];
        let mut added = added.into_iter().flat_map(|added| &added.tokens);
        let added = added.find(|token| token.content == spelling).map(|token| token.id);
        added.or_else(|| self.vocabulary.find(spelling.as_bytes()))
    }

    /// One more than the highest id. A model's output may have further rows, for padding.
    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary is refused")]
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    /// The memory held, including the caches that encoding on one thread can fill.
    pub fn heap_bytes(&self) -> usize {
        self.vocabulary.heap_bytes()
            + self.merges.heap_bytes()
            + self.added_before_normalizing.heap_bytes()
            + self.added_after_normalizing.heap_bytes()
            + self.rules.splits.iter().map(Split::heap_bytes).sum::<usize>()
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Tokenizer").field("len", &self.len()).finish_non_exhaustive()
    }
}

fn normalize<'a>(text: &'a str, alphabet: Alphabet, rules: &Rules) -> Cow<'a, str> {
    let text = match alphabet {
        Alphabet::Bytes => Cow::Borrowed(text),
        Alphabet::Characters => Cow::Owned(unmark_spaces(text)),
    };
    if rules.nfc && is_nfc_quick(text.chars()) != IsNormalized::Yes {
        return Cow::Owned(text.nfc().collect());
    }
    text
}
