//! The bytes of every token, and the way back from bytes to a token.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::added::AddedToken;
use crate::alphabet::{Alphabet, unmark_spaces};
use crate::error::excerpt;
use crate::{Error, TokenId};

/// Four times the largest vocabulary in use.
pub(crate) const MAX_TOKENS: usize = 1 << 20;
/// With `MAX_TOKENS`, this keeps every offset within 32 bits.
const MAX_SPELLING_BYTES: usize = 2048;

pub(crate) struct Vocabulary {
    pub alphabet: Alphabet,
    text: Vec<u8>,
    /// Each token's start and end in `text`. An id that no file names is empty.
    spans: Vec<[u32; 2]>,
    control: Vec<bool>,
    /// The tokens that merging may reach, keyed by their bytes.
    index: HashTable<TokenId>,
    hasher: DefaultHashBuilder,
    byte_tokens: [Option<TokenId>; 256],
}

fn slice<'a>(text: &'a [u8], spans: &[[u32; 2]], id: TokenId) -> &'a [u8] {
    spans.get(id as usize).map_or(&[], |&[start, end]| &text[start as usize..end as usize])
}

impl Vocabulary {
    pub fn new(alphabet: Alphabet) -> Self {
        Self {
            alphabet,
            text: Vec::new(),
            spans: Vec::new(),
            control: Vec::new(),
            index: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            byte_tokens: [None; 256],
        }
    }

    /// Defines a token that merging may reach.
    pub fn insert(&mut self, id: TokenId, spelling: &str) -> Result<(), Error> {
        self.make_room(id, spelling)?;
        if !self.bytes(id).is_empty() {
            return Err(Error::Invalid(format!("two tokens have the id {id}")));
        }
        let start = self.text.len();
        let mut mergeable = false;
        if let Some(byte) = self.alphabet.fallback_byte(spelling) {
            self.text.push(byte);
            self.byte_tokens[usize::from(byte)] = Some(id);
        } else if self.alphabet.decode(spelling, &mut self.text) {
            mergeable = self.find(&self.text[start..]).is_none();
        } else {
            self.text.extend_from_slice(spelling.as_bytes());
        }
        self.spans[id as usize] = [start as u32, self.text.len() as u32];
        if mergeable {
            let hash = |&id: &TokenId| self.hasher.hash_one(slice(&self.text, &self.spans, id));
            self.index.insert_unique(hash(&id), id, hash);
            if let (Alphabet::Bytes, &[byte]) = (self.alphabet, &self.text[start..]) {
                self.byte_tokens[usize::from(byte)] = Some(id);
            }
        }
        Ok(())
    }

    /// Defines a token that is found by its spelling. One that `insert` defined keeps its bytes.
    pub fn insert_added(&mut self, token: &AddedToken) -> Result<(), Error> {
        self.make_room(token.id, &token.content)?;
        self.control[token.id as usize] = token.special;
        if self.bytes(token.id).is_empty() {
            let start = self.text.len() as u32;
            match self.alphabet {
                Alphabet::Bytes => self.text.extend(token.content.bytes()),
                Alphabet::Characters => self.text.extend(unmark_spaces(&token.content).bytes()),
            }
            self.spans[token.id as usize] = [start, self.text.len() as u32];
        }
        Ok(())
    }

    fn make_room(&mut self, id: TokenId, spelling: &str) -> Result<(), Error> {
        let id = id as usize;
        if id >= MAX_TOKENS {
            return Err(Error::Invalid(format!("id {id} is past the limit of {MAX_TOKENS}")));
        }
        if spelling.len() > MAX_SPELLING_BYTES {
            return Err(Error::Invalid(format!(
                "the token `{}` is longer than {MAX_SPELLING_BYTES} bytes",
                excerpt(spelling)
            )));
        }
        if id >= self.spans.len() {
            self.spans.resize(id + 1, [0, 0]);
            self.control.resize(id + 1, false);
        }
        Ok(())
    }

    pub fn shrink_to_fit(&mut self) {
        self.text.shrink_to_fit();
        self.spans.shrink_to_fit();
        self.control.shrink_to_fit();
    }

    pub fn find(&self, bytes: &[u8]) -> Option<TokenId> {
        self.index.find(self.hasher.hash_one(bytes), |&id| self.bytes(id) == bytes).copied()
    }

    pub fn byte_token(&self, byte: u8) -> Option<TokenId> {
        self.byte_tokens[usize::from(byte)]
    }

    /// Whether every byte that UTF-8 uses has a token.
    pub fn covers_all_text(&self) -> bool {
        (0..=0xbf).chain(0xc2..=0xf4).all(|byte| self.byte_token(byte).is_some())
    }

    pub fn bytes(&self, id: TokenId) -> &[u8] {
        slice(&self.text, &self.spans, id)
    }

    pub fn is_control(&self, id: TokenId) -> bool {
        self.control.get(id as usize) == Some(&true)
    }

    pub fn len(&self) -> usize {
        self.spans.len()
    }

    pub fn heap_bytes(&self) -> usize {
        self.text.capacity()
            + size_of_val(&self.spans[..])
            + self.control.capacity()
            + self.index.allocation_size()
    }
}
