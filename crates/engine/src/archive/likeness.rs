//! Where a prompt parts from the conversations on the disk.

use std::cmp::Reverse;
use std::fs::File;

use blake3::Hash;

use super::folder::{Entry, Folder};
use super::record::{Kind, Label, Record};
use super::trail::{Digests, Trail};
use crate::TokenId;
use crate::sequence::{Likeness, common_tokens};
use crate::state::PIECE_POSITIONS;

/// Of the pieces that may go on where a trail ends, so many of the latest are opened.
const MOST_OPENED: usize = 8;

/// `entries` are the files of `identity`, and `trail` those of them that lie along `tokens`.
pub fn likeness<'a>(
    folder: &Folder,
    identity: &Hash,
    entries: impl Iterator<Item = &'a Entry>,
    trail: &Trail,
    tokens: &[TokenId],
) -> Option<Likeness> {
    let reach = trail.reach(0);
    let goes_on = |Entry { label: Label { kind, positions, .. }, .. }: &&Entry| {
        *kind == Kind::KeyValues && positions.contains(&reach) && positions.len() <= PIECE_POSITIONS
    };
    let mut others: Vec<_> = entries.filter(goes_on).collect();
    others.sort_unstable_by_key(|entry| Reverse(entry.used));
    let compare = |Entry { label, .. }: &Entry| {
        let saved = [&tokens[..label.positions.start], &tokens_of(folder, label)?].concat();
        let is_along = Digests::new(identity, &saved).up_to(saved.len()) == label.digest;
        let common = common_tokens(&saved, tokens);
        (is_along && common >= reach).then_some(Likeness { common, agrees: common == tokens.len() })
    };
    let closest = others.into_iter().take(MOST_OPENED).filter_map(compare).max();
    closest.or((reach > 0).then_some(Likeness { common: reach, agrees: true }))
}

fn tokens_of(folder: &Folder, label: &Label) -> Option<Vec<TokenId>> {
    let mut bytes = vec![0; 4 * label.positions.len()];
    Record::peek(&File::open(folder.path_of(label)).ok()?, label, &mut bytes).ok()?;
    Some(bytes.as_chunks().0.iter().copied().map(TokenId::from_le_bytes).collect())
}
