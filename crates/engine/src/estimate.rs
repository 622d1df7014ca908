//! Predicted speeds, from what a model has to do and what this machine was measured to do.

use spillway_store::Store;

use crate::Options;
use crate::arena::Arena;
use crate::capacity::Capacity;
use crate::planner::Planner;
use crate::probe::Speeds;

/// The prompt that the time to the first token is given for.
const PROMPT_TOKENS: usize = 1000;

/// What a whole token reaches of the speeds of its matrix products alone: the rest goes to
/// attention, routing and small matrices. docs/choosing.md checks them on the CPU.
const DECODE_EFFICIENCY: f64 = 0.85;
const PREFILL_EFFICIENCY: f64 = 0.75;
/// The share of the shorter of arithmetic and reading that hides behind the longer.
const DECODE_OVERLAP: f64 = 0.7;
const CARD_DECODE_OVERLAP: f64 = 0.2;
const PREFILL_OVERLAP: f64 = 0.7;

/// What a card copies from the host, over eight lanes of PCIe 4. It is not measured.
const BUS_BYTES_PER_SECOND: f64 = 12e9;
/// What the CPU goes through of a card's misses, on each thread and on all. Nor are these measured.
const THREAD_BYTES_PER_SECOND: f64 = 7e9;
const HOST_BYTES_PER_SECOND: f64 = 40e9;

/// The share of picks that miss is about `-slope * ln(share of experts cached)`. The slope is a fit
/// to the figures published for Qwen3.6, which picks one expert in 32, and its rise with the share
/// picked is a fit to Granite's.
fn missed_share(picked_share: f64, cached_share: f64) -> f64 {
    (-0.19 * (32.0 * picked_share).powf(0.3) * cached_share.ln()).clamp(0.0, 1.0)
}

/// The expected speeds, and the measurements behind them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Estimate {
    /// With a short context and a warm cache.
    pub decode_tokens_per_second: f64,
    /// For a prompt of 1,000 tokens, with an empty cache and the model loaded.
    pub first_token_seconds: f64,
    /// How fast the back end goes through weights for one token.
    pub memory_bytes_per_second: f64,
    /// How fast it multiplies for many.
    pub multiply_adds_per_second: f64,
    /// How fast experts are read from the model's files.
    pub disk_bytes_per_second: f64,
}

impl Estimate {
    /// For the plan that `options` gave.
    pub(crate) fn of(
        capacity: &Capacity,
        options: &Options,
        speeds: Speeds,
        supply: Supply,
    ) -> Self {
        let Capacity { arena, budgets, .. } = capacity;
        let planner = Planner { model: &arena.model, options, costs: arena.costs };
        let share = |slots: usize| slots as f64 / arena.experts as f64;
        let behind_card =
            budgets.card_bytes.map(|_| share(planner.host_slots(*budgets, arena.context)));
        let (near, cpu_share_threads) =
            (share(capacity.expert_slots()), arena.costs.cpu_share_threads);
        let cached = Cached { near, behind_card, cpu_share_threads };
        Workload::of(arena).estimate(speeds, supply, cached, capacity.prefill_chunk_tokens())
    }
}

/// What a model has to do.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The weights that stay in memory, and the recurrent state, once read and once written. Also
    /// what a loop's later rounds go through, whose experts are taken to be cached by then.
    pub dense_bytes: f64,
    /// All routed experts.
    pub expert_bytes: f64,
    /// The share of them that a token picks.
    pub picked_share: f64,
    /// For a token of a prompt, which needs no output head.
    pub multiply_adds: f64,
}

/// The shares of the experts that a plan can keep.
#[derive(Clone, Copy, Debug)]
pub struct Cached {
    /// Where the arithmetic runs.
    pub near: f64,
    /// In the host's memory, behind a card.
    pub behind_card: Option<f64>,
    /// The threads that can compute those where they lie.
    pub cpu_share_threads: usize,
}

