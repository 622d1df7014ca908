//! How much of the vocabulary the draft head guesses from.
//!
//! The output matrix is most of a guess's cost. A vocabulary starts with its commonest tokens, so the
//! first rows are enough for most text. Not for all: Qwen's Chinese tokens start near 96,000.

use crate::TokenId;

const PARTS: usize = 8;
const RECENT_TOKENS: usize = 512;

/// A part of the output matrix costs about as much time as this share of guesses saves.
const PART_COST: f64 = 0.02;

/// The first so many tokens, as far as they pay for their rows in the recent part of `held`.
pub fn guessed_from(held: &[TokenId], vocabulary: usize) -> usize {
    let (part_tokens, mut uses) = (vocabulary.div_ceil(PARTS), [0; PARTS]);
    let recent = held.iter().rev().take(RECENT_TOKENS).map(|&token| token as usize);
    // The others are an image's.
    recent.filter(|&token| token < vocabulary).for_each(|token| uses[token / part_tokens] += 1);
    let covered = |parts: usize| f64::from(uses[..parts].iter().sum::<u32>());
    let gain = |&parts: &usize| covered(parts) - PART_COST * covered(PARTS) * parts as f64;
    let parts = (1..=PARTS).max_by(|a, b| gain(a).total_cmp(&gain(b))).unwrap_or(PARTS);
    vocabulary.min(parts * part_tokens)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_recent_text_but_not_a_rare_token() {
        let english = [[5; 90].as_slice(), &[150; 9], &[799]].concat().repeat(10);
        assert_eq!(guessed_from(&english, 800), 200);
        assert_eq!(guessed_from(&[english.as_slice(), &[450; 100]].concat(), 800), 500);
        assert_eq!(
            guessed_from(&[&[450; 1000], english.as_slice(), &[9999; 300]].concat(), 800),
            200
        );
        assert_eq!(guessed_from(&Vec::from_iter((0..797).step_by(2)), 797), 797);
    }
}
