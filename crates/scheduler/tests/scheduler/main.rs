//! The scheduler against a fake device, from seeds.

mod fake;
mod rig;

use std::time::Duration;

use fake::Habits;
use rig::{EXPERTS, LAYERS, LONG, Memory, PER_TOKEN, Rig};
use spillway_ops::{CpuShare, Error, Result};
use spillway_store::ExpertId;

const ALL: usize = LAYERS * EXPERTS;
const MEMORIES: [Memory; 4] = [
    Memory::Card { host_slots: 0 },
    Memory::Card { host_slots: 9 },
    Memory::Card { host_slots: ALL },
    Memory::Shared,
];
const CACHED: Memory = MEMORIES[2];

/// One random step of a back end's life.
fn step<const RUNS_HITS: bool>(rig: &mut Rig<RUNS_HITS>) -> Result<()> {
    let tokens = [1, 1, 1, 1, 2, 5, LONG][rig.random.usize(..7)];
    let (slots, layer) = (rig.random.usize(1..=ALL), rig.random.usize(..LAYERS));
    match rig.random.u8(..20) {
        0 => rig.resize(slots),
        1 => rig.resize([1, 2, ALL - 1, ALL][layer]),
        2 | 3 => rig.preload(layer, &Vec::from_iter(0..slots.min(EXPERTS) as ExpertId)),
        4 => rig.start_pass(tokens, layer).map(drop),
        // As when no logits are read.
        5 | 6 => rig.start_pass(tokens, usize::MAX).map(drop),
        _ => rig.pass(tokens),
    }
}

/// Runs each kind of device from some seeds, with queues that are as late as can be, or random.
macro_rules! for_each_rig {
    ($seeds:expr, $habits:expr, |$rig:ident| $body:expr) => {
        for (seed, memory) in $seeds.flat_map(|seed| MEMORIES.map(|memory| (seed, memory))) {
            let habits = Habits { eagerness: [0, 30, 80][seed as usize % 3], ..$habits };
            println!("seed {seed}, {memory:?}");
            let mut $rig = Rig::<false>::new(seed, memory, habits);
            $rig.resize(1 + seed as usize * 5 % ALL).unwrap();
            $body;
            if let Memory::Card { .. } = memory {
                let mut $rig = Rig::<true>::new(seed, memory, habits);
                $rig.resize(1 + seed as usize * 5 % ALL).unwrap();
                $body;
            }
        }
    };
}

#[test]
fn every_pick_meets_its_experts_bytes_however_late_the_copies_and_the_work_are() {
    let mut overlapped = 0;
    for_each_rig!(0..12, Habits::default(), |rig| {
        (0..60).for_each(|_| step(&mut rig).unwrap());
        overlapped += rig.fake.log.overlapped;
    });
    assert!(overlapped > 0, "copies never ran beside work");
}

#[test]
fn a_refused_copy_fails_its_pass_and_leaves_no_slot_that_seems_full() {
    let mut failures = 0;
    for_each_rig!(0..6, Habits { refusals: 2, ..Habits::default() }, |rig| {
        rig.fake.habits.share = rig.random.bool().then_some(CpuShare::Half);
        failures += (0..60).filter(|_| step(&mut rig).is_err()).count();
        rig.fake.habits.refusals = 0;
        rig.pass(LONG).unwrap();
    });
    assert!(failures > 100, "{failures}");
}

#[test]
fn no_pass_ends_well_after_a_lost_copy() {
    let mut losses = 0;
    for_each_rig!(0..6, Habits { losses: 1, ..Habits::default() }, |rig| {
        for _ in 0..30 {
            let outcome = step(&mut rig).and_then(|()| rig.pass(1));
            assert_eq!(outcome.is_err(), rig.fake.is_lost);
        }
        losses += usize::from(rig.fake.is_lost);
    });
    assert!(losses > 20, "{losses}");
}

#[test]
fn a_read_that_fails_is_an_error_until_the_file_is_whole_again() {
    let mut failures = 0;
    for_each_rig!(0..4, Habits::default(), |rig| {
        rig.fake.habits.share = rig.random.bool().then_some(CpuShare::Half);
        rig.weights.write_files(250_000);
        for _ in 0..15 {
            if let Err(error) = step(&mut rig) {
                assert!(matches!(error, Error::Store(_)), "{error}");
                failures += 1;
            }
        }
        rig.weights.write_files(usize::MAX);
        // A prefetch may still be reading the short file.
        _ = rig.pass(LONG);
        (0..10).for_each(|_| step(&mut rig).unwrap());
    });
    assert!(failures > 100, "{failures}");
}

