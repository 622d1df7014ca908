//! Reads a layer's likely experts while its token mixer runs, when the disk would be idle.

use spillway_ops::MixtureId;
use spillway_store::{ExpertId, Store};

use crate::experts::Experts;
use crate::memory::{carve, room};
use crate::projection::{BLOCK_TOKENS, quantized_bytes};
use crate::routing::{MOST_PICKS, pick};

const MOST_EXPERTS: usize = 1024;

/// With this many picks for each expert, a pass needs nearly all of them, and no router is asked.
const PICKS_FOR_ALL: usize = 8;

/// A guess in flight stands before the demanded reads that follow it, so a token gets only a few.
const FLIGHTS_PER_TOKEN: usize = 2;

/// Under this many misses a layer, running the router twice costs more than the guesses save.
const WORTHWHILE_MISSES: f32 = 0.25;

/// The layers over which the misses are averaged.
const AVERAGED_LAYERS: f32 = 128.0;

pub fn workspace_bytes(experts: &Experts) -> usize {
    room::<f32>(BLOCK_TOKENS * experts.count)
        + room::<f32>(BLOCK_TOKENS * experts.hidden())
        + quantized_bytes(BLOCK_TOKENS, experts.hidden())
}

#[derive(Default)]
pub struct Lookahead {
    last_misses: u64,
    misses_per_layer: f32,
}

impl Lookahead {
    /// Takes the store's count of misses after each layer's request.
    pub fn observe(&mut self, misses: u64) {
        let new =
            (misses - std::mem::replace(&mut self.last_misses, misses)).min(MOST_PICKS as u64);
        self.misses_per_layer += (new as f32 - self.misses_per_layer) / AVERAGED_LAYERS;
    }

    /// `router` is given workspace, some rows of `x`, and the place for their logits.
    pub fn guess<'a>(
        &self,
        store: &mut Store,
        mut workspace: &'a mut [u8],
        (mixture, experts): (MixtureId, &Experts),
        x: &[f32],
        router: impl FnOnce(&'a mut [u8], &[f32], &mut [f32]),
    ) {
        let tokens = x.len() / experts.hidden();
        let flights =
            std::env::var("FL").map_or(FLIGHTS_PER_TOKEN, |v| v.parse().unwrap()) * tokens;
        if flights == 0 {
            return;
        }
        if tokens * experts.per_token >= PICKS_FOR_ALL * experts.count {
            return store.anticipate(mixture.0, 0..experts.count as ExpertId, flights);
        }
        if self.misses_per_layer < WORTHWHILE_MISSES {
            return;
        }
        let tokens = tokens.min(BLOCK_TOKENS);
        let logits = carve(&mut workspace, tokens * experts.count);
        router(workspace, &x[..tokens * experts.hidden()], logits);
        let mut named = [false; MOST_EXPERTS];
        let picks = logits.chunks_exact(experts.count).flat_map(|logits| {
            let mut picks = [0; MOST_PICKS];
            pick(logits, &mut picks[..experts.per_token]);
            picks.into_iter().take(experts.per_token)
        });
        let distinct =
            picks.filter(|&expert| !std::mem::replace(&mut named[usize::from(expert)], true));
        store.anticipate(mixture.0, distinct, flights);
    }
}
