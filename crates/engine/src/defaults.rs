//! The sampling settings that a model's files recommend.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use spillway_formats::{Catalog, ErrorKind as Fault, Metadata, Source, read_text};

use crate::{Error, ErrorKind, Result, Sampling, TokenId};

const MAXIMUM_CONFIG_BYTES: usize = 1 << 20;

/// The sampling, and the tokens that are never to be drawn.
type Recommended = (Sampling, Vec<TokenId>);

/// A model that recommends nothing gets [`Sampling::default`].
pub fn recommended(catalog: &Catalog) -> Result<Recommended> {
    let (mut sampling, suppressed) = match catalog.source() {
        Source::Gguf(metadata) => of_gguf(metadata)?,
        Source::Folder(folder) => of_folder(&folder.path.join("generation_config.json"))?,
    };
    if let Some(path) = catalog.ollama().and_then(|files| files.parameters.as_ref()) {
        apply_ollamas(path, &mut sampling)?;
    }
    sampling.check().map_err(|cause| {
        Error::new(
            ErrorKind::Model,
            format!("the model's sampling defaults are not valid: {cause}"),
        )
    })?;
    Ok((sampling, suppressed))
}

fn wrong_type(path: &Path, key: &str) -> Error {
    spillway_formats::Error::unexpected(path, format!("`{key}` has the wrong type")).into()
}

fn of_gguf(metadata: &Metadata) -> Result<Recommended> {
    let keys = ["temp", "top_k", "top_p", "min_p", "penalty_repeat"]
        .map(|key| format!("general.sampling.{key}"));
    if let Some(key) =
        keys.iter().find(|key| metadata.contains(key) && metadata.float(key).is_none())
    {
        return Err(wrong_type(metadata.path(), key));
    }
    let values = keys.map(|key| metadata.float(&key));
    let sampling =
        if values.iter().any(Option::is_some) { stated(values) } else { Sampling::default() };
    let key = "tokenizer.ggml.suppress_tokens";
    match metadata.integers(key) {
        None if metadata.contains(key) => Err(wrong_type(metadata.path(), key)),
        ids => Ok((sampling, tokens(ids))),
    }
}

fn of_folder(path: &Path) -> Result<Recommended> {
    let text = match read_text(path, MAXIMUM_CONFIG_BYTES) {
        Err(error) if error.kind() == Fault::Missing => return Ok(Recommended::default()),
        text => text?,
    };
    let config: Value = serde_json::from_str(&text)
        .map_err(|cause| spillway_formats::Error::damaged(path, cause))?;
    let keys = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"];
    if let Some(key) = keys.iter().find(|&key| !config[key].is_number() && !config[key].is_null()) {
        let cause = format!("`{key}` is not a number");
        return Err(spillway_formats::Error::unexpected(path, cause).into());
    }
    let mut sampling = stated(keys.map(|key| config[key].as_f64()));
    let samples =
        Option::deserialize(&config["do_sample"]).map_err(|_| wrong_type(path, "do_sample"))?;
    // A file that neither asks for sampling nor gives a temperature means greedy decoding.
    if !samples.unwrap_or(config["temperature"].is_number()) {
        sampling.temperature = 0.0;
    }
    let key = "suppress_tokens";
    Ok((sampling, tokens(Option::deserialize(&config[key]).map_err(|_| wrong_type(path, key))?)))
}

/// The parameters of a Modelfile go before the GGUF's own.
fn apply_ollamas(path: &Path, sampling: &mut Sampling) -> Result<()> {
    let parameters: Value = serde_json::from_str(&read_text(path, MAXIMUM_CONFIG_BYTES)?)
        .map_err(|cause| spillway_formats::Error::damaged(path, cause))?;
    let number =
        |key| Option::<f32>::deserialize(&parameters[key]).map_err(|_| wrong_type(path, key));
    for (key, setting) in [
        ("temperature", &mut sampling.temperature),
        ("top_p", &mut sampling.top_p),
        ("min_p", &mut sampling.min_p),
        ("repeat_penalty", &mut sampling.repetition_penalty),
        ("presence_penalty", &mut sampling.presence_penalty),
        ("frequency_penalty", &mut sampling.frequency_penalty),
    ] {
        *setting = number(key)?.unwrap_or(*setting);
    }
    sampling.top_k = number("top_k")?.map_or(sampling.top_k, |top_k| top_k as usize);
    Ok(())
}

fn tokens(ids: Option<Vec<i64>>) -> Vec<TokenId> {
    ids.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect()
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
