//! `spillway replay`: what other caches would have missed.

use anyhow::{Result, anyhow};
use serde_json::json;
use spillway_engine::Bytes;
use spillway_store::{Error, Policy, Trace};

use crate::arguments::Replay;
use crate::output::{self, line};

/// The default cache sizes, in sixty-fourths of the experts.
const SHARES: [usize; 7] = [1, 2, 4, 8, 16, 32, 48];

pub fn replay(arguments: &Replay) -> Result<()> {
    let trace = Trace::open(&arguments.trace).map_err(|error| match error {
        Error::TraceFormat { .. } => anyhow!("{error} Record one with `bench --trace`."),
        _ => error.into(),
    })?;
    let experts = trace.layers * trace.layer_experts;
    let mut sizes = arguments.slots.clone();
    if sizes.is_empty() {
        sizes.extend(SHARES.map(|share| experts * share / 64));
    }
    sizes.iter_mut().for_each(|slots| *slots = (*slots).clamp(trace.experts_per_token, experts));
    sizes.dedup();
    let rows = sizes.into_iter().map(|slots| {
        let policies = [Policy::AgingLfu, Policy::Lru, Policy::Optimal];
        (
            slots,
            slots as u64 * trace.slot_bytes,
            policies.map(|policy| trace.misses_per_token(policy, slots)),
        )
    });
    let picks = trace.picks_per_token();
    if arguments.json {
        let caches = rows.map(|(slots, bytes, [aging_lfu, lru, optimal])| {
            let misses = json!({ "aging_lfu": aging_lfu, "lru": lru, "optimal": optimal });
            json!({ "slots": slots, "bytes": bytes, "misses_per_token": misses })
        });
        let caches: Vec<_> = caches.collect();
        return output::json(
            &json!({ "tokens": trace.tokens(), "picks_per_token": picks, "caches": caches }),
        );
    }
    line(format_args!(
        "Misses a token, of {picks} picks, over {} tokens from an empty cache:\n",
        trace.tokens()
    ))?;
    line("   slots     size  aging LFU        LRU    optimal")?;
    for (slots, bytes, [aging_lfu, lru, optimal]) in rows {
        line(format_args!(
            "{slots:>8} {:>8} {aging_lfu:>10.1} {lru:>10.1} {optimal:>10.1}",
            Bytes(bytes)
        ))?;
    }
    Ok(())
}
