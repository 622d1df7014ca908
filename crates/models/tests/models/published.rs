//! Qwen3.6-35B-A3B as it is published, in sparse files with the real names, types and shapes.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use spillway_formats::Matrix;
use spillway_models::Model;
use spillway_ops::Transform;
use tempfile::{TempDir, tempdir};

use crate::writers::{Gguf, Safetensors};
use crate::{assert_refused, load, workspace};

#[derive(Clone)]
struct Tensor {
    name: String,
    kind: String,
    sizes: Vec<u64>,
    bytes: u64,
}

fn published() -> PathBuf {
    workspace().join("../shared/models/qwen3.6-35b-a3b")
}

fn listed(form: &str) -> Option<Vec<Tensor>> {
    let path = published().join(format!("tensors.{form}.RECONSTRUCTED.tsv"));
    let Ok(text) = fs::read_to_string(&path) else {
        let notice = format!("skipped: {} is absent\n", path.display());
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
        return None;
    };
    let tensor = |line: &str| {
        let fields: Vec<_> = line.split('\t').collect();
        let sizes = fields[2].split(',').map(|size| size.parse().unwrap()).collect();
        let bytes = fields[3].parse().unwrap();
        Tensor { name: fields[0].into(), kind: fields[1].into(), sizes, bytes }
    };
    Some(text.lines().filter(|line| !line.starts_with('#')).map(tensor).collect())
}

/// Neighbours go to different shards, which parts each MLX matrix from its scales.
fn write_folder(tensors: &[Tensor], config: &str) -> TempDir {
    let folder = tempdir().unwrap();
    fs::copy(published().join(config), folder.path().join("config.json")).unwrap();
    for shard in 0..4 {
        let add = |file: Safetensors, t: &Tensor| file.tensor(&t.name, &t.kind, &t.sizes, t.bytes);
        let file = tensors.iter().skip(shard).step_by(4).fold(Safetensors::default(), add);
        file.write(&folder.path().join(format!("model-0000{}-of-00004.safetensors", shard + 1)));
    }
    folder
}

fn header(draft_layers: u32) -> Gguf {
    let counts = [
        ("block_count", 40 + draft_layers),
        ("nextn_predict_layers", draft_layers),
        ("context_length", 262_144),
        ("embedding_length", 2048),
        ("attention.head_count", 16),
        ("attention.head_count_kv", 2),
        ("attention.key_length", 256),
        ("rope.dimension_count", 64),
        ("expert_count", 256),
        ("expert_used_count", 8),
        ("expert_feed_forward_length", 512),
        ("expert_shared_feed_forward_length", 512),
        ("ssm.conv_kernel", 4),
        ("ssm.state_size", 128),
        ("ssm.group_count", 16),
        ("ssm.time_step_rank", 32),
        ("ssm.inner_size", 4096),
    ];
    let gguf = Gguf::default().string("general.architecture", "qwen35moe");
    counts.iter().fold(gguf, |gguf, (key, count)| gguf.integer(&format!("qwen35moe.{key}"), *count))
}

fn write_gguf(header: Gguf, tensors: &[Tensor]) -> TempDir {
    let add = |gguf: Gguf, tensor: &Tensor| {
        let kind = match tensor.kind.as_str() {
            "F32" => 0,
            "Q8_0" => 8,
            "Q4_K" => 12,
            "Q5_K" => 13,
            "Q6_K" => 14,
            "IQ3_S" => 21,
            "IQ4_XS" => 23,
            "BF16" => 30,
            other => panic!("no code for {other}"),
        };
        gguf.tensor(&tensor.name, kind, &tensor.sizes, tensor.bytes)
    };
    let folder = tempdir().unwrap();
    tensors.iter().fold(header, add).write(&folder.path().join("model.gguf"));
    folder
}

/// The model must use every byte of the decoder's tensors once, and no others.
fn assert_loads_all(path: &Path, tensors: &[Tensor], offset_norms: usize) -> Model {
    let model = load(path).unwrap();
    let manifest = model.manifest();
    let shape = (model.layers(), model.vocabulary_size(), model.maximum_context());
    assert_eq!(shape, (40, 248_320, 262_144));
    let experts = manifest.mixtures.iter().flat_map(|mixture| &mixture.experts);
    let matrices = experts.flat_map(|expert| [expert.gate, expert.up, expert.down]);
    let vectors = manifest.vectors.iter().map(|vector| vector.source);
    let all = matrices.chain(vectors).chain(manifest.matrices.clone()).chain([model.embedding()]);
    let mut extents: Vec<_> = all.flat_map(|matrix: Matrix| matrix.planes).collect();
    extents.retain(|extent| extent.bytes > 0);
    extents.sort_by_key(|extent| (extent.file.0, extent.offset));
    assert!(extents.is_sorted_by(|a, b| a.file != b.file || a.offset + a.bytes as u64 <= b.offset));

    let others = ["mtp.", "blk.40.", "model.visual.", "vision_tower."];
    let decoder = tensors.iter().filter(|t| !others.iter().any(|start| t.name.starts_with(start)));
    let used_bytes: u64 = extents.iter().map(|extent| extent.bytes as u64).sum();
    assert_eq!(used_bytes, decoder.map(|tensor| tensor.bytes).sum::<u64>());
    let offset = manifest.vectors.iter().filter(|vector| vector.transform == Transform::PlusOne);
    assert_eq!(offset.count(), offset_norms);
    model
}

