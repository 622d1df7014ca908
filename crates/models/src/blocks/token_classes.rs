//! The classes of tokens whose text is the same but for case, accents and spaces.
//!
//! A GGUF lists each token's class. A folder has only their count, and they follow from its tokenizer.

use std::collections::HashMap;
use std::sync::OnceLock;

use spillway_formats::Result;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use crate::settings::{Name, Settings};

const COUNT: Name = Name("engram_compressed_vocab_size", "");

#[derive(Debug)]
pub struct TokenClasses {
    pub count: usize,
    tokens: usize,
    /// Numbered in the order of their first tokens.
    classes: OnceLock<Vec<u32>>,
}

impl TokenClasses {
    pub fn read(settings: &Settings, tokens: usize) -> Result<Self> {
        if settings.gguf().is_none() {
            let count = settings.count(COUNT, 1..=tokens)?;
            return Ok(Self { count, tokens, classes: OnceLock::new() });
        }
        let name = Name("", "engram.token_map");
        let class = |class: i64| u32::try_from(class).ok().filter(|&it| (it as usize) < tokens);
        let listed = settings.integers(name).filter(|listed| listed.len() == tokens);
        let classes: Vec<u32> = (listed.and_then(|listed| listed.into_iter().map(class).collect()))
            .ok_or_else(|| {
                settings.invalid(name, format_args!("a class for each of {tokens} tokens"))
            })?;
        let count = classes.iter().max().map_or(0, |&last| last as usize + 1);
        Ok(Self { count, tokens, classes: classes.into() })
    }

    pub fn bytes(&self) -> usize {
        self.tokens * size_of::<u32>()
    }

    /// Sorts the tokens by their `text`, unless that has been done.
    pub fn sort<'a>(&self, text: impl Fn(u32) -> &'a [u8]) -> Result<(), String> {
        if self.classes.get().is_some() {
            return Ok(());
        }
        let mut numbers = HashMap::new();
        let classes = Vec::from_iter((0..self.tokens as u32).map(|token| {
            let next = numbers.len() as u32;
            *numbers.entry(folded(text(token))).or_insert(next)
        }));
        if numbers.len() != self.count {
            let (found, key, count) = (numbers.len(), COUNT.0, self.count);
            return Err(format!(
                "has a tokenizer of {found} classes of tokens, but `{key}` is {count}"
            ));
        }
        _ = self.classes.set(classes);
        Ok(())
    }

    pub fn of(&self, token: u32) -> u32 {
        self.classes.get().expect("the vocabulary was read")[token as usize]
    }
}

/// What the tokens of a class have in common.
fn folded(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return bytes.iter().copied().map(spelling).collect();
    }
    let mut plain = String::new();
    let letters = text.nfkc().nfd().filter(|&letter| !is_combining_mark(letter));
    for letter in letters.flat_map(char::to_lowercase) {
        match letter {
            ' ' | '\t' | '\r' | '\n' if plain.ends_with(' ') => {}
            '\t' | '\r' | '\n' => plain.push(' '),
            _ => plain.push(letter),
        }
    }
    match plain.trim() {
        "" if plain == " " => plain,
        "" => text.into_owned(),
        // DeepSeek's code protects a lone space with this character, and so merges the two.
        trimmed => trimmed.replace('\u{e000}', " "),
    }
}

/// A byte as a byte-level vocabulary spells it: itself if it is visible, and the others from U+0100 on.
fn spelling(byte: u8) -> char {
    let is_visible = |byte: &u8| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..);
    let hidden_before = (0..byte).filter(|byte| !is_visible(byte)).count();
    if is_visible(&byte) {
        byte.into()
    } else {
        ('\u{100}'..).nth(hidden_before).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_folds_as_under_the_normalizers_of_the_tokenizers_package() {
        for (text, expected) in [
            (" Élan\n", "elan"),
            ("ＡＢ\t\r\nﬁ", "ab fi"),
            ("ΟΔΟΣ", "οδοσ"),
            ("\n\n", " "),
            ("\u{3000}", " "),
            ("\u{301}", "\u{301}"),
            ("\u{b}", "\u{b}"),
            ("की", "क"),
            ("a\u{fffd}", "aï¿½"),
        ] {
            assert_eq!(folded(text.as_bytes()), expected, "{text:?}");
        }
        assert_eq!(folded(b" \xe6\x88"), "ĠæĪ");
    }
}
