//! Splitting text into the words within which tokens merge.

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_automata::{Input, PatternID};

use crate::Error;
use crate::error::excerpt;

pub(crate) const GPT2: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(crate) const DIGIT: &str = r"\p{N}";

/// How the usual patterns end: a run of white space leaves its last character to the next word.
/// This look-ahead is applied by hand, so that the rest runs on an automaton and never backtracks.
const SPACE_RULE: &str = r"|\s+(?!\S)|\s+";

/// The most that the lazily built automaton holds, in each direction.
const CACHE_BYTES: usize = 1 << 20;

pub(crate) struct Split {
    regex: Regex,
}

impl Split {
    pub fn new(pattern: &str) -> Result<Self, Error> {
        let unsupported =
            || Error::Unsupported(format!("it splits words at `{}`", excerpt(pattern)));
        // Possessive repetition would compile, with another meaning.
        if ["?+", "++", "]*+"].iter().any(|possessive| pattern.contains(possessive)) {
            return Err(unsupported());
        }
        let patterns = match pattern.strip_suffix(SPACE_RULE) {
            Some(words) => vec![words, r"\s+"],
            None => vec![pattern],
        };
        let regex = Regex::builder()
            .syntax(syntax::Config::new().multi_line(true))
            .configure(Regex::config().hybrid_cache_capacity(CACHE_BYTES))
            .build_many(&patterns)
            .map_err(|_| unsupported())?;
        if regex.is_match("") {
            return Err(unsupported());
        }
        Ok(Self { regex })
    }

    /// Emits each match, and each stretch between matches, in order.
    pub fn each_word(&self, text: &str, mut emit: impl FnMut(&str)) {
        let mut done = 0;
        while let Some(found) = self.regex.search(&Input::new(text).range(done..)) {
            if found.is_empty() {
                break;
            }
            let mut end = found.end();
            if found.pattern() != PatternID::ZERO && end < text.len() {
                let last = text.floor_char_boundary(end - 1);
                if last > found.start() {
                    end = last;
                }
            }
            if done < found.start() {
                emit(&text[done..found.start()]);
            }
            emit(&text[found.start()..end]);
            done = end;
        }
        if done < text.len() {
            emit(&text[done..]);
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.regex.memory_usage() + 2 * CACHE_BYTES
    }
}
