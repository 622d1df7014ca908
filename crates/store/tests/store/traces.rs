use std::path::PathBuf;
use std::sync::Arc;

use spillway_formats::Extent;
use spillway_store::{Access, Files, Layout, PARTS, Policy, Store, Trace};

use crate::disk::{Disk, EXPERTS, LAYERS, picks};

const SLOTS: usize = 10;

/// Decodes random picks, and returns the trace's path and the misses that the store had.
fn record(disk: &Disk, tokens: usize) -> (PathBuf, u64) {
    let (path, mut random) = (disk.folder.path().join("trace"), fastrand::Rng::with_seed(2));
    // A replay has slots of one size.
    let mut parts = [Extent::default(); PARTS];
    parts[0].bytes = 100;
    let (files, layout) = (Files::open(&disk.paths()), Layout::new([[parts; EXPERTS]; LAYERS]));
    let mut store = Store::new(&Arc::new(files.unwrap()), layout, 1, SLOTS).unwrap();
    store.resize(SLOTS).unwrap();
    store.index_mut().start_trace(&path).unwrap();
    for step in 0..tokens * LAYERS {
        let mut picks = picks(&mut random, 3);
        picks.sort_unstable();
        store.request(step % LAYERS, &picks, 3);
        while store.wait().unwrap().is_some() {}
    }
    store.index_mut().finish_trace().unwrap();
    (path, store.index().counters().misses)
}

#[test]
fn a_replay_counts_the_stores_own_misses_and_the_optimum_is_lower() {
    let disk = Disk::new();
    let (path, misses) = record(&disk, 200);
    let trace = Trace::open(&path).unwrap();
    let [own, lru, optimal] = [Policy::AgingLfu, Policy::Lru, Policy::Optimal]
        .map(|policy| trace.misses_per_token(policy, SLOTS));
    assert_eq!(own, misses as f64 / 200.0);
    assert!(optimal < own && optimal < lru);
}

/// Eight slots, where a pass picks four experts in each of five layers and two of those are a loop.
#[test]
fn a_loops_experts_are_read_once_a_pass_however_hot_the_others_are_and_its_trace_replays() {
    const ORDER: [usize; 9] = [0, 1, 2, 3, 2, 3, 2, 3, 4];
    let disk = Disk::new();
    let (path, mut parts) = (disk.folder.path().join("trace"), [Extent::default(); PARTS]);
    parts[0].bytes = 100;
    let layout = Layout::new([[parts; 80]; 5]).visited_in(ORDER);
    let mut store =
        Store::new(&Arc::new(Files::open(&disk.paths()).unwrap()), layout, 1, 8).unwrap();
    store.resize(8).unwrap();
    store.index_mut().start_trace(&path).unwrap();
    for token in 0..20 {
        for (place, layer) in ORDER.into_iter().enumerate() {
            // Only the loop's picks change from token to token.
            let first = if (2..4).contains(&layer) { 4 * token } else { 0 };
            let before = store.index().counters().misses;
            store.request(layer, &[0, 1, 2, 3].map(|rank| first + rank), 4);
            while store.wait().unwrap().is_some() {}
            assert!(!(4..8).contains(&place) || store.index().counters().misses == before);
            assert_eq!(store.index().following_layer(), ORDER.get(place + 1).copied());
        }
    }
    store.index_mut().finish_trace().unwrap();
    let (trace, misses) = (Trace::open(&path).unwrap(), store.index().counters().misses);
    assert_eq!((trace.tokens(), trace.picks_per_token()), (20, 36));
    assert_eq!(trace.misses_per_token(Policy::AgingLfu, 8), misses as f64 / 20.0);
}

/// The reference string and the fault counts are those of Silberschatz, Galvin and Gagne's
/// *Operating System Concepts*. The bytes are written by hand, to pin the format.
#[test]
fn lru_and_the_optimum_match_the_textbook() {
    let pages: [u16; 20] = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1];
    let mut bytes = b"SPILLWAYROUT".to_vec();
    bytes.extend([1_u32, 1, 8, 4096, 0, 0, 20, 1].iter().flat_map(|word| word.to_le_bytes()));
    bytes.extend(pages.iter().flat_map(|page| page.to_le_bytes()));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let trace = Trace::open(file.path()).unwrap();
    assert_eq!(trace.misses_per_token(Policy::Lru, 3), 12.0 / 20.0);
    assert_eq!(trace.misses_per_token(Policy::Optimal, 3), 9.0 / 20.0);
}

#[test]
fn a_damaged_trace_is_refused_or_replayed_without_a_panic() {
    let (disk, mut random) = (Disk::new(), fastrand::Rng::with_seed(3));
    let (path, _) = record(&disk, 4);
    let (whole, mut refused) = (std::fs::read(&path).unwrap(), 0);
    for _ in 0..300 {
        let mut bytes = whole.clone();
        bytes[random.usize(..whole.len())] = random.u8(..);
        bytes.truncate(random.usize(..2 * whole.len()));
        std::fs::write(&path, bytes).unwrap();
        match Trace::open(&path) {
            Ok(trace) => assert!(trace.misses_per_token(Policy::AgingLfu, SLOTS) > 0.0),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 200);
}

#[test]
fn a_trace_never_replaces_another_kind_of_file() {
    let disk = Disk::new();
    let mut store = disk.store(Access::Direct, 1);
    assert!(store.index_mut().start_trace(&disk.paths()[0]).is_err());
    assert!(std::fs::read(&disk.paths()[0]).unwrap() == disk.contents[0]);
}
