use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use spillway_store::{Access, Counters, Error, ExpertId, Files, Result, Store};

use crate::disk::{Disk, EXPERTS, LAYERS, picks};

const ACCESSES: [Access; 3] = [Access::Direct, Access::Mixed, Access::Buffered];

/// Takes a layer's experts as a back end would.
pub fn check_layer(disk: &Disk, store: &mut Store, layer: usize, picks: &[ExpertId]) -> Result<()> {
    store.request(layer, picks, picks.len());
    let mut leased = Vec::new();
    while let Some(lease) = store.wait()? {
        assert!(lease.parts().concat() == disk.bytes(layer, lease.expert()));
        leased.push(lease.expert());
    }
    assert!(leased.len() == picks.len() && picks.iter().all(|pick| leased.contains(pick)));
    Ok(())
}

#[test]
fn every_lease_has_its_experts_bytes_whatever_else_happens() {
    let (disk, mut random) = (Disk::new(), fastrand::Rng::with_seed(1));
    for access in ACCESSES {
        let mut store = disk.store(access, 1);
        for _ in 0..400 {
            let (layer, count) = (random.usize(..LAYERS), random.usize(1..=EXPERTS));
            let picks = picks(&mut random, count);
            match random.u8(..15) {
                0 => store.resize(random.usize(1..=LAYERS * EXPERTS)).unwrap(),
                1 => store.request(layer, &picks, count),
                2 | 3 => store.prefetch(layer, picks),
                4 => store.commit_rationed(layer, count, &mut |bytes| bytes.fill(0xee)),
                5 => store.queue_request(layer, &picks, count),
                6 => store.prefetch_likeliest(layer, &picks, count),
                7 => store.foresee(layer, picks),
                _ => check_layer(&disk, &mut store, layer, &picks).unwrap(),
            }
        }
    }
}

#[test]
fn a_limit_cuts_the_slots_at_the_next_layer_and_gives_them_back() {
    let (disk, mut random) = (Disk::new(), fastrand::Rng::with_seed(2));
    let mut store = disk.store(Access::Direct, 20);
    let limit = Arc::new(AtomicUsize::new(0));
    let seen = limit.clone();
    store.limit_by(Box::new(move || seen.load(Ordering::Relaxed)));
    for step in 0..100 {
        let (layer, allowed) = (step % LAYERS, random.usize(1..30));
        limit.store(random.usize(1..30), Ordering::Relaxed);
        store.prefetch(layer, picks(&mut random, 4));
        limit.store(allowed, Ordering::Relaxed);
        check_layer(&disk, &mut store, layer, &picks(&mut random, 6)).unwrap();
        assert_eq!(store.index().capacity(), allowed.min(20));
    }
}

#[test]
#[cfg_attr(windows, ignore = "nobody can write to an open model")]
fn reads_go_to_every_copy_and_a_fault_names_the_one_that_has_it() {
    let all: Vec<_> = (0..EXPERTS as ExpertId).collect();
    for broken in 0..2 {
        let disks = [Disk::new(), Disk::new()];
        let mut files = Files::open(&disks[0].paths()).unwrap();
        files.add_copy(disks[1].open(Access::Direct));
        let mut store = disks[0].store_on(files, 4);
        check_layer(&disks[0], &mut store, 0, &all).unwrap();
        disks[broken].paths().iter().for_each(|path| std::fs::write(path, "").unwrap());
        let error = check_layer(&disks[0], &mut store, 1, &all).unwrap_err();
        assert!(
            matches!(error, Error::Shrunk { path, .. } if disks[broken].paths().contains(&path))
        );
    }
}

#[test]
fn after_a_slow_commit_passes_keep_to_the_committed_slots_until_more_are_asked_for() {
    let (disk, all) = (Disk::new(), Vec::from_iter(0..EXPERTS as ExpertId));
    let mut store = disk.store(Access::Direct, 2 * EXPERTS);
    let cached = |store: &Store| store.index().heat().filter(|&(_, is_cached)| is_cached).count();
    store.commit_at_start(&mut |_| {});
    store.resize(2 * EXPERTS + 1).unwrap();
    // One layer's class has the new slot, which takes a quarter of a minute to pay off.
    let slowly = &mut |_: &mut [u8]| std::thread::sleep(Duration::from_millis(250));
    (0..LAYERS).for_each(|layer| store.commit_rationed(layer, EXPERTS, slowly));
    store.resize(LAYERS * EXPERTS).unwrap();
    for layer in (0..LAYERS).rev() {
        store.commit_rationed(layer, EXPERTS, &mut |_| panic!("there is no allowance"));
        check_layer(&disk, &mut store, layer, &all).unwrap();
    }
    assert!(cached(&store) <= 2 * EXPERTS + 1);
    for layer in (0..LAYERS).chain(0..LAYERS) {
        store.commit(layer, EXPERTS, &mut |bytes| bytes.fill(0xee));
        check_layer(&disk, &mut store, layer, &all).unwrap();
    }
    assert!(cached(&store) > 2 * EXPERTS + 1);
}

