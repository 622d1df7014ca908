//! Keeps control tokens that are spelled in a message from acting as control tokens.
//!
//! A mark goes after the first character of each such spelling and travels through the template
//! with the text. It is taken out of the result, and its position tells the tokenizer what to
//! leave as text. The prompt is still encoded in one piece, so no token boundary moves.

use std::collections::HashSet;

/// A noncharacter, which Unicode reserves for this kind of use. One in the input is doubled.
pub(crate) const MARK: char = '\u{fdd0}';

pub(crate) struct Guard {
    /// Sorted, and none begins with another, so only a text's two neighbours can match it.
    spellings: Vec<String>,
    first_bytes: [bool; 256],
}

impl Guard {
    pub fn new<'a>(spellings: impl Iterator<Item = &'a str>) -> Self {
        let mut spellings: Vec<String> = spellings.map(String::from).collect();
        spellings.sort_unstable();
        spellings.dedup_by(|later, earlier| later.starts_with(earlier.as_str()));
        let mut first_bytes = [false; 256];
        for byte in spellings.iter().filter_map(|spelling| spelling.bytes().next()) {
            first_bytes[usize::from(byte)] = true;
        }
        Self { spellings, first_bytes }
    }

    pub fn mark(&self, text: &str) -> String {
        let trimmed = text.trim_end_matches(crate::jinja::is_space);
        let mut marked = String::with_capacity(text.len());
        for (offset, character) in text.char_indices() {
            marked.push(character);
            // A template may trim a message and join it to the next, so half a spelling at the
            // end counts too.
            let is_risky = self.first_bytes[usize::from(text.as_bytes()[offset])]
                && (self.begins_with_spelling(&text[offset..])
                    || (offset < trimmed.len() && self.begins_a_spelling(&trimmed[offset..])));
            if character == MARK || is_risky {
                marked.push(MARK);
            }
        }
        marked
    }

    fn begins_with_spelling(&self, text: &str) -> bool {
        let after = self.spellings.partition_point(|spelling| spelling.as_str() <= text);
        self.spellings[..after].last().is_some_and(|spelling| text.starts_with(spelling))
    }

    fn begins_a_spelling(&self, text: &str) -> bool {
        let after = self.spellings.partition_point(|spelling| spelling.as_str() < text);
        self.spellings.get(after).is_some_and(|spelling| spelling.starts_with(text))
    }
}

/// The text without its marks, and the offset of each character that had one.
pub(crate) fn unmark(marked: &str) -> (String, HashSet<usize>) {
    let mut text = String::with_capacity(marked.len());
    let mut offsets = HashSet::new();
    let mut last_offset = None;
    let mut characters = marked.chars().peekable();
    while let Some(character) = characters.next() {
        if character != MARK {
            last_offset = Some(text.len());
            text.push(character);
        } else if characters.next_if_eq(&MARK).is_some() {
            text.push(MARK);
        } else {
            offsets.extend(last_offset);
        }
    }
    (text, offsets)
}
