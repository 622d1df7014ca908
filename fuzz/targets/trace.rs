//! A route trace, and its replay.

#![no_main]

use spillway_fuzz::write;
use spillway_store::{Policy, Trace};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(trace) = Trace::open(&write("trace", bytes, 0)) else { return };
    let picks = (trace.layers * trace.experts_per_token) as f64;
    for policy in [Policy::AgingLfu, Policy::Lru, Policy::Optimal] {
        for slots in [1, 5] {
            let misses = trace.misses_per_token(policy, slots);
            assert!(misses > 0.0 && misses <= picks, "{policy:?} misses {misses} of {picks}");
        }
    }
});
