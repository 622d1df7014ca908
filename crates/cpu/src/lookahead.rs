//! Reading a decoded token's likely experts while a layer's token mixer runs.
//!
//! The mixer changes the residual stream only a little, so the router, run before it, names most
//! of the picks. [`spillway_ops::Lookahead`] says whether that pays.

use spillway_ops::MixtureId;
use spillway_store::Store;

use crate::routing::{MOST_PICKS, pick};

/// Reads the likeliest of the experts that `logits` pick and the cache lacks. One read is over
/// before the mixer is, so the layer's own do not wait for it. Two or more measured slower.
pub fn guess(store: &mut Store, MixtureId(layer): MixtureId, logits: &[f32], per_token: usize) {
    let picks = &mut [0; MOST_PICKS][..per_token];
    pick(logits, picks);
    if let Some(missing) = picks.iter().position(|&expert| store.slot_of(layer, expert).is_none()) {
        store.anticipate(layer, picks[..=missing].iter().copied());
    }
}
