//! The merge table, and merging a word in n log n.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::error::excerpt;
use crate::vocabulary::Vocabulary;
use crate::{Error, TokenId};

/// Four times Gemma's, the longest list in use.
const MAX_MERGES: usize = 1 << 21;

#[derive(Clone, Copy)]
struct Merge {
    left: TokenId,
    right: TokenId,
    rank: u32,
    merged: TokenId,
}

/// Collects merges in the order of their rank.
#[derive(Default)]
pub(crate) struct MergeList {
    merges: Vec<Merge>,
    joined: Vec<u8>,
}

impl MergeList {
    /// Adds a merge that is written as its two halves with a space between them.
    pub fn push_line(&mut self, vocabulary: &Vocabulary, line: &str) -> Result<(), Error> {
        // The left half may itself be a space.
        let Some((space, _)) = line.char_indices().skip(1).find(|&(_, c)| c == ' ') else {
            return Err(Error::Invalid(format!("the merge `{}` is not a pair", excerpt(line))));
        };
        self.push(vocabulary, &line[..space], &line[space + 1..])
    }

    pub fn push(&mut self, vocabulary: &Vocabulary, left: &str, right: &str) -> Result<(), Error> {
        if self.merges.len() == MAX_MERGES {
            return Err(Error::Invalid(format!("it has more than {MAX_MERGES} merges")));
        }
        let (alphabet, joined) = (vocabulary.alphabet, &mut self.joined);
        joined.clear();
        let left_is_text = alphabet.decode(left, joined);
        let middle = joined.len();
        if !(left_is_text && alphabet.decode(right, joined)) {
            // No text can reach this merge.
            return Ok(());
        }
        let ids = [&joined[..middle], &joined[middle..], joined].map(|part| vocabulary.find(part));
        let [Some(left), Some(right), Some(merged)] = ids else {
            return Err(Error::Invalid(format!(
                "the merge of `{}` and `{}` needs a token that is not in the vocabulary",
                excerpt(left),
                excerpt(right)
            )));
        };
        // Text must never merge its way to a control token.
        if !vocabulary.is_control(merged) {
            self.merges.push(Merge { left, right, rank: self.merges.len() as u32, merged });
        }
        Ok(())
    }

    pub fn finish(self, token_count: usize) -> Merges {
        let mut merges = self.merges;
        // Of a repeated pair the last counts, as in the `tokenizers` package.
        merges.sort_unstable_by_key(|merge| {
            (u128::from(merge.left) << 64)
                | (u128::from(merge.right) << 32)
                | u128::from(!merge.rank)
        });
        merges.dedup_by_key(|merge| (merge.left, merge.right));
        merges.shrink_to_fit();
        let mut starts = vec![0; token_count + 1];
        for merge in &merges {
            starts[merge.left as usize + 1] += 1;
        }
        for left in 0..token_count {
            starts[left + 1] += starts[left];
        }
        Merges { merges, starts }
    }
}

pub(crate) struct Merges {
    /// Sorted by left token, then right.
    merges: Vec<Merge>,
    /// Where each left token's merges begin.
    starts: Vec<u32>,
}

const NOWHERE: usize = usize::MAX;

/// A node of a linked list. One that was merged into its left neighbour has no next.
struct Symbol {
    id: TokenId,
    previous: usize,
    next: usize,
}

/// The word being merged. Its buffers are reused from word to word.
#[derive(Default)]
pub(crate) struct Word {
    symbols: Vec<Symbol>,
    /// The rank and position of each pair that could merge when it was queued.
    queue: BinaryHeap<Reverse<(u32, usize)>>,
}

impl Word {
    pub fn push(&mut self, id: TokenId) {
        let position = self.symbols.len();
        let previous = position.checked_sub(1).unwrap_or(NOWHERE);
        self.symbols.push(Symbol { id, previous, next: position + 1 });
    }
}

impl Merges {
    /// Merges `word`, lowest rank first and leftmost first, and moves the result to `tokens`.
    pub fn drain(&self, word: &mut Word, tokens: &mut Vec<TokenId>) {
        for position in 0..word.symbols.len() {
            self.enqueue(word, position);
        }
        while let Some(Reverse((rank, position))) = word.queue.pop() {
            let symbols = &mut word.symbols;
            let Some(merge) = self.at(symbols, position).filter(|merge| merge.rank == rank) else {
                continue;
            };
            let right = symbols[position].next;
            let after = std::mem::replace(&mut symbols[right].next, NOWHERE);
            symbols[position].id = merge.merged;
            symbols[position].next = after;
            if let Some(symbol) = symbols.get_mut(after) {
                symbol.previous = position;
            }
            let before = symbols[position].previous;
            self.enqueue(word, before);
            self.enqueue(word, position);
        }
        let survivors = word.symbols.drain(..).filter(|symbol| symbol.next != NOWHERE);
        tokens.extend(survivors.map(|symbol| symbol.id));
    }

    fn enqueue(&self, word: &mut Word, position: usize) {
        if let Some(merge) = self.at(&word.symbols, position) {
            word.queue.push(Reverse((merge.rank, position)));
        }
    }

    fn at(&self, symbols: &[Symbol], position: usize) -> Option<Merge> {
        let left = symbols.get(position)?;
        let right = symbols.get(left.next)?;
        let id = left.id as usize;
        let row = &self.merges[self.starts[id] as usize..self.starts[id + 1] as usize];
        row.binary_search_by_key(&right.id, |merge| merge.right).ok().map(|found| row[found])
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&self.merges[..]) + size_of_val(&self.starts[..])
    }
}
