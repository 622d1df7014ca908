//! A rough prediction of the decoding speed, from short probes of this machine.

use std::sync::Arc;
use std::time::Instant;

use spillway_store::{ExpertId, Files, Landing, Region, Store};

use crate::{Plan, Result};

/// Larger than a processor's caches, and within any budget that a real model needs.
const MEMORY_PROBE_BYTES: u64 = 192 << 20;
const DISK_PROBE_LAYERS: usize = 8;

/// Cards are not probed. This is what an entry-level one reads a second.
const CARD_BYTES_PER_SECOND: f64 = 200e9;
/// And this is what it copies from the host, over eight lanes of PCIe 4.
const BUS_BYTES_PER_SECOND: f64 = 12e9;

/// The share of picks that miss is about this times `-ln(share of experts cached)`: a fit to the
/// figures published for Qwen3.6 with 6% to 50% cached.
const MISS_SLOPE: f64 = 0.19;

/// The expected speed, and the measurements behind it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Estimate {
    /// With a short context and a warm cache.
    pub decode_tokens_per_second: f64,
    /// How fast the threads read memory; for a discrete GPU, an assumption.
    pub memory_bytes_per_second: f64,
    /// How fast experts are read from the model's files.
    pub disk_bytes_per_second: f64,
}

impl Estimate {
    pub(crate) fn measure(plan: &Plan) -> Result<Self> {
        let (costs, manifest) = (plan.arena.costs, plan.arena.model.network().manifest());
        let memory_bytes_per_second = match costs.card_bytes {
            Some(_) => CARD_BYTES_PER_SECOND,
            None => memory_speed(plan.threads, MEMORY_PROBE_BYTES.min(plan.arena.bytes) as usize)?,
        };
        let disk_bytes_per_second = disk_speed(plan)?;
        let picked = manifest.mixtures.iter().map(|layer| {
            layer.experts_per_token
                * layer.experts[0].parts().iter().map(|part| part.bytes).sum::<usize>()
        });
        let expert_bytes = picked.sum::<usize>() as f64;
        let missed_bytes = |slots: usize| {
            (-MISS_SLOPE * (slots as f64 / plan.experts() as f64).ln()).min(1.0) * expert_bytes
        };
        let (slots, host_slots) = (plan.expert_slots(), plan.host_expert_slots());
        let bus_bytes = if host_slots > 0 { missed_bytes(slots) } else { 0.0 };
        let disk_seconds = missed_bytes(slots.max(host_slots)) / disk_bytes_per_second
            + bus_bytes / BUS_BYTES_PER_SECOND;
        let memory_bytes = (costs.dense_bytes + 2 * costs.recurrent_bytes) as f64 + expert_bytes;
        let memory_seconds = memory_bytes / memory_bytes_per_second;
        // About half of the shorter one hides behind the longer.
        let seconds = disk_seconds.max(memory_seconds) + disk_seconds.min(memory_seconds) / 2.0;
        Ok(Self {
            decode_tokens_per_second: seconds.recip(),
            memory_bytes_per_second,
            disk_bytes_per_second,
        })
    }
}

fn memory_speed(threads: usize, bytes: usize) -> Result<f64> {
    let mut region = Region::new(bytes)?;
    region.fill(1);
    Ok(spillway_cpu::memory_bytes_per_second(threads, &region))
}

/// Reads one token's experts in several layers, as decoding would.
fn disk_speed(plan: &Plan) -> Result<f64> {
    let manifest = plan.arena.model.network().manifest();
    let files = Arc::new(Files::open(plan.arena.model.files())?);
    let slots = manifest.mixtures.iter().map(|layer| layer.experts_per_token).max().unwrap_or(1);
    let mut store = Store::new(files.clone(), manifest.layout(), slots, Landing::InSlots)?;
    store.resize(slots);
    let start = Instant::now();
    for (number, layer) in manifest.mixtures.iter().enumerate().take(DISK_PROBE_LAYERS) {
        let spread =
            (0..layer.experts.len()).step_by(layer.experts.len() / layer.experts_per_token);
        let picks: Vec<_> = spread.take(layer.experts_per_token).map(|id| id as ExpertId).collect();
        store.request(number, &picks, picks.len());
        while store.wait()?.is_some() {}
    }
    Ok(files.bytes_read() as f64 / start.elapsed().as_secs_f64())
}
