//! What a run can measure, and how each figure is shown.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::limits::Limits;

pub type Figures = BTreeMap<Figure, f64>;

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    /// Tokens a second.
    Prefill,
    Decode,
    /// Experts that a decoded token did not find in the nearest cache.
    Misses,
    FootprintBytes,
    CardPeakBytes,

    /// Prefill's multiply-adds, as a share of what the machine can do.
    OfArithmetic,
    /// The same for the bytes that decoding takes from memory, and from the disk.
    OfMemory,
    OfDisk,

    /// The phases of a decoded token.
    DenseMs,
    ExpertsMs,
    DiskWaitMs,
    HeadMs,
    RoutingMs,
    RecurrenceMs,
    AttentionMs,

    FirstTurnSeconds,
    LaterTurnsSeconds,

    /// The total speed of several answers, over that of one alone.
    StreamsGain,

    /// The time to check a step's drafts, in plain steps.
    VerifyingSteps,
    /// The share of drafts that must be right for them to pay. Over one, they cannot.
    BreakEven,

    /// Resident memory before, under and after the pressure.
    BeforeBytes,
    PressedBytes,
    AfterBytes,
    /// From the end of the pressure until the cache may grow again.
    RegrowSeconds,

    /// The machine's limits around the run.
    MemoryBytesPerSecond,
    DiskBytesPerSecond,
    MultiplyAddsPerSecond,
}

use Figure::*;

/// With their names in the profile of `spillway bench`.
pub const PHASES: [(Figure, &str); 7] = [
    (DenseMs, "dense"),
    (ExpertsMs, "experts"),
    (DiskWaitMs, "disk_wait"),
    (HeadMs, "head"),
    (RoutingMs, "routing"),
    (RecurrenceMs, "recurrence"),
    (AttentionMs, "attention"),
];

impl Figure {
    pub fn show(self, value: f64) -> String {
        match self {
            FootprintBytes | CardPeakBytes | BeforeBytes | PressedBytes | AfterBytes => {
                format!("{:.2} GB", value / 1e9)
            }
            MemoryBytesPerSecond | DiskBytesPerSecond => format!("{:.1} GB/s", value / 1e9),
            MultiplyAddsPerSecond => format!("{:.0} billion", value / 1e9),
            OfArithmetic | OfMemory | OfDisk | BreakEven => format!("{:.0}%", 100.0 * value),
            FirstTurnSeconds | LaterTurnsSeconds | RegrowSeconds => format!("{value:.1} s"),
            StreamsGain | VerifyingSteps => format!("{value:.2}x"),
            Prefill | Decode if value < 100.0 => format!("{value:.1}"),
            _ => grouped(value.round() as u64),
        }
    }
}

/// With commas between the thousands.
pub fn grouped(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}

/// Those that are known. A division by zero gives none, since JSON could not hold it.
pub fn known(figures: impl IntoIterator<Item = (Figure, Option<f64>)>) -> Figures {
    let finite =
        |(figure, value): (_, Option<f64>)| Some((figure, value.filter(|x| x.is_finite())?));
    figures.into_iter().filter_map(finite).collect()
}

/// From what `spillway bench --json` printed, and the machine's limits around that run.
pub fn of_bench(output: &Value, limits: Option<Limits>) -> Figures {
    let stat = |name: &str| output["stats"][name].as_f64();
    let (prefill, decode) = (stat("prefill_tokens_per_second"), stat("decode_tokens_per_second"));
    let per_decoded = |name| Some(stat(name)? / stat("generated_tokens")?);
    let profiled = |part: &str, phase: Option<&str>, work: &str| {
        let phases = output["profile"][part].as_object()?;
        let wanted = phases.iter().filter(|(name, _)| phase.is_none_or(|phase| phase == *name));
        let total: f64 = wanted.filter_map(|(_, phase)| phase[work].as_f64()).sum();
        Some(total / phases.get("tokens")?.as_f64()?)
    };
    let share = |per_token: Option<f64>, speed: Option<f64>, limit: fn(Limits) -> f64| {
        Some(per_token? * speed? / limit(limits?))
    };
    let multiply_adds = profiled("prefill", None, "multiply_adds");
    let (memory, disk) = (profiled("decode", None, "bytes"), per_decoded("decode_disk_bytes_read"));
    let totals = [
        (Prefill, prefill),
        (Decode, decode),
        (Misses, per_decoded("expert_misses")),
        (OfArithmetic, share(multiply_adds, prefill, |all| all.multiply_adds_per_second)),
        (OfMemory, share(memory, decode, |all| all.memory_bytes_per_second)),
        (OfDisk, share(disk, decode, |all| all.disk_bytes_per_second)),
    ];
    let milliseconds = |name| Some(1000.0 * profiled("decode", Some(name), "seconds")?);
    known(totals.into_iter().chain(PHASES.map(|(figure, name)| (figure, milliseconds(name)))))
}

