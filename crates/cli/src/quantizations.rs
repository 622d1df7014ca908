//! A repository's quantizations side by side, for `spillway plan`.

use anyhow::Result;
use serde_json::{Value, json};
use spillway_engine::doctor::Timings;
use spillway_engine::{Bytes, ErrorKind, Model, Size};
use spillway_hub::{Error, Preview, Quantization};

use crate::arguments::Plan;
use crate::output::{line, one_line};

/// The shortest automatic context, so the least that the smallest budget must hold.
const CONTEXT: usize = 2048;
/// Any model fits in this, and the plan then knows its smallest budget.
const AMPLE: Size = Size::Bytes(1 << 50);

struct Forecast {
    minimum_memory_bytes: u64,
    /// None if the budget is too small.
    tokens_per_second: Option<f64>,
}

/// Gives each as JSON. Unless that is what was asked for, it also prints each as it is measured.
pub fn compare(
    previews: impl Iterator<Item = Result<(Quantization, Result<Preview, String>), Error>>,
    arguments: &Plan,
    timings: &mut Timings,
) -> Result<Vec<Value>> {
    let print = |text: String| if arguments.json { Ok(()) } else { line(one_line(&text)) };
    print(format!(
        "{:<16}{:>8}{:>19}{:>17}",
        "Quantization", "Size", "Smallest --memory", "Tokens a second"
    ))?;
    let mut rows = Vec::new();
    for each in previews {
        let (Quantization { name, size_bytes }, preview) = each?;
        let forecast = preview.and_then(|preview| {
            forecast(&preview, arguments, timings).map_err(|error| error.cause())
        });
        let cells = match &forecast {
            Ok(Forecast { minimum_memory_bytes, tokens_per_second }) => {
                let speed =
                    tokens_per_second.map_or("needs more".into(), |speed| format!("{speed:.1}"));
                format!("{:>19}{speed:>17}", Bytes(*minimum_memory_bytes).rounded_up())
            }
            Err(cause) => format!("  cannot run: {cause}"),
        };
        let quant = name.split_once(':').map_or("safetensors", |(_, quant)| quant);
        print(format!("{quant:<15} {:>8}{cells}", Bytes(size_bytes)))?;
        let known = forecast.as_ref().ok();
        rows.push(json!({
            "name": name,
            "size_bytes": size_bytes,
            "minimum_memory_bytes": known.map(|known| known.minimum_memory_bytes),
            "estimated_decode_tokens_per_second": known.and_then(|known| known.tokens_per_second),
            "problem": forecast.as_ref().err(),
        }));
    }
    print(String::new())?;
    Ok(rows)
}

fn forecast(
    preview: &Preview,
    Plan { load, .. }: &Plan,
    timings: &mut Timings,
) -> spillway_engine::Result<Forecast> {
    let model = Model::open_with(&preview.path, &load.vision.options())?;
    let mut ample = load.options();
    ample.memory = Some(AMPLE);
    ample.context.get_or_insert(CONTEXT.min(model.maximum_context()));
    let minimum_memory_bytes = model.plan(&ample)?.minimum_memory_bytes();
    let tokens_per_second = match model.plan(&load.options()) {
        Err(error) if error.kind() == ErrorKind::Budget => None,
        plan => Some(plan?.estimate_from(timings)?.decode_tokens_per_second),
    };
    Ok(Forecast { minimum_memory_bytes, tokens_per_second })
}
