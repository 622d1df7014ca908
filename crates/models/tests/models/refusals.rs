//! Configurations that are wrong, hostile, or ask for what is not implemented.

use std::fs;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::{FAMILIES, assert_refused, fixture, load, read_json};

/// A copy of a tiny model whose configuration can be changed.
pub struct Copied {
    pub folder: TempDir,
    pub config: Value,
}

impl Copied {
    pub fn new(family: &str) -> Self {
        Self::of(&format!("{family}/hf"))
    }

    pub fn of(name: &str) -> Self {
        let folder = tempdir().unwrap();
        for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        Self { config: read_json(&folder.path().join("config.json")), folder }
    }

    pub fn with(&self, key: &str, value: &Value) -> &std::path::Path {
        let mut config = self.config.clone();
        match config.get_mut("text_config") {
            Some(text) => text[key] = value.clone(),
            None => config[key] = value.clone(),
        }
        fs::write(self.folder.path().join("config.json"), config.to_string()).unwrap();
        self.folder.path()
    }
}

#[test]
fn features_that_are_not_implemented_are_refused_by_name() {
    let cases = [
        ("rope_scaling", json!({"rope_type": "dynamic", "factor": 4.0}), "RoPE scaling"),
        ("rope_scaling", json!({"type": "linear", "factor": 2.0}), "RoPE scaling"),
        ("rope_parameters", json!({"rope_type": "llama3"}), "RoPE scaling"),
        ("rope_parameters", json!({"factor": 2}), "RoPE scaling"),
        ("attention_bias", json!(true), "biases"),
        ("use_sliding_window", json!(true), "sliding window"),
        ("layer_types", json!(["sliding_attention", "full_attention"]), "full_attention"),
        ("hidden_act", json!("gelu"), "SiLU"),
    ];
    for model in ["qwen35", "qwen3", "granite"].map(Copied::new) {
        for (key, value, feature) in &cases {
            assert_refused(model.with(key, value), &["config.json", key, feature]);
        }
    }
}

#[test]
fn dense_layers_are_refused_in_the_families_that_have_none() {
    let has_none = |family: &&str| *family != "qwen3" && !family.starts_with("glm");
    for model in FAMILIES.into_iter().filter(has_none).map(Copied::new) {
        for (key, value) in [("mlp_only_layers", json!([0])), ("decoder_sparse_step", json!(2))] {
            assert_refused(model.with(key, &value), &["config.json", key, "without experts"]);
        }
    }
}

#[test]
fn the_limits_that_back_ends_rely_on_are_checked() {
    let model = Copied::new("qwen35");
    let cases = [
        ("head_dim", json!(24), "multiple of 16"),
        ("head_dim", json!(528), "1 to 512"),
        ("num_key_value_heads", json!(3), "divisor"),
        ("linear_num_key_heads", json!(3), "divisor"),
        ("linear_key_head_dim", json!(24), "multiple of 16"),
        ("linear_value_head_dim", json!(272), "16 to 256"),
        ("linear_conv_kernel_dim", json!(1), "2 to 8"),
        ("linear_conv_kernel_dim", json!(9), "2 to 8"),
        ("num_experts", json!(1025), "1 to 1024"),
        ("num_experts_per_tok", json!(9), "1 to 8"),
        ("rope_parameters", json!({"partial_rotary_factor": 2}), "rotated part"),
        ("rms_norm_eps", json!(-1), "above zero"),
    ];
    for (key, value, limit) in cases {
        assert_refused(model.with(key, &value), &["config.json", limit]);
    }

    let tensors = crate::writers::Safetensors::default();
    let model = Copied::new("qwen3");
    let narrow = tensors.tensor("model.embed_tokens.weight", "F32", &[4, 48], 4 * 4 * 48);
    narrow.write(&model.folder.path().join("model.safetensors"));
    assert_refused(model.with("hidden_size", &json!(48)), &["multiple of 32 columns"]);
}

#[test]
fn settings_that_disagree_with_the_tensors_are_refused() {
    let (qwen, granite) = (Copied::new("qwen3"), Copied::new("granite"));
    let cases = [
        (&qwen, "model_type", json!("llama"), "`llama` is not supported"),
        (&qwen, "hidden_size", json!(null), "has no `hidden_size`"),
        (
            &qwen,
            "moe_intermediate_size",
            json!(64),
            "has shape [32, 64], but the model needs [64, 64]",
        ),
        (&qwen, "num_hidden_layers", json!(3), "no tensor `model.layers.2."),
        (&qwen, "mlp_only_layers", json!([0]), "no tensor `model.layers.0.mlp.gate_proj.weight`"),
        (&qwen, "decoder_sparse_step", json!(3), "no layer with experts"),
        (&granite, "tie_word_embeddings", json!(false), "no tensor `lm_head.weight`"),
    ];
    for (model, key, value, cause) in cases {
        assert_refused(model.with(key, &value), &[cause]);
    }
}

#[test]
fn no_value_of_any_setting_causes_a_panic_or_a_large_allocation() {
    let values = json!([0, 1, -1, 0.5, 131_072, 1e30, u64::MAX, null, "x", [[1]], {}]);
    for model in FAMILIES.map(Copied::new) {
        let settings = model.config.get("text_config").unwrap_or(&model.config);
        for key in settings.as_object().unwrap().keys() {
            for value in values.as_array().unwrap() {
                let path = model.with(key, value);
                let heap = allocation_counter::measure(|| {
                    if let Ok(model) = load(path) {
                        assert!(model.scratch_floats(3, 2, 1) < 1 << 16, "{key}: {value}");
                    }
                });
                assert!(heap.bytes_max < 1 << 20, "{key}: {value}");
            }
        }
    }
}

#[test]
fn a_folder_with_rotated_weights_or_an_adapter_is_refused() {
    let model = Copied::new("qwen3");
    assert_refused(model.with("hadamard_block", &json!(128)), &["`hadamard_block`"]);
    for names in [&["hadamard_packing.json"][..], &["adapter_config.json", "adapter_model.bin"]] {
        let model = Copied::new("qwen3");
        names.iter().for_each(|name| fs::write(model.folder.path().join(name), "{}").unwrap());
        assert_refused(model.folder.path(), &[names[0], "not supported"]);
    }
}

#[test]
fn a_tensor_of_the_decoder_that_nothing_uses_is_refused() {
    for (tensor, is_harmless) in [
        ("norm.bias", false),
        ("embed_tokens.signs", false),
        ("layers.1.self_attn.q_proj.scales", false),
        ("layers.1.self_attn.rotary_emb.inv_freq", true),
    ] {
        let (model, name) = (Copied::new("qwen35"), format!("model.language_model.{tensor}"));
        let (folder, more) = (model.folder.path(), crate::writers::Safetensors::default());
        more.tensor(&name, "F32", &[2], 8).write(&folder.join("more.safetensors"));
        let mut index = read_json(&folder.join("model.safetensors.index.json"));
        index["weight_map"][&name] = json!("more.safetensors");
        fs::write(folder.join("model.safetensors.index.json"), index.to_string()).unwrap();
        match is_harmless {
            true => _ = load(folder).unwrap(),
            false => assert_refused(folder, &[&name, "not supported"]),
        }
    }
}