#[test]
fn the_hugging_face_checkpoint_loads() {
    let Some(tensors) = listed("hf-bf16") else { return };
    assert_loads_all(
        write_folder(&tensors, "config.hf.json").path(),
        &tensors,
        2 * 40 + 2 * 10 + 1,
    );
    let nvfp4 = write_folder(&tensors, "config.nvidia-nvfp4.json");
    assert_refused(nvfp4.path(), &["config.json", "quantization is not supported"]);
}

#[test]
fn the_mlx_conversion_loads() {
    let Some(tensors) = listed("mlx-4bit") else { return };
    let model =
        assert_loads_all(write_folder(&tensors, "config.mlx-4bit.json").path(), &tensors, 0);
    let parts = model.manifest().mixtures[39].experts[255].parts();
    assert_eq!(parts.iter().map(|part| part.bytes).sum::<usize>(), 1_769_472);
}

#[test]
fn the_ggufs_load_with_and_without_a_draft_layer() {
    for (form, draft_layers) in
        [("gguf-UD-Q4_K_M", 0), ("gguf-UD-IQ4_XS", 0), ("gguf-MTP-UD-Q4_K_M", 1)]
    {
        let Some(tensors) = listed(form) else { return };
        assert_loads_all(write_gguf(header(draft_layers), &tensors).path(), &tensors, 0);
    }
}

/// Fusing tensors that lie one after another changes no byte, so it must not change the manifest.
#[test]
fn fused_projections_are_split_in_llama_cpps_order() {
    let Some(mut apart) = listed("gguf-UD-Q4_K_M") else { return };
    let fusions: [(&str, &[&str]); 3] = [
        ("blk.0.attn_qkv_gate", &["blk.0.attn_qkv", "blk.0.attn_gate"]),
        ("blk.0.ssm_beta_alpha", &["blk.0.ssm_beta", "blk.0.ssm_alpha"]),
        ("blk.3.attn_qkv", &["blk.3.attn_q", "blk.3.attn_k", "blk.3.attn_v"]),
    ];
    let mut fused = apart.clone();
    for (name, parts) in fusions {
        let take = |tensors: &mut Vec<Tensor>, part: &str| {
            tensors.remove(tensors.iter().position(|t| t.name == format!("{part}.weight")).unwrap())
        };
        let taken: Vec<_> = parts.iter().map(|part| take(&mut fused, part)).collect();
        apart.retain(|tensor| taken.iter().all(|part| part.name != tensor.name));
        fused.push(Tensor {
            name: format!("{name}.weight"),
            kind: taken[0].kind.clone(),
            sizes: vec![2048, taken.iter().map(|part| part.sizes[1]).sum()],
            bytes: taken.iter().map(|part| part.bytes).sum(),
        });
        apart.extend(taken);
    }
    let [apart, fused] = [apart, fused].map(|tensors| {
        let model = assert_loads_all(write_gguf(header(0), &tensors).path(), &tensors, 0);
        let origin = model.embedding().planes[0].offset;
        let place = |matrix: &Matrix| matrix.planes[0].offset.wrapping_sub(origin);
        model
            .manifest()
            .matrices
            .iter()
            .map(|matrix| (matrix.rows, place(matrix)))
            .collect::<Vec<_>>()
    });
    assert_eq!(apart, fused);
}

#[test]
fn gguf_features_that_are_not_implemented_are_refused() {
    let Some(mut tensors) = listed("gguf-UD-Q4_K_M") else { return };
    let cases = [
        (header(0).string("qwen35moe.rope.scaling.type", "yarn"), "RoPE scaling"),
        (header(0).integer("qwen35moe.rope.scaling.factor", 4), "RoPE scaling"),
        (header(0).integer("qwen35moe.attention.sliding_window", 128), "sliding window"),
        (header(0).integer("qwen35moe.attention.value_length", 128), "two widths"),
        (header(0).integer("qwen35moe.full_attention_interval", 0), "whole number"),
        (header(0).array("qwen35moe.attention.recurrent_layers", 7, 1, &[1]), "40 flags"),
    ];
    for (header, cause) in cases {
        assert_refused(write_gguf(header, &tensors).path(), &["model.gguf", cause]);
    }
    for name in ["blk.3.attn_q.bias", "blk.39.ffn_down_exps.scale", "rope_freqs.weight"] {
        tensors.push(Tensor { name: name.into(), kind: "F32".into(), sizes: vec![8], bytes: 32 });
        assert_refused(write_gguf(header(0), &tensors).path(), &[name, "not supported"]);
        tensors.pop();
    }
}
