//! The sampling settings that a model's files recommend.

use serde_json::Value;
use spillway_formats::{ErrorKind as Fault, Source, read_text};

use crate::{Error, ErrorKind, Result, Sampling};

const MAXIMUM_CONFIG_BYTES: usize = 1 << 20;

/// A model that recommends nothing gets [`Sampling::default`].
pub fn recommended(source: &Source) -> Result<Sampling> {
    let sampling = match source {
        Source::Gguf(metadata) => {
            let keys = ["temp", "top_k", "top_p", "min_p", "penalty_repeat"];
            let values = keys.map(|key| {
                let key = format!("general.sampling.{key}");
                metadata.float(&key).or(metadata.integer(&key).map(|number| number as f64))
            });
            if values.iter().any(Option::is_some) { stated(values) } else { Sampling::default() }
        }
        Source::Folder(folder) => {
            let path = folder.path.join("generation_config.json");
            let text = match read_text(&path, MAXIMUM_CONFIG_BYTES as _) {
                Err(error) if error.kind() == Fault::Missing => return Ok(Sampling::default()),
                text => text?,
            };
            let config: Value = serde_json::from_str(&text)
                .map_err(|cause| spillway_formats::Error::damaged(&path, cause))?;
            let keys = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"];
            if let Some(key) =
                keys.iter().find(|&key| !config[key].is_number() && !config[key].is_null())
            {
                let cause = format!("`{key}` is not a number");
                return Err(spillway_formats::Error::damaged(&path, cause).into());
            }
            let mut sampling = stated(keys.map(|key| config[key].as_f64()));
            // As in transformers, a file that does not ask for sampling means greedy decoding.
            if !config["do_sample"].as_bool().unwrap_or(config["temperature"].is_number()) {
                sampling.temperature = 0.0;
            }
            sampling
        }
    };
    sampling.check().map_err(|cause| {
        Error::new(ErrorKind::Model, format!("the model's sampling defaults are damaged: {cause}"))
    })?;
    Ok(sampling)
}

/// What a model leaves unstated is neutral.
fn stated([temperature, top_k, top_p, min_p, repetition]: [Option<f64>; 5]) -> Sampling {
    Sampling {
        temperature: temperature.unwrap_or(1.0) as f32,
        top_k: top_k.unwrap_or(0.0) as usize,
        top_p: top_p.unwrap_or(1.0) as f32,
        min_p: min_p.unwrap_or(0.0) as f32,
        repetition_penalty: repetition.unwrap_or(1.0) as f32,
        ..Sampling::default()
    }
}
