//! The tiny GGUFs, with other keys and tensors.

use spillway_formats::{Catalog, Matrix};

use crate::lists::{Tensor, write_gguf};
use crate::writers::Gguf;
use crate::{assert_refused, fixture, load};

const QWEN35: &str = "qwen35/f16-drafts.gguf";

/// A fixture's keys, and its tensors as floats.
pub fn parts(name: &str) -> (Gguf, Vec<Tensor>) {
    let catalog = Catalog::open(&fixture(name)).unwrap();
    let tensor = |name: &str| {
        let sizes = catalog.shape(name).unwrap().iter().rev().map(|&size| size as u64);
        floats(name, sizes.collect())
    };
    (Gguf::keys_of(&fixture(name)), catalog.names().map(tensor).collect())
}

pub fn floats(name: &str, sizes: Vec<u64>) -> Tensor {
    Tensor {
        name: name.into(),
        kind: "F32".into(),
        bytes: 4 * sizes.iter().product::<u64>(),
        sizes,
    }
}

/// Fusing tensors that lie one after another changes no byte, so it must not change the manifest.
#[test]
fn fused_projections_are_split_in_llama_cpps_order() {
    let (header, mut apart) = parts(QWEN35);
    let fusions: [(&str, &[&str]); 3] = [
        ("blk.0.attn_qkv_gate", &["blk.0.attn_qkv", "blk.0.attn_gate"]),
        ("blk.0.ssm_beta_alpha", &["blk.0.ssm_beta", "blk.0.ssm_alpha"]),
        ("blk.1.attn_qkv", &["blk.1.attn_q", "blk.1.attn_k", "blk.1.attn_v"]),
    ];
    let mut fused = apart.clone();
    for (name, parts) in fusions {
        let take = |tensors: &mut Vec<Tensor>, part: &str| {
            tensors.remove(tensors.iter().position(|t| t.name == format!("{part}.weight")).unwrap())
        };
        let taken: Vec<_> = parts.iter().map(|part| take(&mut fused, part)).collect();
        apart.retain(|tensor| taken.iter().all(|part| part.name != tensor.name));
        let sizes = vec![taken[0].sizes[0], taken.iter().map(|part| part.sizes[1]).sum()];
        fused.push(floats(&format!("{name}.weight"), sizes));
        apart.extend(taken);
    }
    let [apart, fused] = [apart, fused].map(|tensors| {
        let model = load(write_gguf(header.clone(), &tensors).path()).unwrap();
        let origin = model.embedding().planes[0].offset;
        let place = |matrix: &Matrix| (matrix.rows, matrix.planes[0].offset.wrapping_sub(origin));
        Vec::from_iter(model.manifest().matrices.iter().map(place))
    });
    assert_eq!(apart, fused);
}

#[test]
fn features_that_are_not_implemented_are_refused() {
    let (header, mut tensors) = parts(QWEN35);
    let with = |key: &str| header.clone().without(key);
    let integer = |key: &str, value| with(key).integer(key, value);
    let layers = "qwen35moe.attention.recurrent_layers";
    let interval = "qwen35moe.full_attention_interval";
    let cases = [
        (header.clone().string("qwen35moe.rope.scaling.type", "longrope"), "RoPE scaling"),
        (integer("qwen35moe.rope.scaling.factor", 4), "RoPE scaling"),
        (integer("qwen35moe.attention.sliding_window", 128), "sliding window"),
        (integer("qwen35moe.attention.value_length", 128), "two widths"),
        (integer(interval, 0).without(layers), "whole number"),
        (with(layers).array(layers, 7, 1, &[1]), "3 flags"),
    ];
    for (header, cause) in cases {
        assert_refused(write_gguf(header, &tensors).path(), &["model.gguf", cause]);
    }
    for (name, cause) in [
        ("blk.1.attn_q.bias", "not supported"),
        ("blk.2.attn_norm.scale", "not supported"),
        ("rope_freqs.weight", "not supported"),
        ("blk.1.attn_q.scale", "does not fit its weights"),
    ] {
        tensors.push(floats(name, vec![8]));
        assert_refused(write_gguf(header.clone(), &tensors).path(), &[name, cause]);
        tensors.pop();
    }
}

const ARCHITECTURES: [(&str, &str); 9] = [
    (QWEN35, "qwen35moe"),
    ("qwen3/f16.gguf", "qwen3moe"),
    ("granite/f16.gguf", "granitemoe"),
    ("gemma4/f16.gguf", "gemma4"),
    ("gpt-oss/f16.gguf", "gpt-oss"),
    ("qwen4/f16.gguf", "qwen4exp"),
    ("qwen3-next/f16.gguf", "qwen3next"),
    ("glm4/f16.gguf", "deepseek2"),
    ("glm5/f16.gguf", "glm5-next"),
];

#[test]
fn keys_and_tensors_that_would_change_the_arithmetic_are_refused_in_every_family() {
    for (name, architecture) in ARCHITECTURES {
        let (header, mut tensors) = parts(name);
        let own = [
            "attention.clamp_kqv",
            "attention.max_alibi_bias",
            "expert_group_count",
            "rope.scaling.attn_factor",
            "rope.scaling.yarn_log_multiplier",
            "swiglu_clamp_exp",
            "of_a_later_version",
        ];
        let own = own.map(|key| format!("{architecture}.{key}"));
        for key in
            own.iter().map(|key| &**key).chain(["prism.hadamard.version", "adapter.lora.alpha"])
        {
            assert_refused(write_gguf(header.clone().integer(key, 2), &tensors).path(), &[key]);
        }
        for key in ["rope.freq_base", "attention.layer_norm_rms_epsilon", "rope.dimension_count"] {
            let key = &format!("{architecture}.{key}");
            let without = header.clone().without(key);
            // Zero is right for a family that does not rotate.
            let is_unrotated = key.starts_with("glm5-next.rope.");
            let zero = (!is_unrotated).then(|| without.clone().integer(key, 0));
            for header in zero.into_iter().chain([without.string(key, "8")]) {
                assert_refused(write_gguf(header, &tensors).path(), &[key]);
            }
        }
        for name in ["output_norm.bias", "token_embd_norm.weight", "blk.9.attn_norm.weight"] {
            tensors.push(floats(name, vec![64]));
            assert_refused(write_gguf(header.clone(), &tensors).path(), &[name, "not supported"]);
            tensors.pop();
        }
    }
}

#[test]
fn keys_that_only_describe_a_model_change_nothing() {
    for (name, architecture) in ARCHITECTURES {
        let (mut header, tensors) = parts(name);
        let layers = |header| load(write_gguf(header, &tensors).path()).unwrap().layers();
        let expected = layers(header.clone());
        for key in ["general.quantized_by", "quantize.imatrix.file", "a_tool.note"] {
            header = header.string(key, "text");
        }
        for (key, value) in
            [("vocab_size", 304), ("expert_group_count", 1), ("attention.clamp_kqv", 0)]
        {
            let key = &format!("{architecture}.{key}");
            header = header.without(key).integer(key, value);
        }
        assert_eq!(layers(header), expected);
    }
}
