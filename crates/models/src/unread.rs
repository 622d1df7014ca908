//! Settings that no family reads. Those that could change the arithmetic are refused.

use serde_json::Value;
use spillway_formats::{Catalog, Error, Metadata, Result, Source};

use crate::settings::Setting::{Flag, Null, Number, Text};
use crate::settings::{Asked, Name, Settings};

/// Keys after the architecture's name that repeat what the tensors or the tokenizer say, or that
/// describe something other than the decoder. Those that end in a dot stand for all that start so.
const DESCRIPTIVE: [&str; 26] = [
    "attention.head_count_kv",
    "attention.key_length",
    "attention.key_length_swa",
    "attention.layer_norm_epsilon",
    "attention.value_length",
    "attention.value_length_swa",
    "audio.",
    "expert_feed_forward_length",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "full_attention_interval",
    "image_token_id",
    "mrope_sections",
    "n_deepstack_layers",
    "ple.image_token_id",
    "pooling_type",
    "rope.mrope_section",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "video_token_id",
    "vision.",
    "vision_end_token_id",
    "vision_start_token_id",
    "vocab_size",
    "vocab_size_unpadded",
];

/// What llama.cpp applies to a model of any architecture: rotated weights, and LoRA adapters.
const TRANSFORMS: [&str; 2] = ["prism.", "adapter."];

/// Refuses the GGUF files that are published beside a model, and are none themselves.
pub fn refuse_companions(catalog: &Catalog, settings: &Settings) -> Result<()> {
    let has = |part: &str| catalog.names().any(|name| name.contains(part));
    let cause = match settings.architecture {
        "clip" => "is a vision projector, not a model",
        _ if has(".nextn.") && !has("blk.0.") => "is a draft head, not a model",
        _ => return Ok(()),
    };
    Err(Error::unsupported(
        catalog.path(),
        cause,
        "Give the model's own file, and keep this one beside it",
    ))
}

/// Refuses weights that are meant to be used through a transform.
pub fn refuse_transforms(source: &Source, settings: &Settings) -> Result<()> {
    let is_rotation = |key: &str| key.to_lowercase().contains("hadamard");
    let key = match source {
        Source::Gguf(gguf) => gguf.keys().find(|key| {
            let is_transform = is_rotation(key) || TRANSFORMS.iter().any(|it| key.starts_with(it));
            is_transform && !key.starts_with("general.")
        }),
        Source::Folder(folder) => {
            let config = &folder.config;
            let sections = [
                config,
                &config["text_config"],
                &config["quantization"],
                &config["quantization_config"],
            ];
            let mut entries = sections.into_iter().filter_map(Value::as_object).flatten();
            let is_on = |value: &Value| !value.is_null() && *value != false;
            entries.find(|(key, value)| is_rotation(key) && is_on(value)).map(|(key, _)| &**key)
        }
    };
    key.map_or(Ok(()), |key| Err(unsupported(settings, key)))
}

/// Comes after a family has read what it needs.
pub fn refuse_rest(settings: &Settings, asked: &Asked) -> Result<()> {
    let groups = [Number(0.0), Number(1.0)];
    for (feature, name, harmless) in [
        ("attention to later tokens", Name("is_causal", "attention.causal"), &[Flag(true)][..]),
        ("groups of experts", Name("", "expert_group_count"), &groups),
        ("groups of experts", Name("", "expert_group_used_count"), &groups),
        ("another order of axes", Name("", "rope.section_order"), &[Text("tyxz")]),
        ("another order of axes", Name("", "rope.mrope_interleaved"), &[Flag(true)]),
        ("another order of heads", Name("", "ssm.v_head_reordered"), &[Flag(true)]),
    ] {
        settings.refuse(feature, name, harmless)?;
    }
    match settings.gguf() {
        Some(gguf) => refuse_keys(settings, gguf, asked),
        None => refuse_overrides(settings),
    }
}

/// A key that starts with the architecture's name is a hyperparameter. Zero or false turns one off.
fn refuse_keys(settings: &Settings, gguf: &Metadata, asked: &Asked) -> Result<()> {
    let (start, asked) = (format!("{}.", settings.architecture), asked.borrow());
    let is_descriptive = |rest: &str| {
        DESCRIPTIVE.iter().any(|&it| rest == it || it.ends_with('.') && rest.starts_with(it))
    };
    let is_off = |key| gguf.float(key) == Some(0.0) || gguf.boolean(key) == Some(false);
    let unread = gguf.keys().filter(|&key| !asked.contains(key) && !is_off(key));
    let mut own =
        unread.filter(|key| key.strip_prefix(&start).is_some_and(|it| !is_descriptive(it)));
    own.next().map_or(Ok(()), |key| Err(unsupported(settings, key)))
}

/// transformers lets single layers override any setting. Shapes are checked against the tensors.
fn refuse_overrides(settings: &Settings) -> Result<()> {
    let name = Name("per_layer_config", "");
    let is_shape = |key: &String| ["head_dim", "num_key_value_heads"].contains(&key.as_str());
    let is_harmless = |layer: &Value| layer.as_object().is_some_and(|it| it.keys().all(is_shape));
    if settings.json(name.0).as_object().is_some_and(|layers| layers.values().all(is_harmless)) {
        return Ok(());
    }
    settings.refuse("settings that differ by layer", name, &[Null])
}

fn unsupported(settings: &Settings, key: &str) -> Error {
    let cause = format!("`{key}` belongs to a feature that is not supported");
    Error::unsupported(&settings.path(), cause, "Use a version of the model without it")
}
