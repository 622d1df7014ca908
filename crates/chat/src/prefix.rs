//! How many tokens two prompts share, without encoding both.

use std::collections::HashSet;

use spillway_tokenizer::{TokenId, Tokenizer};

/// The text after a difference can still change the tokens before it, but not from this far.
const LOOK_AHEAD_BYTES: usize = 64;

/// A rendered prompt, and the offsets at which the spelling of a control token is only text.
pub(crate) struct Text {
    pub text: String,
    pub marks: HashSet<usize>,
}

impl Text {
    fn encode(&self, tokenizer: &Tokenizer, start: usize, end: usize) -> Vec<TokenId> {
        tokenizer
            .encode_guarded(&self.text[start..end], |offset| self.marks.contains(&(start + offset)))
    }
}

pub(crate) struct Encoded<'a> {
    tokenizer: &'a Tokenizer,
    text: &'a str,
    pub tokens: Vec<TokenId>,
    /// Each control token's offset in the text and index in the tokens. Encoding can resume there.
    anchors: Vec<(usize, usize)>,
}

impl<'a> Encoded<'a> {
    pub fn new(tokenizer: &'a Tokenizer, prompt: &'a Text) -> Self {
        let (text, tokens) = (&prompt.text, prompt.encode(tokenizer, 0, prompt.text.len()));
        let (mut anchors, mut done) = (vec![(0, 0)], 0);
        for (index, &token) in
            tokens.iter().enumerate().filter(|(_, token)| tokenizer.is_control(**token))
        {
            let spelling = String::from_utf8_lossy(tokenizer.bytes(token));
            let mut offsets = text[done..].match_indices(&*spelling).map(|(at, _)| done + at);
            let Some(offset) = offsets.find(|offset| !prompt.marks.contains(offset)) else { break };
            anchors.push((offset, index));
            done = offset + spelling.len();
        }
        Self { tokenizer, text, tokens, anchors }
    }

    pub fn shared_tokens(&self, other: &Text) -> usize {
        let bytes = shared(self.text.as_bytes(), other.text.as_bytes());
        let (offset, index) =
            self.anchors[self.anchors.partition_point(|&(offset, _)| offset <= bytes) - 1];
        let end = other.text.ceil_char_boundary(bytes + LOOK_AHEAD_BYTES);
        index + shared(&self.tokens[index..], &other.encode(self.tokenizer, offset, end))
    }
}

fn shared<T: PartialEq>(one: &[T], other: &[T]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}