pub fn of_limits(limits: Limits) -> Figures {
    Figures::from([
        (MemoryBytesPerSecond, limits.memory_bytes_per_second),
        (DiskBytesPerSecond, limits.disk_bytes_per_second),
        (MultiplyAddsPerSecond, limits.multiply_adds_per_second),
    ])
}

pub fn of_turns(seconds: &[f64]) -> Figures {
    let later = seconds.get(1..).map(|later| later.iter().sum());
    known([(FirstTurnSeconds, seconds.first().copied()), (LaterTurnsSeconds, later)])
}

/// From the output of `spillway bench` without drafts, and with `count` that are all right.
pub fn of_drafts(plain: &Value, drafted: &Value, count: usize) -> Option<Figures> {
    let stat = |name: &str| drafted["stats"][name].as_f64();
    let steps = stat("drafted_tokens")? / count as f64;
    let plain_steps_per_second = plain["stats"]["decode_tokens_per_second"].as_f64()?;
    let in_plain_steps = |seconds: f64| seconds / steps * plain_steps_per_second;
    let step = in_plain_steps(stat("generated_tokens")? / stat("decode_tokens_per_second")?);
    let verifying = step - in_plain_steps(stat("draft_seconds")?);
    // A draft counts only if all before it were right.
    let tokens = |share: f64| (0..=count as i32).map(|right| share.powi(right)).sum::<f64>();
    let mut shares = (0..=10_000).map(|percent| f64::from(percent) / 100.0);
    let break_even = shares.find(|&share| tokens(share) >= step);
    Some(known([(VerifyingSteps, Some(verifying)), (BreakEven, break_even)]))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn shares_are_of_the_machines_limits() {
        let limits = Limits {
            memory_bytes_per_second: 20e9,
            multiply_adds_per_second: 200e9,
            disk_bytes_per_second: 2e9,
        };
        let output = json!({
            "stats": {
                "prefill_tokens_per_second": 30, "decode_tokens_per_second": 8,
                "decode_disk_bytes_read": 0.5e9, "generated_tokens": 10,
            },
            "profile": {
                "prefill": {"tokens": 10, "dense": {"multiply_adds": 15e9}, "head": {"multiply_adds": 5e9}},
                "decode": {"tokens": 10, "dense": {"bytes": 10e9, "seconds": 0.5}, "head": {"seconds": 1}},
            },
        });
        let figures = of_bench(&output, Some(limits));
        let shown = [OfArithmetic, OfMemory, OfDisk, DenseMs].map(|of| of.show(figures[&of]));
        assert_eq!(shown, ["30%", "40%", "20%", "50"]);
    }

    #[test]
    fn drafts_break_even_where_their_tokens_cost_what_plain_ones_do() {
        // Forty steps of 175 ms, of which 25 make the drafts. A plain one takes 100.
        let plain = json!({"stats": {"decode_tokens_per_second": 10}});
        let drafted = json!({"stats": {
            "generated_tokens": 120, "drafted_tokens": 80,
            "decode_tokens_per_second": 120.0 / 6.999, "draft_seconds": 1,
        }});
        let figures = of_drafts(&plain, &drafted, 2).unwrap();
        assert_eq!([VerifyingSteps, BreakEven].map(|of| of.show(figures[&of])), ["1.50x", "50%"]);
    }
}