/// How fast the expert cache fills.
#[derive(Clone, Copy, Debug)]
pub struct Supply {
    /// The reads of experts.
    pub disk_bytes_per_second: f64,
    /// The first use of the host's memory.
    pub fresh_bytes_per_second: f64,
}

impl Workload {
    /// The speeds, if a prompt is read in chunks of so many tokens.
    pub fn estimate(
        &self,
        speeds: Speeds,
        supply: Supply,
        cached: Cached,
        chunk_tokens: usize,
    ) -> Estimate {
        let disk = supply.disk_bytes_per_second;
        let overlapped = |a: f64, b: f64, overlap: f64| a + b - overlap * a.min(b);
        // What is in the host's memory comes at `rate`, and what comes from the disk crosses the bus.
        let fetch_seconds = |rate: f64, bytes: &dyn Fn(f64) -> f64| match cached.behind_card {
            None => bytes(cached.near) / disk,
            Some(host) => {
                let read = bytes(host.max(cached.near));
                read / disk + read / BUS_BYTES_PER_SECOND + (bytes(cached.near) - read) / rate
            }
        };
        // A token has too few misses in a layer for both to work, so the faster takes them.
        let cpu =
            HOST_BYTES_PER_SECOND.min(cached.cpu_share_threads as f64 * THREAD_BYTES_PER_SECOND);
        let miss_rate = cpu.max(BUS_BYTES_PER_SECOND);
        let picked_bytes = self.expert_bytes * self.picked_share;
        let token_seconds = overlapped(
            (self.dense_bytes + picked_bytes)
                / (speeds.weight_bytes_per_second * DECODE_EFFICIENCY),
            fetch_seconds(miss_rate, &|share| {
                picked_bytes * missed_share(self.picked_share, share)
            }),
            if cached.behind_card.is_some() { CARD_DECODE_OVERLAP } else { DECODE_OVERLAP },
        );
        // The first chunk reads every expert, and each later one those that are not cached.
        let later_chunks = (PROMPT_TOKENS.div_ceil(chunk_tokens) - 1) as f64;
        let multiply_adds = PROMPT_TOKENS as f64 * self.multiply_adds;
        let first_token_seconds = overlapped(
            multiply_adds / (speeds.multiply_adds_per_second * PREFILL_EFFICIENCY)
                + self.commit_seconds(supply, cached),
            fetch_seconds(BUS_BYTES_PER_SECOND, &|share| {
                self.expert_bytes * (1.0 + later_chunks * (1.0 - share))
            }),
            PREFILL_OVERLAP,
        );
        Estimate {
            decode_tokens_per_second: token_seconds.recip(),
            first_token_seconds,
            memory_bytes_per_second: speeds.weight_bytes_per_second,
            multiply_adds_per_second: speeds.multiply_adds_per_second,
            disk_bytes_per_second: disk,
        }
    }

    /// What a first prompt waits for its cache's pages. Without a card, loading has taken the first
    /// of them, and the rest are left alone if they are slow to get.
    fn commit_seconds(&self, supply: Supply, cached: Cached) -> f64 {
        let rate = supply.fresh_bytes_per_second;
        let seconds = self.expert_bytes * cached.behind_card.unwrap_or(cached.near) / rate;
        match cached.behind_card {
            Some(_) => seconds,
            None if rate < Store::CHEAP_BYTES_PER_SECOND => 0.0,
            None => (seconds - Store::START_TIME.as_secs_f64()).max(0.0),
        }
    }

