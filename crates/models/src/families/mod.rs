//! One file a family.

mod deepseek4;
mod deepseek41;
mod gemma4;
mod glm4;
mod glm5;
mod gpt_oss;
mod granite;
mod inkling2;
mod norms;
mod qwen3;
mod qwen35;
mod qwen3_next;
mod qwen4;

use spillway_formats::{Error, Result};

use crate::blocks::{Decoder, layer_count};
use crate::loader::Loader;
use crate::settings::{Name, Settings};

/// Real windows have at most 4,096 positions.
const MAXIMUM_WINDOW: usize = 1 << 16;

pub struct Family {
    pub name: &'static str,
    /// The values of `model_type` and of GGUF's `general.architecture`.
    architectures: &'static [&'static str],
    pub load: fn(&mut Loader) -> Result<Decoder>,
}

static FAMILIES: [Family; 12] = [
    Family {
        name: "Qwen3.5/3.6 MoE",
        architectures: &["qwen3_5_moe", "qwen3_5_moe_text", "qwen35moe"],
        load: qwen35::load,
    },
    Family {
        name: "Qwen3.8-Flash-Next",
        architectures: &["qwen4_exp", "qwen4_exp_text", "qwen4exp"],
        load: qwen4::load,
    },
    Family {
        name: "Qwen3-Next",
        architectures: &["qwen3_next", "qwen3next"],
        load: qwen3_next::load,
    },
    Family { name: "Gemma 4 MoE", architectures: &["gemma4", "gemma4_text"], load: gemma4::load },
    Family {
        name: "gpt-oss",
        architectures: &["gpt_oss", "gpt-oss", "gptoss"],
        load: gpt_oss::load,
    },
    Family {
        name: "Inkling-2-Mini",
        architectures: &["inkling2_loop", "inkling2_loop_text"],
        load: inkling2::load,
    },
    Family {
        name: "GLM-4.7-Flash",
        architectures: &["glm4_moe_lite", "deepseek2", "glm4moelite"],
        load: glm4::load,
    },
    Family {
        name: "GLM-5.3-Flash",
        architectures: &["glm5_next", "glm5-next", "glm5next"],
        load: glm5::load,
    },
    Family {
        name: "DeepSeek V4",
        architectures: &["deepseek_v4", "deepseek4"],
        load: deepseek4::load,
    },
    Family {
        name: "DeepSeek V4.1",
        architectures: &["deepseek_v41", "deepseek41"],
        load: deepseek41::load,
    },
    Family { name: "Qwen3 MoE", architectures: &["qwen3_moe", "qwen3moe"], load: qwen3::load },
    Family { name: "Granite MoE", architectures: &["granitemoe"], load: granite::load },
];

pub fn find(settings: &Settings) -> Result<&'static Family> {
    let architecture = settings.architecture;
    FAMILIES.iter().find(|family| family.architectures.contains(&architecture)).ok_or_else(|| {
        let names = FAMILIES.each_ref().map(|family| family.name).join(", ");
        let cause = format!("the architecture `{architecture}` is not supported");
        Error::unsupported(
            &settings.path(),
            cause,
            &format!("Use a model of these families: {names}"),
        )
    })
}

/// The `layer_types` of a `config.json`, if it has them: one of the `supported` for each layer.
fn layer_types<'a>(settings: &Settings<'a>, supported: &[&str]) -> Result<Option<Vec<&'a str>>> {
    listed_kinds(settings, "layer_types", supported)
}

fn listed_kinds<'a>(
    settings: &Settings<'a>,
    key: &'static str,
    supported: &[&str],
) -> Result<Option<Vec<&'a str>>> {
    let listed = settings.json(key);
    if listed.is_null() {
        return Ok(None);
    }
    let layers = layer_count(settings)?;
    let kind = |kind: &'a serde_json::Value| kind.as_str().filter(|kind| supported.contains(kind));
    let kinds = listed.as_array().filter(|kinds| kinds.len() == layers);
    kinds.and_then(|kinds| kinds.iter().map(kind).collect()).map(Some).ok_or_else(|| {
        let expected = format!("{} for each of {layers} layers", supported.join(" or "));
        settings.invalid(Name(key, ""), expected)
    })
}

/// For each layer, whether it has an MLP in place of experts. Without a list, the first few do: in a
/// folder that does not say how many, `usual`.
fn dense_layers(settings: &Settings, usual: usize) -> Result<Vec<bool>> {
    let (key, layers) = ("mlp_layer_types", layer_count(settings)?);
    if let Some(kinds) = listed_kinds(settings, key, &["dense", "sparse"])? {
        let is_dense = kinds.iter().map(|&kind| kind == "dense").collect();
        let invalid = || settings.invalid(Name(key, ""), "sparse in some layer");
        return kinds.contains(&"sparse").then_some(is_dense).ok_or_else(invalid);
    }
    let leading = Name("first_k_dense_replace", "leading_dense_block_count");
    let usual = if settings.gguf().is_some() { 0 } else { usual.min(layers - 1) };
    let leading = settings.optional_count(leading, 0..=layers - 1)?.unwrap_or(usual);
    Ok((0..layers).map(|layer| layer < leading).collect())
}

/// For each layer, whether it is of the first of `kinds`, if the settings list that. A GGUF does
/// so in `flags`.
fn layers_of_kind(settings: &Settings, kinds: &[&str], flags: Name) -> Result<Option<Vec<bool>>> {
    if let Some(listed) = layer_types(settings, kinds)? {
        return Ok(Some(listed.iter().map(|&kind| kind == kinds[0]).collect()));
    }
    let (layers, Some(listed)) = (layer_count(settings)?, settings.integers(flags)) else {
        return Ok(None);
    };
    let listed = listed
        .get(..layers)
        .ok_or_else(|| settings.invalid(flags, format_args!("a list of {layers} flags")))?;
    Ok(Some(listed.iter().map(|&flag| flag != 0).collect()))
}

/// For each layer, whether it has a sliding window, and the window's length. Without a list, the last
/// of every `period` layers has none.
fn sliding_layers(settings: &Settings, period: usize) -> Result<(Vec<bool>, usize)> {
    let window =
        settings.count(Name("sliding_window", "attention.sliding_window"), 1..=MAXIMUM_WINDOW)?;
    let pattern = Name("", "attention.sliding_window_pattern");
    if let Some(listed) =
        layers_of_kind(settings, &["sliding_attention", "full_attention"], pattern)?
    {
        return Ok((listed, window));
    }
    let period = settings.optional_count(pattern, 1..=u32::MAX as usize)?.unwrap_or(period);
    Ok((
        (1..=layer_count(settings)?).map(|number| !number.is_multiple_of(period)).collect(),
        window,
    ))
}
