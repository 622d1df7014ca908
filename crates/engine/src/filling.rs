//! Filling the empty slots of the expert caches, hottest experts first. It evicts none that
//! kernels read, and changes no result.

use std::cmp::Reverse;

use spillway_ops::{Backend, MixtureId};
use spillway_store::{ExpertId, Index};

use crate::Result;

/// Experts are taken in rounds of so many, which gives each layer several reads in flight.
const ROUND_EXPERTS: usize = 512;

/// A request waits for one batch at most: about 30 ms of an ordinary disk.
const BATCH_EXPERTS: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cache {
    /// The one that kernels read.
    First,
    /// A card's, in host memory.
    Second,
}

/// What is left to read. Each cache is looked at once, so this always ends.
pub struct Filling {
    cache: Cache,
    goes_on_to_second: bool,
    /// The last comes next.
    batches: Vec<(MixtureId, Vec<ExpertId>)>,
}

impl Filling {
    /// Only the experts that have been in use of late.
    pub fn of_favourites(backend: &mut dyn Backend) -> Self {
        let batches = batches(backend.index().missing_favourites());
        Self { cache: Cache::First, goes_on_to_second: false, batches }
    }

    /// As many experts as there is room for, in both caches.
    pub fn of_all(backend: &mut dyn Backend) -> Self {
        let index = backend.index();
        let batches = batches(index.fitting(by_heat(index)));
        Self { cache: Cache::First, goes_on_to_second: !index.has_room_for_all(), batches }
    }

    /// Reads for as long as `go_on` says, and says whether it came to the end.
    pub fn run(&mut self, backend: &mut dyn Backend, go_on: &dyn Fn() -> bool) -> Result<bool> {
        while go_on() {
            match (self.batches.pop(), self.cache) {
                (Some((mixture, experts)), Cache::First) => backend.preload(mixture, &experts)?,
                (Some((mixture, experts)), Cache::Second) => {
                    backend.preload_second(mixture, &experts)?
                }
                (None, Cache::First) if self.goes_on_to_second => {
                    (self.cache, self.batches) = (Cache::Second, batches(for_second(backend)));
                }
                (None, _) => return Ok(true),
            }
        }
        Ok(false)
    }
}

/// What the card lacks, and then what it has, since a prompt's scratch will take some of its slots.
fn for_second(backend: &mut dyn Backend) -> Vec<(usize, ExpertId)> {
    let card = backend.index();
    let (mut experts, heat) = (by_heat(card), Vec::from_iter(card.heat().map(|(heat, _)| heat)));
    experts.sort_by_key(|&(layer, expert)| card.slot_of(layer, expert).is_some());
    let Some(host) = backend.second_index() else { return Vec::new() };
    host.recall(heat.into_iter());
    host.fitting(experts)
}

/// Every expert. Among those that are equally hot, the layers take turns.
fn by_heat(index: &Index) -> Vec<(usize, ExpertId)> {
    let layout = index.layout();
    let all = (0..layout.layers())
        .flat_map(|layer| (0..layout.experts_in(layer)).map(move |it| (layer, it as ExpertId)));
    let mut all = Vec::from_iter(all.zip(index.heat()));
    all.sort_unstable_by_key(|&((layer, expert), (heat, _))| (Reverse(heat), expert, layer));
    all.into_iter().map(|(expert, _)| expert).collect()
}

fn batches(mut experts: Vec<(usize, ExpertId)>) -> Vec<(MixtureId, Vec<ExpertId>)> {
    experts.chunks_mut(ROUND_EXPERTS).for_each(<[_]>::sort_unstable);
    let layers = experts.chunk_by(|a, b| a.0 == b.0).flat_map(|layer| layer.chunks(BATCH_EXPERTS));
    let batch = |of: &[(usize, ExpertId)]| (MixtureId(of[0].0), of.iter().map(|it| it.1).collect());
    let mut batches = Vec::from_iter(layers.map(batch));
    batches.reverse();
    batches
}

#[cfg(test)]
mod tests {
    use spillway_store::Slots;

    use super::*;
    use crate::Model;

    #[test]
    fn hot_experts_come_first_and_then_the_layers_take_turns() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/models/qwen3/f16.gguf");
        let layout = Model::open(path).unwrap().network().manifest().layout();
        let mut index = Index::new(layout.clone(), Slots::for_reads(&layout, 0));
        index.resize(5);
        index.record(1, &[5, 5, 3], 1);
        index.claim(1, 3, |_| true);
        assert_eq!(index.fitting(by_heat(&index)), [(1, 5), (0, 0), (1, 0), (0, 1)]);
    }
}
