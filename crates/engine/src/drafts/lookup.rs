//! Where the end of a sequence has occurred before, and what followed it there.
//!
//! It is one scan of the tokens, with no index to keep. Attention reads a thousand times as much.

use std::cmp::Reverse;

use crate::TokenId;

/// A longer match is no more likely to go on.
pub const LONGEST_MATCH: usize = 32;

/// The earlier tokens that equal the sequence's last ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    /// The position after them.
    pub end: usize,
    pub length: usize,
}

impl Match {
    /// The longest match for the sequence of `held` and then `last`. Of equals, that which ends
    /// nearest to `near`.
    pub fn find(held: &[TokenId], last: TokenId, near: usize) -> Option<Self> {
        let matches =
            held.iter().enumerate().filter(|&(_, &token)| token == last).map(|(at, _)| {
                let pairs = held[..at].iter().rev().zip(held.iter().rev()).take(LONGEST_MATCH - 1);
                Self {
                    end: at + 1,
                    length: 1 + pairs.take_while(|(then, now)| then == now).count(),
                }
            });
        matches.max_by_key(|found| (found.length, Reverse(found.end.abs_diff(near))))
    }

    /// How the sequence goes on if it keeps repeating. After its end, it repeats its own repeat.
    pub fn sequel(self, held: &[TokenId], last: TokenId) -> impl Iterator<Item = TokenId> {
        held[self.end..].iter().copied().chain([last]).cycle()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The match's length, and the next five characters.
    fn guess(text: &str, near: usize) -> Option<(usize, String)> {
        let tokens = Vec::from_iter(text.chars().map(TokenId::from));
        let (&last, held) = tokens.split_last().unwrap();
        let found = Match::find(held, last, near)?;
        Some((found.length, found.sequel(held, last).take(5).flat_map(char::from_u32).collect()))
    }

    #[test]
    fn the_longest_match_wins_and_then_the_nearest() {
        assert_eq!(guess("abc", 0), None);
        assert_eq!(guess("src/main.rs lib/tests src/", 16), Some((4, "main.".into())));
        assert_eq!(guess("a=first b=other c=", 0), Some((1, "first".into())));
        assert_eq!(guess("a=first b=other c=", usize::MAX), Some((1, "other".into())));
    }

    #[test]
    fn a_short_period_goes_on_past_the_end() {
        assert_eq!(guess("xaba", 0), Some((1, "babab".into())));
        assert_eq!(guess(&"-".repeat(99), usize::MAX), Some((LONGEST_MATCH, "-----".into())));
    }
}
