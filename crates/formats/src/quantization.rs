//! What a folder's settings say about the way its weights were quantized.

use std::path::Path;

use serde_json::Value;

use crate::{Error, Result};

const MLX_MODES: [&str; 4] = ["affine", "mxfp4", "mxfp8", "nvfp4"];
/// The others are integers, or change the activations too, as AWQ does.
const MODELOPT_ALGORITHMS: [&str; 7] = [
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "MIXED_PRECISION",
];
const COMPRESSED_FORMATS: [&str; 6] = [
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
];

/// Refuses a method whose weights would be misread. `config` is the object in the file at `path`.
pub(crate) fn check(path: &Path, config: &Value) -> Result<()> {
    sections(config).find_map(unsupported).map_or(Ok(()), |method| {
        let fix = "Use the original weights, or a GGUF, MLX, FP8 or NVFP4 version of the model";
        Err(Error::unsupported(path, format!("{method} quantization is not supported"), fix))
    })
}

/// The rows and columns of FP8's blocks, wherever `config` names them.
pub(crate) fn block_sizes(config: &Value) -> Vec<[usize; 2]> {
    let named = sections(config).flat_map(|settings| {
        let groups = values(&settings["config_groups"]);
        groups.map(|it| &it["weights"]["block_structure"]).chain([&settings["weight_block_size"]])
    });
    let side = |side: &Value| usize::try_from(side.as_u64()?).ok().filter(|&side| side > 0);
    let mut sizes =
        Vec::from_iter(named.filter_map(|size| Some([side(&size[0])?, side(&size[1])?])));
    sizes.dedup();
    sizes
}

fn sections(config: &Value) -> impl Iterator<Item = &Value> {
    let places = [config, &config["text_config"]].into_iter();
    let all = places.flat_map(|at| [&at["quantization"], &at["quantization_config"]]);
    all.filter(|settings| is_filled(settings))
}

fn is_filled(object: &Value) -> bool {
    values(object).next().is_some()
}

fn values(object: &Value) -> impl Iterator<Item = &Value> {
    object.as_object().into_iter().flat_map(|entries| entries.values())
}

/// The name of the method, unless it is read.
fn unsupported(settings: &Value) -> Option<String> {
    let is_modelopts = settings.get("quant_algo").is_some();
    match settings["quant_method"].as_str().or(is_modelopts.then_some("modelopt")) {
        Some("fp8" | "mxfp8" | "mxfp4") => None,
        Some("modelopt") => {
            // Some configurations hold a copy of ModelOpt's own file.
            let all = [settings, &settings["quantization"]].into_iter();
            let entries = all.flat_map(|it| values(&it["quantized_layers"]).chain([it]));
            other(entries, "quant_algo", &MODELOPT_ALGORITHMS).map(|it| format!("ModelOpt {it}"))
        }
        Some("compressed-tensors") => {
            let groups = || values(&settings["config_groups"]);
            let kind = other(groups().chain([settings]), "format", &COMPRESSED_FORMATS)
                .or_else(|| other(groups().map(|group| &group["weights"]), "type", &["float"]))
                .or(is_filled(&settings["transform_config"]).then_some("rotated"));
            kind.map(|kind| format!("compressed-tensors {kind}"))
        }
        Some(method) => Some(method.to_owned()),
        None if settings.get("bits").is_none() => Some("this kind of".to_owned()),
        None => {
            let mode = other(values(settings).chain([settings]), "mode", &MLX_MODES);
            mode.map(|mode| format!("MLX {mode}"))
        }
    }
}

/// The first text under `key` that is not `known`.
fn other<'a>(
    entries: impl Iterator<Item = &'a Value>,
    key: &str,
    known: &[&str],
) -> Option<&'a str> {
    let mut texts = entries.filter_map(|entry| entry[key].as_str());
    texts.find(|text| !known.iter().any(|known| known.eq_ignore_ascii_case(text)))
}
