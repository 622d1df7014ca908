//! One file a family.

mod granite;
mod qwen3;
mod qwen35;

use spillway_formats::{Error, Result};

use crate::blocks::Decoder;
use crate::loader::Loader;
use crate::settings::{Name, Settings};

pub struct Family {
    pub name: &'static str,
    /// The values of `model_type` and of GGUF's `general.architecture`.
    architectures: &'static [&'static str],
    pub load: fn(&mut Loader) -> Result<Decoder>,
}

static FAMILIES: [Family; 3] = [
    Family {
        name: "Qwen3.5/3.6 MoE",
        architectures: &["qwen3_5_moe", "qwen3_5_moe_text", "qwen35moe"],
        load: qwen35::load,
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
    let listed = settings.json("layer_types");
    if listed.is_null() {
        return Ok(None);
    }
    let layers = crate::blocks::layer_count(settings)?;
    let kind = |kind: &'a serde_json::Value| kind.as_str().filter(|kind| supported.contains(kind));
    let kinds = listed.as_array().filter(|kinds| kinds.len() == layers);
    kinds.and_then(|kinds| kinds.iter().map(kind).collect()).map(Some).ok_or_else(|| {
        let expected = format!("{} for each of {layers} layers", supported.join(" or "));
        settings.invalid(Name("layer_types", ""), expected)
    })
}