#[test]
fn every_pick_meets_its_experts_bytes_whatever_the_cpus_share_is() {
    for share in [CpuShare::Auto, CpuShare::Half, CpuShare::All] {
        let mut computed = 0;
        for_each_rig!(0..3, Habits { share: Some(share), ..Habits::default() }, |rig| {
            (0..40).for_each(|_| step(&mut rig).unwrap());
            computed += rig.fake.log.computed;
        });
        assert!(computed > 100, "{share:?}: {computed}");
    }
}

/// A card of a few slots, before a host that has every expert.
fn helped_rig(share: CpuShare, cpu_time: Duration) -> Rig<true> {
    let mut rig = Rig::new(3, CACHED, Habits { share: Some(share), cpu_time, ..Habits::default() });
    rig.resize(12).unwrap();
    rig.pass(LONG).unwrap();
    rig
}

#[test]
fn the_cpus_share_follows_its_speed_and_is_nothing_where_it_loses() {
    let (fast, slow) = (Duration::from_nanos(1), Duration::from_secs(60));
    let cases = [
        (CpuShare::None, fast, 0.0..=0.0),
        (CpuShare::Half, slow, 0.4..=0.6),
        (CpuShare::All, slow, 1.0..=1.0),
        (CpuShare::Auto, fast, 0.9..=1.0),
        (CpuShare::Auto, slow, 0.0..=0.0),
    ];
    for (share, cpu_time, expected) in cases {
        let mut rig = helped_rig(share, cpu_time);
        let mut totals = || {
            (0..30).for_each(|_| rig.pass(2).unwrap());
            [rig.fake.log.computed as f64, rig.scheduler.index().counters().misses as f64]
        };
        let (before, after) = (totals(), totals());
        let taken = (after[0] - before[0]) / (after[1] - before[1]);
        assert!(expected.contains(&taken), "{share:?} at {cpu_time:?}: {taken}");
    }
}

#[test]
fn a_cpu_that_lost_is_tried_again() {
    let mut rig = helped_rig(CpuShare::Auto, Duration::from_secs(60));
    (0..30).for_each(|_| rig.pass(2).unwrap());
    (rig.fake.habits.cpu_time, rig.fake.log.computed) = (Duration::from_nanos(1), 0);
    (0..300).for_each(|_| rig.pass(2).unwrap());
    assert!(rig.fake.log.computed > 300, "{}", rig.fake.log.computed);
}

#[test]
fn the_card_learns_the_hot_experts_though_the_cpu_computes_every_miss() {
    let mut rig = helped_rig(CpuShare::All, Duration::ZERO);
    let mut repeat_a_token = || {
        rig.random.seed(7);
        let before = rig.fake.log.computed;
        rig.pass(1).unwrap();
        rig.fake.log.computed - before
    };
    assert!(repeat_a_token() > 0);
    assert!((0..50).any(|_| repeat_a_token() == 0));
}

#[test]
fn a_host_with_room_for_all_reads_each_expert_once() {
    let mut rig = Rig::<true>::new(0, CACHED, Habits::default());
    rig.resize(6).unwrap();
    [LONG, 1, 1, 5, LONG].into_iter().for_each(|tokens| rig.pass(tokens).unwrap());
    assert_eq!(rig.scheduler.host().reads(), ALL as u64);
}

#[test]
fn right_predictions_save_misses() {
    for memory in [CACHED, Memory::Shared] {
        let misses = [0, 100].map(|accuracy| {
            let mut rig = Rig::<false>::new(1, memory, Habits::default());
            rig.resize(12).unwrap();
            rig.accuracy = accuracy;
            rig.pass(LONG).unwrap();
            let before = rig.scheduler.index().counters().misses;
            // Too few for the timed trials to turn predictions off.
            (0..12).for_each(|_| rig.pass(1).unwrap());
            rig.scheduler.index().counters().misses - before
        });
        assert!(5 * misses[1] < 4 * misses[0], "{memory:?}: {misses:?}");
    }
}

#[test]
fn a_device_with_room_completes_its_layers_and_still_records_their_picks() {
    for memory in MEMORIES {
        let mut rig = Rig::<false>::new(2, memory, Habits::default());
        rig.resize(ALL).unwrap();
        (0..20).for_each(|_| rig.pass(1).unwrap());
        let (index, counters) = (rig.scheduler.index(), rig.scheduler.index().counters());
        assert_eq!(counters.hits + counters.misses, (20 * LAYERS * PER_TOKEN) as u64);
        assert!(index.heat().all(|(_, is_cached)| is_cached));
        assert!(counters.misses < ALL as u64, "some came without being picked");
    }
}