    fn of(Arena { model, costs, .. }: &Arena) -> Self {
        let manifest = model.network().manifest();
        let layers =
            manifest.matrices.iter().filter(|matrix| matrix.rows != model.vocabulary_size());
        let looped = &manifest.matrices[manifest.looped.matrices.clone()];
        let again = std::iter::repeat_n(looped, manifest.looped.repeats).flatten();
        let mut multiply_adds: usize =
            layers.chain(again.clone()).map(|matrix| matrix.rows * matrix.columns).sum();
        let (mut expert_bytes, mut picked_bytes) = (0, 0);
        let mut again_bytes: usize = again.map(|matrix| matrix.bytes()).sum();
        for (number, layer) in manifest.mixtures.iter().enumerate() {
            let rounds = manifest.order().filter(|&visited| visited == number).count();
            let expert = &layer.experts[0];
            let bytes: usize = expert.parts().iter().map(|part| part.bytes).sum();
            expert_bytes += layer.experts.len() * bytes;
            picked_bytes += layer.experts_per_token * bytes;
            again_bytes += (rounds - 1) * layer.experts_per_token * bytes;
            multiply_adds +=
                rounds * layer.experts_per_token * 3 * expert.down.rows * expert.down.columns;
        }
        Self {
            dense_bytes: (costs.dense_bytes + 2 * costs.recurrent_bytes + again_bytes as u64)
                as f64,
            expert_bytes: expert_bytes as f64,
            picked_share: picked_bytes as f64 / expert_bytes as f64,
            multiply_adds: multiply_adds as f64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_prompt_waits_only_for_cheap_memory_that_loading_has_not_taken() {
        let workload = Workload {
            dense_bytes: 1e9,
            expert_bytes: 20e9,
            picked_share: 1.0 / 32.0,
            multiply_adds: 2e9,
        };
        let speeds = Speeds {
            weight_bytes_per_second: 30e9,
            multiply_adds_per_second: 200e9,
            card_bytes: None,
        };
        for (fresh_bytes_per_second, wait) in [(1e9, 0.0), (4e9, 2.0), (20e9, 0.0)] {
            let supply = Supply { disk_bytes_per_second: 4e9, fresh_bytes_per_second };
            let [small, large] = [0.1, 0.6].map(|near| {
                let cached = Cached { near, behind_card: None, cpu_share_threads: 0 };
                workload.estimate(speeds, supply, cached, usize::MAX).first_token_seconds
            });
            assert!((large - small - wait).abs() < 1e-6, "{small} and {large}");
        }
    }

    #[test]
    fn the_cpus_share_speeds_up_a_small_card_only_if_it_beats_the_bus_and_has_the_experts() {
        let workload = Workload {
            dense_bytes: 1e9,
            expert_bytes: 20e9,
            picked_share: 1.0 / 32.0,
            multiply_adds: 2e9,
        };
        let speeds = Speeds {
            weight_bytes_per_second: 500e9,
            multiply_adds_per_second: 20e12,
            card_bytes: Some(6 << 30),
        };
        let supply = Supply { disk_bytes_per_second: 4e9, fresh_bytes_per_second: 1e9 };
        let speed = |host, cpu_share_threads| {
            let cached = Cached { near: 0.2, behind_card: Some(host), cpu_share_threads };
            workload.estimate(speeds, supply, cached, usize::MAX).decode_tokens_per_second
        };
        assert!(speed(1.0, 8) > 1.5 * speed(1.0, 0));
        assert_eq!([speed(1.0, 1), speed(0.0, 8)], [speed(1.0, 0), speed(0.0, 0)]);
    }

    /// The misses of Spillway's policy in docs/contributing/speed.md.
    #[test]
    fn predicted_misses_are_near_those_of_the_traces() {
        let traces = [
            (320.0, 10_240.0, [(115.0, 273.0), (640.0, 171.0), (2560.0, 76.0)]),
            (192.0, 768.0, [(96.0, 140.0), (240.0, 84.0), (384.0, 43.0)]),
        ];
        for (picks, experts, caches) in traces {
            for (slots, misses) in caches {
                let ratio = picks * missed_share(picks / experts, slots / experts) / misses;
                assert!((0.85..1.15).contains(&ratio), "{ratio} with {slots} slots");
            }
        }
        assert_eq!([0.0, 1.0].map(|cached| missed_share(0.1, cached)), [1.0, 0.0]);
    }
}
