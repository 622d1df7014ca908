//! Slots in size classes.

use spillway_formats::{Extent, FileId};
use spillway_store::{ExpertId, Index, Layout, PARTS, SlotId, Slots};

const EXPERTS: usize = 128;
const FEWEST: usize = 8;

/// Layers whose experts have these sizes.
fn layout(sizes: &[usize]) -> Layout {
    Layout::new(sizes.iter().map(|&bytes| {
        (0..EXPERTS).map(move |expert| {
            let mut parts = [Extent::default(); PARTS];
            parts[0] = Extent { file: FileId(0), offset: (expert * bytes) as u64, bytes };
            parts
        })
    }))
}

/// Forty layers of two to five sizes, some rare, of which the largest is up to twice the smallest.
fn mixed_sizes(random: &mut fastrand::Rng) -> Vec<usize> {
    let kinds: Vec<_> = (0..random.usize(2..=5)).map(|_| random.usize(1 << 20..2 << 20)).collect();
    (0..40).map(|_| kinds[random.usize(..kinds.len()).min(random.usize(..kinds.len()))]).collect()
}

#[test]
fn a_budget_holds_nearly_as_many_mixed_experts_as_their_padded_bytes_allow() {
    for seed in 0..8 {
        let layout = layout(&mixed_sizes(&mut fastrand::Rng::with_seed(seed)));
        let slots = Slots::for_reads(&layout, FEWEST);
        let padded: Vec<_> = (0..layout.layers()).map(|layer| layout.padded_bytes(layer)).collect();
        for budget in [300 << 20, 1 << 30, 4 << 30] {
            let capacity = (budget - slots.excess_bytes()) / slots.mean_bytes();
            assert!(slots.bytes(capacity) <= budget);
            let mut index = Index::new(layout.clone(), slots.clone());
            index.resize(capacity);
            // The layers take turns, as in decoding.
            for turn in 0..layout.experts() {
                let (layer, expert) =
                    (turn % layout.layers(), (turn / layout.layers()) as ExpertId);
                let slot = index.claim(layer, expert, |_| true).unwrap();
                assert!(slots.range(slot).len() >= padded[layer]);
            }
            let held = index.heat().filter(|&(_, is_cached)| is_cached).count();
            let allowed = budget * layout.layers() / padded.iter().sum::<usize>();
            assert!(100 * held >= 95 * allowed, "seed {seed}: {held} of {allowed}");
        }
    }
}

#[test]
fn no_prefix_exceeds_its_cost_and_all_the_slots_hold_every_expert() {
    for seed in 0..8 {
        let layout = layout(&mixed_sizes(&mut fastrand::Rng::with_seed(seed)));
        let (slots, all) = (Slots::for_reads(&layout, FEWEST), layout.experts());
        let (mean, excess) = (slots.mean_bytes(), slots.excess_bytes());
        assert!((0..=all).all(|count| slots.bytes(count) <= count * mean + excess));
        assert_eq!(slots.bytes(FEWEST), FEWEST * slots.largest_bytes());
        let mut index = Index::new(layout, slots);
        index.resize(all);
        for turn in 0..all {
            index.claim(turn / EXPERTS, (turn % EXPERTS) as ExpertId, |_| true);
        }
        assert!(index.heat().all(|(_, is_cached)| is_cached));
    }
}

#[test]
fn an_expert_borrows_a_larger_slot_and_never_a_smaller_one() {
    let layout = layout(&[4096, 8192]);
    let mut index = Index::new(layout.clone(), Slots::for_reads(&layout, 1));
    index.resize(2);
    assert_eq!(index.claim(0, 0, |_| true), Some(SlotId(1)));
    assert_eq!(index.claim(0, 1, |slot| slot.0 != 1), Some(SlotId(0)));
    assert_eq!(index.claim(1, 0, |slot| slot.0 != 0), None);
}

#[test]
fn warming_takes_only_the_favourites_that_evict_nothing() {
    let layout = layout(&[4096, 8192]);
    let mut index = Index::new(layout.clone(), Slots::for_reads(&layout, 1));
    index.resize(4);
    index.record(0, &[5, 5, 5, 6, 6, 7], 1);
    index.record(1, &[9], 1);
    let mut missing = index.missing_favourites();
    missing.sort_unstable();
    assert_eq!(missing, [(0, 6), (0, 7), (1, 9)]);
}
