//! Version 1 of the results: one benchmark, with no date, commit or command.

use serde::Deserialize;
use serde_json::Value;

use super::{Run, Series};
use crate::case::{Case, Engine, Program, Workload};
use crate::figures::Figure::*;
use crate::figures::{known, of_turns};
use crate::limits::Limits;
use crate::measure::Measured;

#[derive(Deserialize)]
pub struct Report {
    model: String,
    processor: String,
    backend: String,
    /// Spillway's and llama.cpp's.
    flags: [Vec<String>; 2],
    /// llama.cpp's flags of each `--card`.
    #[serde(default)]
    card_flags: Vec<Option<String>>,
    decode_tokens: u16,
    runs: Vec<StoredRun>,
}

#[derive(Deserialize)]
struct StoredRun {
    engine: StoredEngine,
    workload: Workload,
    controls: [Limits; 2],
    is_drifted: bool,
    outcome: Result<StoredFigures, String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredEngine {
    LlamaResident,
    Spillway(u64),
    LlamaHeld(u64),
    OnCard { bytes: u64, llama: Option<usize> },
}

#[derive(Deserialize)]
struct StoredFigures {
    prefill_tokens_per_second: Option<f64>,
    decode_tokens_per_second: Option<f64>,
    turn_seconds: Vec<f64>,
    footprint_bytes: f64,
    card_bytes: Option<f64>,
    output: Value,
}

pub fn migrate(mut report: Report) -> Series {
    let mut series = Series { hardware: report.processor.clone(), ..Series::default() };
    let mut note = format!("{} tokens were decoded after each prompt.", report.decode_tokens);
    let runs = std::mem::take(&mut report.runs);
    if runs.iter().any(|run| matches!(run.engine, StoredEngine::LlamaResident)) {
        note += " llama.cpp decoded from an empty context instead, which favours it.";
    }
    for StoredRun { engine, workload, controls, is_drifted, outcome } in runs {
        let model = report.model.trim_end_matches(".gguf").into();
        let case = Case { model, workload, engine: report.engine(engine) };
        series.add(&case, Run::new(outcome.map(measured), Some(controls), is_drifted));
    }
    Series { note: Some(note), ..series }
}

impl Report {
    fn engine(&self, stored: StoredEngine) -> Engine {
        let [our_flags, llama_flags] = self.flags.clone();
        let ours =
            Engine { backend: Some(self.backend.clone()), flags: our_flags, ..Engine::default() };
        let llama = Engine { program: Program::Llama, flags: llama_flags, ..Engine::default() };
        match stored {
            StoredEngine::LlamaResident => llama,
            StoredEngine::LlamaHeld(bytes) => Engine { memory_bytes: Some(bytes), ..llama },
            StoredEngine::Spillway(bytes) => Engine { memory_bytes: Some(bytes), ..ours },
            StoredEngine::OnCard { bytes, llama: None } => {
                Engine { card_bytes: Some(bytes), is_warm: true, ..ours }
            }
            StoredEngine::OnCard { bytes, llama: Some(card) } => {
                let held = self.card_flags.get(card).into_iter().flatten();
                let words = held.flat_map(|flags| flags.split_whitespace().map(Into::into));
                let flags = words.chain(llama.flags.clone()).collect();
                Engine { card_bytes: Some(bytes), is_warm: true, flags, ..llama }
            }
        }
    }
}

fn measured(stored: StoredFigures) -> Measured {
    let mut figures = known([
        (Prefill, stored.prefill_tokens_per_second),
        (Decode, stored.decode_tokens_per_second),
        (FootprintBytes, Some(stored.footprint_bytes)),
        (CardPeakBytes, stored.card_bytes),
    ]);
    figures.extend(of_turns(&stored.turn_seconds));
    Measured { figures, output: stored.output }
}