#[test]
fn a_prefetch_starts_only_when_the_layers_own_reads_have_ended() {
    let disk = Disk::new();
    let mut store = disk.store(Access::Direct, 8);
    store.request(0, &[1, 2], 2);
    store.prefetch(1, [3]);
    assert_eq!(store.reads(), 2);
    while store.wait().unwrap().is_some() {}
    assert!(store.index().slot_of(1, 3).is_some());
}

#[test]
fn past_its_depth_a_prediction_is_read_one_expert_at_a_time_until_its_picks_come() {
    let disk = Disk::new();
    let mut store = disk.store(Access::Direct, 8);
    store.prefetch_likeliest(1, &[4, 3, 2, 1], 1);
    let deadline = Instant::now() + Duration::from_secs(60);
    while let before @ ..3 = store.reads() {
        store.poll();
        assert!(store.reads() <= before + 1 && Instant::now() < deadline);
    }
    check_layer(&disk, &mut store, 1, &[2, 3, 4]).unwrap();
    store.poll();
    assert_eq!(store.index().counters(), Counters { hits: 3, misses: 0 });
    assert!(store.index().slot_of(1, 1).is_none());
}

#[test]
fn foreseen_experts_are_read_a_layer_ahead_and_only_in_their_pass() {
    let disk = Disk::new();
    let mut store = disk.store(Access::Direct, LAYERS * EXPERTS);
    store.foresee(0, [1, 2]);
    store.foresee(1, [3]);
    assert!(store.index().slot_of(0, 2).is_some() && store.index().slot_of(1, 3).is_none());
    check_layer(&disk, &mut store, 0, &[1, 2]).unwrap();
    store.poll();
    check_layer(&disk, &mut store, 1, &[3]).unwrap();
    assert_eq!(store.index().counters(), Counters { hits: 3, misses: 0 });

    store.foresee(1, [4]);
    check_layer(&disk, &mut store, 1, &[3]).unwrap();
    check_layer(&disk, &mut store, 0, &[1]).unwrap();
    store.poll();
    assert!(store.index().slot_of(1, 4).is_none());
}

#[test]
fn a_leased_slot_is_not_evicted() {
    let disk = Disk::new();
    let mut store = disk.store(Access::Direct, 1);
    store.request(0, &[1, 2], 2);
    let first = store.wait().unwrap().unwrap();
    assert!(store.wait().unwrap().is_none() && store.remaining() == 1);
    assert!(first.parts().concat() == disk.bytes(0, 1));
    drop(first);
    assert_eq!(store.wait().unwrap().unwrap().expert(), 2);
}

#[test]
fn only_an_expert_that_is_neither_cached_nor_prefetched_is_a_miss() {
    let disk = Disk::new();
    let mut store = disk.store(Access::Direct, 8);
    store.prefetch(0, [1, 5]);
    assert!(store.index().slot_of(0, 1).is_some());
    (0..2).for_each(|_| check_layer(&disk, &mut store, 0, &[1, 2]).unwrap());
    assert_eq!(store.index().counters(), Counters { hits: 3, misses: 1 });
}

#[test]
#[cfg_attr(windows, ignore = "nobody can write to an open model")]
fn a_file_that_shrinks_is_an_error_and_leaves_nothing_wrong_in_the_cache() {
    let all: Vec<_> = (0..EXPERTS as ExpertId).collect();
    for access in ACCESSES {
        let disk = Disk::new();
        let mut store = disk.store(access, LAYERS * EXPERTS);
        let file = std::fs::File::options().write(true).open(&disk.paths()[1]).unwrap();
        file.set_len(disk.contents[1].len() as u64 * 9 / 10).unwrap();
        let error = check_layer(&disk, &mut store, LAYERS - 1, &all).unwrap_err();
        assert!(matches!(error, Error::Shrunk { .. }), "{error}");
        disk.write();
        check_layer(&disk, &mut store, LAYERS - 1, &all).unwrap();
    }
}
