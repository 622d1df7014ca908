//! The speeds to expect of the models that have short names, with no need for their files.

use anyhow::Result;
use spillway_engine::doctor::{Cached, Encoding, Float, Machine, Speeds, Supply, Workload};
use spillway_engine::{Bytes, Estimate};

use crate::output::line;

pub const QUANTIZED: Encoding = Encoding::Q4K;
pub const FLOATS: Encoding = Encoding::Float(Float::Bf16);

const BUDGETS_GB: [u64; 5] = [1, 3, 6, 12, 24];
/// The program, the tokenizer and a prompt's scratch; and on a card, the driver too.
const HOST_BYTES: f64 = 0.15e9;
const CARD_BYTES: f64 = 0.7e9;

struct Known {
    name: &'static str,
    is_quantized: bool,
    /// Keys and values for 4,096 tokens of context.
    state_bytes: f64,
    workload: Workload,
}

const fn known(name: &'static str, is_quantized: bool, figures: [f64; 5]) -> Known {
    let [state_bytes, dense_bytes, expert_bytes, picked_share, multiply_adds] = figures;
    let workload = Workload { dense_bytes, expert_bytes, picked_share, multiply_adds };
    Known { name, is_quantized, state_bytes, workload }
}

/// Computed from each model's published configuration.
const KNOWN: &[Known] = &[
    known("qwen3.6", true, [0.08e9, 2.15e9, 19.57e9, 8.0 / 256.0, 2.44e9]),
    known("qwen3.6-mlx", true, [0.08e9, 1.24e9, 18.12e9, 8.0 / 256.0, 2.44e9]),
    known("flash-next", true, [0.11e9, 5.05e9, 77.02e9, 10.0 / 512.0, 6.03e9]),
    known("gemma4", true, [0.29e9, 2.58e9, 14.35e9, 8.0 / 128.0, 3.08e9]),
    known("gemma4-mlx", true, [0.29e9, 1.35e9, 12.85e9, 8.0 / 128.0, 3.08e9]),
    known("gpt-oss", true, [0.11e9, 1.33e9, 10.15e9, 4.0 / 32.0, 3.03e9]),
    known("gpt-oss-120b", true, [0.16e9, 1.84e9, 60.91e9, 4.0 / 128.0, 4.55e9]),
    known("qwen3", true, [0.40e9, 0.82e9, 17.55e9, 8.0 / 128.0, 2.73e9]),
    known("coder-next", true, [0.10e9, 1.65e9, 46.81e9, 10.0 / 512.0, 3.25e9]),
    known("qwen3-next", true, [0.10e9, 1.65e9, 46.81e9, 10.0 / 512.0, 3.25e9]),
    // What the later rounds of its loop read again counts as dense.
    known("inkling", true, [0.30e9, 2.37e9, 15.80e9, 8.0 / 128.0, 4.02e9]),
    known("glm-4.7-flash", true, [0.22e9, 1.30e9, 16.82e9, 4.0 / 64.0, 3.26e9]),
    known("glm-5.3-flash", true, [0.05e9, 9.17e9, 185.7e9, 8.0 / 288.0, 16.2e9]),
    known("deepseek-v4", true, [0.04e9, 7.18e9, 147.2e9, 6.0 / 256.0, 12.7e9]),
    known("deepseek-v4.1", true, [0.02e9, 8.12e9, 288.8e9, 6.0 / 384.0, 15.5e9]),
    known("granite", false, [0.20e9, 0.25e9, 2.42e9, 8.0 / 32.0, 0.38e9]),
];

/// A back end, as it was measured.
pub struct Engine {
    pub name: &'static str,
    pub quantized: Speeds,
    pub floats: Speeds,
}

impl Known {
    /// None if the model does not fit.
    fn estimate(&self, engine: &Engine, supply: Supply, budget_bytes: f64) -> Option<Estimate> {
        let speeds = if self.is_quantized { engine.quantized } else { engine.floats };
        let share =
            |bytes: f64| (bytes > 0.0).then(|| (bytes / self.workload.expert_bytes).min(1.0));
        let (fixed_bytes, host_bytes) =
            (self.workload.dense_bytes + self.state_bytes, budget_bytes - HOST_BYTES);
        let cached = match speeds.card_bytes {
            None => Cached {
                near: share(host_bytes - fixed_bytes)?,
                behind_card: None,
                cpu_share_threads: 0,
            },
            Some(free_bytes) => Cached {
                cpu_share_threads: 0,
                near: share(0.9 * free_bytes as f64 - CARD_BYTES - fixed_bytes)?,
                behind_card: Some(share(host_bytes)?),
            },
        };
        Some(self.workload.estimate(speeds, supply, cached, usize::MAX))
    }
}

pub fn show(machine: Machine, engines: &[Engine], supply: Supply) -> Result<()> {
    let budgets = BUDGETS_GB.map(|gigabytes| gigabytes * 1_000_000_000);
    let budgets = || budgets.into_iter().filter(|&bytes| bytes <= machine.total_bytes);
    line("\nExpected tokens a second, and seconds to the first token after a prompt of 1,000.")?;
    for engine in engines {
        let heading: String = budgets().map(|bytes| format!("{:>13}", Bytes(bytes))).collect();
        line(format_args!("\n{:14}{heading}", format!("{}, --memory", engine.name)))?;
        for model in KNOWN {
            let cell = |bytes: u64| match model.estimate(engine, supply, bytes as f64) {
                Some(Estimate { decode_tokens_per_second, first_token_seconds, .. }) => {
                    format!("{decode_tokens_per_second:7.1} {first_token_seconds:3.0} s")
                }
                None => format!("{:>13}", "too small"),
            };
            line(format_args!("{:14}{}", model.name, budgets().map(cell).collect::<String>()))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_short_name_has_a_forecast() {
        let short_names = spillway_hub::SHORT_NAMES.iter().map(|(name, _)| *name);
        assert!(short_names.eq(super::KNOWN.iter().map(|model| model.name)));
    }
}
